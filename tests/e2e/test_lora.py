"""Adapters through a real server with two executors, against PEFT."""

import os
import signal

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.cli.replay.commands import answer
from tests.gateway.api.sglang.native import BOS, EOS, GREEDY, STORY, generate, refused, streaming
from tests.stages.executor.lora.adapters import assert_greedy, save_adapter
from tests.stages.tokenizer.models import PLAIN, write_model
from tests.support.servers import Server, wait_until
from tokenbus.stages.executor.lora.files import WEIGHTS
from tokenbus.stages.model.vocab import Vocab

PROMPT = [BOS, *STORY.encode()]
LONG = GREEDY | {"max_new_tokens": 400, "stream_interval": 8}
CHAT = [{"role": "user", "content": "Hello"}]


def tiny_llama(vocab_size, hidden_size=32):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": hidden_size,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    ids = {"vocab_size": vocab_size, "bos_token_id": BOS, "eos_token_id": EOS}
    return LlamaForCausalLM(LlamaConfig(**sizes, **ids, initializer_range=0.3)).eval()


class Adapted(Server):
    """`first` is named at the start, from outside the allowed folder."""

    def __init__(self, folder):
        self.model_folder, self.outside, self.allowed = (
            folder / name for name in ("model", "first", "allowed")
        )
        for one in (self.model_folder, self.allowed):
            one.mkdir()
        write_model(self.model_folder, PLAIN)
        self.base = tiny_llama(Vocab.load(self.model_folder).tokenizer.get_vocab_size())
        self.base.save_pretrained(self.model_folder)
        self.first = save_adapter(self.base, self.outside).double()
        super().__init__(
            *("--model", self.model_folder, "--served-model-name", "tiny", "--dtype", "float64"),
            *("--enable-lora", "--lora-modules", f"first={self.outside}", "--max-loras", 2),
            *("--allowed-lora-dirs", self.allowed, "--replicas", "executor=2", "--admin-key", "secret"),
            "--enable-log-requests",
            env={"OMP_NUM_THREADS": "1"},
        )

    def admin(self, route, **body):
        return self.http.post(route, json=body, headers={"authorization": "Bearer secret"})

    def load(self, name, seed=None, **fields):
        model = save_adapter(self.base, self.allowed / name, seed).double()
        reply = self.admin("/load_lora_adapter", lora_name=name, lora_path=str(self.allowed / name), **fields)
        assert reply.json()["success"], reply.text
        return model

    def unload(self, name):
        return self.admin("/unload_lora_adapter", lora_name=name).raise_for_status().json()

    def listed(self):
        return {one["id"]: one["parent"] for one in self.http.get("/v1/models").json()["data"]}

    def kill_executors(self):
        for pid in self.replicas()["executor"]:
            os.kill(pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Adapted(tmp_path_factory.mktemp("adapted")) as server:
        yield server


@pytest.fixture
def served(running):
    yield running
    for name in running.listed().keys() - {"tiny", "first"}:
        running.unload(name)


def test_each_prompt_of_a_batch_has_its_own_adapter(served):
    models = {"first": served.first, None: served.base, "b": served.load("b"), "c": served.load("c")}
    replies = generate(served, [PROMPT] * 8, lora_path=[*models] * 2)
    for model, reply in zip([*models.values()] * 2, replies, strict=True):
        assert_greedy(model, PROMPT, reply["output_ids"])
    assert len({tuple(reply["output_ids"]) for reply in replies}) == len(models)
    assert served.listed() == {"tiny": None, "first": "tiny", "b": "tiny", "c": "tiny"}


@pytest.mark.parametrize("choice", [{"model": "first"}, {"model": "tiny:first"}, {"lora_path": "first"}])
def test_every_dialect_chooses_an_adapter(served, choice):
    def post(route, **body):
        fields = {"model": "tiny", "temperature": 0, "return_token_ids": True} | choice
        reply = served.http.post(route, json=fields | body).raise_for_status().json()
        assert reply["model"] == "first"
        return reply

    prompt = served.http.post("/tokenize", json={"messages": CHAT} | choice).json()["tokens"]
    response = post("/v1/responses", input=CHAT, max_output_tokens=16)
    for output in (
        post("/v1/completions", prompt=prompt, max_tokens=16)["choices"][0]["token_ids"],
        post("/v1/chat/completions", messages=CHAT, max_tokens=16)["choices"][0]["token_ids"],
        post("/v1/messages", messages=CHAT, max_tokens=16)["token_ids"],
        response["token_ids"],
        generate(served, prompt, **choice)["output_ids"],
    ):
        assert_greedy(served.first, prompt, output)
    assert served.http.get(f"/v1/responses/{response['id']}").json()["model"] == "first"


def test_a_name_that_is_used_again_shares_no_cache_with_its_past(served):
    for seed in ("old", "new"):
        model = served.load("again", seed, load_inplace=True)
        cold = generate(served, PROMPT, lora_path="again")
        assert cold["meta_info"]["cached_tokens"] == 0
        assert_greedy(model, PROMPT, cold["output_ids"])
        wait_until(lambda: generate(served, PROMPT, lora_path="again")["meta_info"]["cached_tokens"])


def test_a_request_ends_with_the_weights_that_it_began_with(served):
    model = served.load("fickle")
    with streaming(served, PROMPT, LONG, lora_path="fickle") as events:
        next(events)
        served.admin("/pause_generation", mode="retract").raise_for_status()
        served.load("fickle", "another", load_inplace=True)
        assert served.unload("fickle")["loaded_adapters"] == {"first": str(served.outside)}
        served.admin("/continue_generation").raise_for_status()
        *_, (_, last), _ = events
    assert last["meta_info"]["num_retractions"] == 1
    assert_greedy(model, PROMPT, last["output_ids"])
    refused(served, {"text": "a", "lora_path": "fickle"}, status=404)


def test_a_replay_uses_the_adapter_that_the_request_had(served):
    served.load("gone")
    name = generate(served, PROMPT, lora_path="gone")["meta_info"]["id"]
    served.unload("gone")
    assert not answer("replay", name, "--data-dir", served.data_dir, "--regenerate")["first_difference"]
    assert '"adapter":"gone"' in served.log


def test_a_bad_adapter_gets_a_4xx_and_disturbs_nothing(served):
    save_adapter(tiny_llama(300, hidden_size=16), served.allowed / "foreign")
    save_adapter(served.base, served.allowed / "corrupt")
    os.truncate(served.allowed / "corrupt" / WEIGHTS, 4000)
    (served.allowed / "link").symlink_to(served.outside)
    pids = served.replicas()
    with streaming(served, PROMPT, LONG, lora_path="first") as events:
        for path, words in [
            ("foreign", "for another model"),
            ("corrupt", "damaged"),
            ("absent", "no adapter_config.json"),
            ("link", "outside"),
            ("../first", "outside"),
        ]:
            body = {"lora_name": "first", "lora_path": f"{served.allowed}/{path}", "load_inplace": True}
            native, openai = (served.admin(f"{root}/load_lora_adapter", **body) for root in ("", "/v1"))
            assert (native.status_code, openai.status_code, native.json()["success"]) == (400, 400, False)
            assert words in native.json()["error_message"] == openai.json()["error"]["message"]
        *_, (_, last), _ = events
    assert_greedy(served.first, PROMPT, last["output_ids"])
    assert (served.listed(), served.replicas()) == ({"tiny": None, "first": "tiny"}, pids)


def test_names_and_keys_are_checked(served):
    save_adapter(served.base, served.allowed / "fine")
    body = {"lora_name": "fine", "lora_path": str(served.allowed / "fine")}
    for route in ("/load", "/unload", "/v1/load", "/v1/unload"):
        assert served.http.post(f"{route}_lora_adapter", json=body).status_code in (401, 403)
    for change in [*({"lora_name": name} for name in ("first", "tiny", "a:b", "")), {"pinned": True}]:
        assert served.admin("/load_lora_adapter", **body | change).status_code == 400
    assert served.admin("/v1/unload_lora_adapter", **body).status_code == 404
    assert served.admin("/v1/load_lora_adapter", **body).text.startswith("Success")
    assert served.http.get("/v1/models/fine").json()["root"] == body["lora_path"]
    assert refused(served, {"text": "a", "model": "first", "lora_path": "fine"})["param"] == "lora_path"
    assert refused(served, {"text": ["a", "b"], "lora_path": ["fine"]})["param"] == "lora_path"
    refused(served, {"text": "a", "model": "tiny:absent"}, status=404)
    score = {"model": "fine", "query": "a", "items": ["b"], "label_token_ids": [1]}
    assert "is an adapter" in served.http.post("/v1/score", json=score).json()["error"]["message"]


def test_requests_and_the_set_survive_the_death_of_every_executor(served):
    kept, _ = served.load("kept"), served.load("lost")
    with (
        streaming(served, PROMPT, LONG, lora_path="kept") as survivor,
        streaming(served, PROMPT, LONG, lora_path="lost") as victim,
    ):
        next(survivor), next(victim)
        served.admin("/pause_generation", mode="in_place").raise_for_status()
        save_adapter(served.base, served.allowed / "lost", "overwritten")
        served.kill_executors()
        served.admin("/continue_generation").raise_for_status()
        *_, (_, last), _ = survivor
        *_, (_, error), _ = victim
    assert len(last["output_ids"]) == LONG["max_new_tokens"]
    assert_greedy(kept, PROMPT, last["output_ids"])
    assert "its files have changed" in str(error)
    assert served.listed().keys() == {"tiny", "first", "kept", "lost"}
    assert_greedy(served.first, PROMPT, generate(served, PROMPT, lora_path="first")["output_ids"])
    reply = served.http.post("/generate", json={"input_ids": PROMPT, "lora_path": "lost"})
    assert (reply.status_code, "its files have changed" in reply.text) == (409, True)
