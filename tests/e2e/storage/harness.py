"""Looking at a server's storage from outside, and at its streams as a client."""

import asyncio
import json
import subprocess
import threading
from contextlib import aclosing

import msgpack
import psutil

from tests.support.servers import TOKENBUS, environment, is_running, wait_until
from tokenbus.infra.bus.catalog import attach
from tokenbus.infra.settings import Settings

NAME = "tiny"


def on_disk(server, needle):
    """The files of the data folder that hold this text, these bytes, or whatever this function looks for."""
    if isinstance(needle, str):
        needle = needle.encode()
    is_in = needle if callable(needle) else lambda content: needle in content
    found = []
    for path in server.data_dir.rglob("*"):
        try:
            if path.is_file() and is_in(path.read_bytes()):
                found.append(str(path.relative_to(server.data_dir)))
        except FileNotFoundError:  # the broker has just removed it
            pass
    return found


def packed(token_ids):
    """Token ids as they lie in a stored list."""
    return b"".join(map(msgpack.packb, token_ids))


def on_bus(server, work):
    async def run():
        async with aclosing(await attach(Settings(nats_url=server.nats_url), NAME)) as bus:
            return await work(bus)

    return asyncio.run(run())


def command(server, *words):
    given = [*TOKENBUS, *words, "--data-dir", str(server.data_dir)]
    return subprocess.run(given, env=environment(), capture_output=True, text=True, timeout=120)


def kill(server, *stages):
    """Returns once they are dead. `serve` holds the port, so later calls wait for the next gateway."""
    processes = [psutil.Process(server.pids()[stage]) for stage in stages]
    for process in processes:
        process.kill()
    wait_until(lambda: not any(map(is_running, processes)))


def kill_everything(server):
    processes = [psutil.Process(server.process.pid), *server.processes()]
    for process in processes:
        process.kill()
    server.process.wait()
    wait_until(lambda: not any(map(is_running, processes)))


def restart(server):
    server.start()
    wait_until(lambda: server.url in server.log, timeout=240)


class Stream:
    """A completion that is read on a thread, for as long as its connection lasts."""

    def __init__(self, server, body=None, resumes=None):
        self.id, self.last_event_id = (resumes.id, resumes.last_event_id) if resumes else (None, None)
        self.text, self.token_ids = (resumes.text, resumes.token_ids[:]) if resumes else ("", [])
        self.finish = self.error = None
        if resumes:
            call = "GET", f"/v1/streams/{self.id}", {"headers": {"last-event-id": self.last_event_id}}
        else:
            call = "POST", "/v1/completions", {"json": body | {"stream": True, "return_token_ids": True}}
        self._leaving = False
        self._thread = threading.Thread(target=self._read, args=(server, *call), daemon=True)
        self._thread.start()

    def has(self, tokens):
        wait_until(lambda: len(self.token_ids) >= tokens or not self._thread.is_alive(), timeout=180)
        assert len(self.token_ids) >= tokens, self.error
        return self

    def leave(self):
        self._leaving = True
        return self.ended()

    def ended(self):
        self._thread.join(300)
        assert not self._thread.is_alive()
        return self

    def _read(self, server, method, path, options):
        try:
            with server.http.stream(method, path, **options) as response:
                assert response.status_code == 200, response.read()
                event_id = None
                for line in response.iter_lines():
                    if line.startswith("id: "):
                        event_id = line[4:]
                    elif line.startswith("data: {"):
                        self._take(json.loads(line[6:]))
                        self.last_event_id = event_id
                    if self._leaving:
                        return
        except Exception as error:
            self.error = self.error or error

    def _take(self, event):
        self.error, self.id = event.get("error"), event.get("id", self.id)
        for choice in event.get("choices", ()):
            self.text += choice["text"]
            self.token_ids += choice.get("token_ids") or ()
            self.finish = choice["finish_reason"]
