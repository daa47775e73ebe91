"""Streams a reply from a `tokenbus serve` on this machine, and kills one of its stages in the middle.

python examples/crash.py http://127.0.0.1:8000 executor

The client does nothing to recover. For the death of a gateway, see reconnect.py.
"""

import json
import sys
import time
from contextlib import suppress
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import psutil

STAGES = ("executor", "output-processor", "detokenizer")
BODY = {"prompt": "One, two, three,", "max_tokens": 20, "temperature": 0, "stream": True}
CHUNKS_BEFORE = 6
STANDBY_SECONDS = 5.0


def workers(port: int | None, title: str) -> list[psutil.Process]:
    """Only those whose parent listens on the port, so that no other server is harmed."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if f"tokenbus {title}" in " ".join(process.cmdline()) and (parent := process.parent()):
                sockets = parent.net_connections()
                if any(one.status == psutil.CONN_LISTEN and one.laddr.port == port for one in sockets):
                    found.append(process)
    return found


def wait_for_standby(port: int | None) -> None:
    """A server starts one a second after it is ready, and after each kill, unless it is to have none."""
    deadline = time.monotonic() + STANDBY_SECONDS
    while not workers(port, "standby (warm)") and time.monotonic() < deadline:
        if workers(port, "standby (cold)"):
            deadline = time.monotonic() + STANDBY_SECONDS
        time.sleep(0.2)


def main(server: str, stage: str) -> None:
    address = urlsplit(server)
    is_local = address.hostname in ("127.0.0.1", "localhost")
    victims = workers(address.port, f"stage {stage}") if is_local else []
    if not victims:
        sys.exit(f"No `tokenbus serve` of yours runs on this machine at {server}.")
    if stage == "executor":
        wait_for_standby(address.port)
    request = Request(f"{server}/v1/completions", json.dumps(BODY).encode())
    with urlopen(request) as response:
        print(BODY["prompt"], end="")
        chunks = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
        heard, pause = time.monotonic(), 0.0
        for count, chunk in enumerate(chunks, 1):
            if "error" in chunk:
                sys.exit(chunk["error"]["message"])
            heard, pause = time.monotonic(), max(pause, time.monotonic() - heard)
            print(chunk["choices"][0]["text"], end="", flush=True)
            if count == CHUNKS_BEFORE:
                for victim in victims:
                    victim.kill()
                print(f" [kill -9 {stage}]", end="", flush=True)
    print(f"\n\nThe longest pause was {pause:.1f} s. The response's ID is {response.headers['x-request-id']}")


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[2] not in STAGES:
        sys.exit(f"usage: crash.py URL {'|'.join(STAGES)}")
    main(*sys.argv[1:])
