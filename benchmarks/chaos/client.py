"""A client that reconnects, and adds up what it is sent.

It drops nothing and repairs nothing, so an event that is lost or repeated shows in the sum.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

import aiohttp
import msgspec

from benchmarks.chaos.workload import Json, Request

STUCK_AFTER = 120.0
RETRY_WAIT = 0.05
LOGPROB_TOLERANCE = 1e-5


@dataclass(eq=False)
class Reply:
    request: Request
    began: float = field(default_factory=time.monotonic)
    ended: float = math.inf
    id: str | None = None
    last_event: str | None = None
    choices: dict[int, Json] = field(default_factory=dict)
    about: Json = field(default_factory=dict)
    """Usage, and what is said of the prompt."""
    times: list[float] = field(default_factory=list)
    """When each read with events arrived."""
    resumes: int = 0
    cuts: list[tuple[float, float, str]] = field(default_factory=list)
    """The start, end and fate of each attempt that could not be resumed, and so was sent again."""
    refusal: str = ""
    """The latest reply that asked for another try."""
    error: str | None = None

    @property
    def content(self) -> Json:
        return {"choices": self.choices, **self.about}

    @property
    def tokens(self) -> int:
        return sum(len(choice.get("token_ids", ())) for choice in self.choices.values())

    def longest_pause(self, start: float, end: float) -> float:
        """Of the gaps between its events, the longest that overlaps that time."""
        return max((b - a for a, b in pairwise(self.times) if b > start and a < end), default=0.0)

    def start_again(self, began: float, fate: Exception) -> None:
        self.cuts.append((began, time.monotonic(), repr(fate)))
        self.id, self.choices, self.about, self.times = None, {}, {}, []

    def add(self, chunk: Json) -> None:
        if self.id not in (None, chunk["id"]):
            raise Failed(f"an event of {chunk['id']} in the stream of {self.id}")
        self.id = chunk["id"]
        if usage := chunk.get("usage"):
            del usage["prompt_tokens_details"]  # what is cached depends on the executor
        _add(self.about, {key: chunk.get(key) for key in ("usage", "prompt_token_ids", "prompt_logprobs")})
        for choice in chunk["choices"]:
            message = choice.get("delta") or choice.get("message") or {}
            if calls := message.get("tool_calls"):  # a call's id comes from the request's, so it is counted
                message["tool_calls"] = {
                    call.pop("index", place): call | {"id": int("id" in call)}
                    for place, call in enumerate(calls)
                }
            _add(self.choices.setdefault(choice.pop("index"), {}), choice)


class Failed(Exception):
    """The server ended the request with an error."""


class Refused(Exception):
    """The server asked the client to try again."""


class Client:
    def __init__(self, url: str, fresh_starts: int = 0) -> None:
        self._fresh_starts = fresh_starts
        """How often a request that is sent again gets `STUCK_AFTER` anew. A whole reply shows no progress."""
        self.open: set[Reply] = set()
        self.counts: Counter[str] = Counter()
        # A connection a request, so that each goes to a gateway that is accepting now.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        self.http = aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.http.close()

    @property
    def midstream(self) -> list[Reply]:
        return [reply for reply in self.open if reply.times]

    async def fetch_all(self, requests: Iterable[Request], concurrency: int) -> list[Reply]:
        """The replies, in the order of their requests, which are drawn as they are needed."""
        replies: list[Reply] = []
        source = iter(requests)

        async def work() -> None:
            for request in source:
                replies.append(reply := Reply(request))
                await self.complete(reply)

        await asyncio.gather(*(work() for _ in range(concurrency)))
        return replies

    async def complete(self, reply: Reply) -> Reply:
        self.open.add(reply)
        try:
            async with asyncio.timeout(STUCK_AFTER) as limit:
                starts = 0
                while not await self._attempt(reply, limit):
                    if starts < len(reply.cuts) <= self._fresh_starts:
                        starts = len(reply.cuts)
                        _renew(limit)
                    await asyncio.sleep(RETRY_WAIT)
        except TimeoutError:
            reply.error = f"stuck: nothing for {STUCK_AFTER:.0f} s, after {reply.tokens} tokens"
        finally:
            self.open.remove(reply)
            reply.ended = time.monotonic()
        self.counts.update(ended=1, failed=int(reply.error is not None))
        return reply

    async def call(
        self, method: str, path: str, key: str, body: Json | None = None
    ) -> tuple[int | None, Json]:
        """One try, for its status and its JSON. The status is None if it was cut off or told to try again."""
        with suppress(aiohttp.ClientError):
            async with self.http.request(method, path, json=body, headers=_signed(key)) as response:
                if "Retry-After" not in response.headers:
                    is_json = response.content_type == "application/json"
                    return response.status, await response.json() if is_json else {}
        return None, {}

    async def _attempt(self, reply: Reply, limit: asyncio.Timeout) -> bool:
        """Whether the request has ended."""
        began, request = time.monotonic(), reply.request
        headers = _signed(request.key)
        try:
            if request.resumable and reply.id:
                reply.resumes += 1
                headers |= {"Last-Event-ID": reply.last_event} if reply.last_event else {}
                asking = self.http.get(f"/v1/streams/{reply.id}", headers=headers)
            else:
                asking = self.http.post(request.path, json=request.body, headers=headers)
            async with asking as response:
                await self._read(response, reply, limit)
        except Refused as refusal:
            reply.refusal = str(refusal)
            self.counts["refused"] += 1
            await asyncio.sleep(1)
            return False
        except Failed as failure:
            if not request.resumable and "abandoned" in str(failure):  # its gateway was taken for dead
                reply.start_again(began, failure)
                return False
            reply.error = str(failure)
        except (aiohttp.ClientError, TimeoutError) as error:
            if not (request.resumable and reply.id):
                reply.start_again(began, error)
            return False
        return True

    async def _read(self, response: aiohttp.ClientResponse, reply: Reply, limit: asyncio.Timeout) -> None:
        if response.status in (429, 503) and "Retry-After" in response.headers:
            raise Refused(await response.text())
        if response.status != 200:
            raise Failed(f"HTTP {response.status}: {await response.text()}")
        if response.content_type == "application/json":
            reply.add(msgspec.json.decode(await response.read()))
            return
        if location := response.headers.get("Location"):
            reply.id = location.rpartition("/")[2]
        rest = b""
        while True:
            async with asyncio.timeout(reply.request.timeout if reply.id else None):
                if not (data := await response.content.readany()):
                    raise aiohttp.ClientPayloadError("the stream ended without [DONE]")
            *events, rest = (rest + data).split(b"\n\n")
            if events := [event for event in events if not event.startswith(b":")]:
                reply.times.append(time.monotonic())
                _renew(limit)
            if any(_take(event, reply) for event in events):
                return


def _signed(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def _renew(limit: asyncio.Timeout) -> None:
    with suppress(RuntimeError):  # it has just expired
        limit.reschedule(asyncio.get_running_loop().time() + STUCK_AFTER)


def _take(event: bytes, reply: Reply) -> bool:
    """Whether it is the last."""
    fields = dict(line.split(b": ", 1) for line in event.split(b"\n"))
    if b"id" in fields:
        reply.last_event = fields[b"id"].decode()
    if fields[b"data"] == b"[DONE]":
        return True
    chunk = msgspec.json.decode(fields[b"data"])
    if "error" in chunk:
        raise Failed(f"error event: {chunk['error']}")
    reply.add(chunk)
    return False


def _add(total: Json, part: Json) -> None:
    for key, value in part.items():
        if isinstance(value, dict):
            _add(total.setdefault(key, {}), value)
        elif key in total and value is not None:
            total[key] += value
        elif value not in (None, "", []):
            total[key] = value


def difference(got: Any, wanted: Any, path: str = "") -> str | None:
    """Where two replies' contents first differ. Only logprobs are floats, and they may differ a little."""
    if isinstance(got, dict) and isinstance(wanted, dict) and got.keys() == wanted.keys():
        pairs = [(key, got[key], wanted[key]) for key in wanted]
    elif isinstance(got, list) and isinstance(wanted, list) and len(got) == len(wanted):
        pairs = [(key, *pair) for key, pair in enumerate(zip(got, wanted, strict=True))]
    elif isinstance(got, float) and isinstance(wanted, float):
        close = math.isclose(got, wanted, abs_tol=LOGPROB_TOLERANCE)
        return None if close else f"{path} is {got}, not {wanted}"
    else:
        return None if got == wanted else f"{path} is {got!r:.300}, not {wanted!r:.300}"
    return next(filter(None, (difference(a, b, f"{path}/{key}") for key, a, b in pairs if a != b)), None)
