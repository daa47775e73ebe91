"""Prints a chat reply as it comes, and carries on if the connection or the gateway is lost.

python examples/reconnect.py http://127.0.0.1:8000 "Tell me a long story."
"""

import json
import sys
import time
from collections.abc import Iterator
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

SILENCE = 10
"""Seconds. A live gateway sends at least a comment every 5."""
TIMEOUT = 60
"""The server's default --resume-grace."""


def chunks(server: str, body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    data = json.dumps(body | {"stream": True, "resumable": True}).encode()
    request = Request(f"{server}/v1/chat/completions", data, {"Content-Type": "application/json"})
    heard = time.monotonic()
    while time.monotonic() - heard < TIMEOUT:
        try:
            with urlopen(request, timeout=SILENCE) as response:
                request = Request(server + response.headers["Location"], headers=request.headers)
                fields: dict[bytes, bytes] = {}
                for line in response:
                    heard = time.monotonic()
                    name, _, value = line.partition(b": ")
                    fields[name] = value.strip()
                    if line == b"\n" and b"data" in fields:  # Only a whole event counts.
                        data = fields.pop(b"data")
                        if data == b"[DONE]":
                            return
                        request.add_header("Last-Event-ID", fields[b"id"].decode())
                        yield json.loads(data)
        except HTTPError as error:
            if error.code not in (429, 502, 503):
                raise
        except (OSError, HTTPException):
            pass
        time.sleep(0.25)
    raise TimeoutError(f"{server} has been away for {TIMEOUT} seconds")


if __name__ == "__main__":
    server, prompt = sys.argv[1:]
    for chunk in chunks(server, {"messages": [{"role": "user", "content": prompt}]}):
        if "error" in chunk:
            sys.exit(chunk["error"]["message"])
        print(chunk["choices"][0]["delta"].get("content", ""), end="", flush=True)
    print()
