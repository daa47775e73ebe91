"""Requests without a client, through the whole pipeline: a tiny model, killed and started again."""

from contextlib import closing

import pytest

from tests.gateway.calls import COMPLETIONS, wait_until_idle
from tests.gateway.stand import events_of, text_of
from tests.stages.executor.harness import EXACT_DTYPE, save_model
from tests.support.servers import Server, is_running, wait_until

BODY = {"prompt": "Hi", "seed": 1, "n": 2, "max_tokens": 300, "return_token_ids": True}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, max_position_embeddings=16384)
    return "--model", folder, "--dtype", EXACT_DTYPE, "--resume-grace", 0


def test_background_work_survives_a_restart_an_unread_stream_ends_and_a_read_one_is_drained(flags, tmp_path):
    with Server(*flags, data_dir=tmp_path) as server:
        everything = server.processes()
        plain = BODY | {"max_tokens": 16000, "ignore_eos": True, "stream": True, "store": False}
        orphan = server.http.send(server.http.build_request("POST", COMPLETIONS, json=plain), stream=True)
        place = server.http.post(COMPLETIONS, json=BODY | {"background": True}).headers["location"]
        with closing(orphan.raise_for_status()), server.http.stream("GET", place) as live:
            had = events_of(next(text for text in live.iter_text() if "data:" in text).rpartition("\n\n")[0])
            for process in (server.process, *everything):
                process.kill()
        wait_until(lambda: not any(map(is_running, everything)))

    with Server(*flags, data_dir=tmp_path) as server:
        reply = server.http.get(place, params={"stream": "false"}).json()
        assert server.metrics()["generation_tokens_total"] > 0, "it was not finished before the restart"
        wait_until_idle(server)
        assert "output-processor INFO" not in server.log, "the plain one ran on until its lease ended"
        assert reply["choices"] == server.http.post(COMPLETIONS, json=BODY).json()["choices"]
        rest = events_of(server.http.get(place, headers={"last-event-id": had[-1][0]}).text)
        second = [event for event in had + rest[:-2] if event[1]["choices"][0]["index"] == 1]
        assert text_of(second) == reply["choices"][1]["text"]

        endless = BODY | {"max_tokens": 16000, "n": 16, "stream": True, "resumable": True}
        with server.http.stream("POST", COMPLETIONS, json=endless) as unread:
            place = unread.headers["location"]
        wait_until(lambda: server.metrics()["num_requests_running"])
        wait_until_idle(server)
        assert server.http.get(place, params={"stream": "false"}).json()["error"]["code"] == "abandoned"

        with server.http.stream("POST", COMPLETIONS, json=BODY | {"stream": True, "max_tokens": 100}) as last:
            server.process.terminate()
            events = events_of(last.read().decode())
        assert sum(len(data["choices"][0]["token_ids"]) for _, data in events[:-1]) == 200
        assert server.process.wait(60) == 0
