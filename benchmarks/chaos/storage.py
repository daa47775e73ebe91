"""What the storm asks of storage: requests outlast the logs, keys stay apart, and what must go is gone.

Beside the storm's load run long streams, erasures, and a key that tries the other keys' responses. Filler
under a subject that no stage reads turns the logs, since a toy model would take an hour to.
"""

import asyncio
import random
import re
import secrets
import subprocess
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, cycle, product, takewhile
from pathlib import Path
from typing import NamedTuple

from benchmarks.chaos.client import Client, Reply, difference
from benchmarks.chaos.workload import LONG_TOKENS, PLANTED, Json, Request, long_requests
from tests.support.servers import TOKENBUS, Server, environment
from tokenbus.infra.bus import SAMPLED, TEXT, TOKENS, Bus, BusError
from tokenbus.infra.bus.archive import saved_up_to
from tokenbus.infra.bus.keyring import REQUEST_KEYS
from tokenbus.infra.bus.reads import first_after, share_of_limit, stream_info
from tokenbus.infra.bus.snapshots import wait_until_handled
from tokenbus.infra.bus.streams import CHECKPOINTS, ONGOING, QUEUES, RECORDS, TRANSCRIPTS, Log
from tokenbus.schemas.codec import encode
from tokenbus.schemas.outputs import BatchStrOutput

TURNED = (SAMPLED, TOKENS, TEXT)
"""Not those of records and prompts, or planted words would go whether or not they were erased."""
TURN_SECONDS = 24.0
"""Longer than any freeze. A request that a frozen gateway has not archived depends on the logs."""
MAX_UNSAVED_SHARE = 0.3
FILLER = "-" * 2**14
ERASURE_GAP, PROBE_GAP = 2.0, 0.25
ERASURE_TRIES = 10
SETTLE_TIMEOUT = 120.0


class _Erased(NamedTuple):
    name: str
    key: str
    sent: float


class StorageTrial:
    def __init__(self, server: Server, bus: Bus, keys: Sequence[str], seed: int) -> None:
        self._server, self._bus, self._keys, self._draw = server, bus, keys, random.Random(seed)
        self.long_requests = long_requests(seed, keys)
        self.long_replies: list[Reply] = []
        self.problems: list[tuple[str, str]] = []
        self._counts: Counter[str] = Counter()
        self._turns: list[float] = []
        """When each eighth of a turn of the logs was complete."""
        self._erased: dict[str, _Erased] = {}
        """By planted word."""

    async def run(self, load: Client, is_late: Callable[[], bool], is_over: Callable[[], bool]) -> None:
        """Once it `is_late` the logs stand still, so that only an erasure takes words out of any of them."""

        async def stream(request: Request) -> None:
            while not is_late():
                self.long_replies.append(await client.complete(Reply(request)))

        async with Client(self._server.url) as client, asyncio.TaskGroup() as tasks:
            tasks.create_task(self._turn_logs(is_late))
            tasks.create_task(self._probe(client, load, is_over))
            for request in self.long_requests:
                tasks.create_task(stream(request))
            for way in product(("DELETE", "purge"), ("finished", "running")):
                tasks.create_task(self._keep_erasing(client, *way, is_over))

    async def audit(self, replies: list[Reply]) -> dict[str, int]:
        """Look at the idle server, and return the evidence. `replies` are all of the storm's."""
        async with Client(self._server.url) as client:
            for reply in replies:
                if reply.request.body.get("background") and not (reply.request.private or reply.error):
                    await self._read_again(client, reply)
            for name, key, _ in self._erased.values():
                if (answer := await client.call("GET", f"/v1/responses/{name}", key))[0] != 404:
                    self.problems.append(("leaked", f"{name} was erased, and gives {answer}"))
        deadline = time.monotonic() + SETTLE_TIMEOUT
        while (held := await self._held()) and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(1)
        if held:
            self.problems.append(("stuck", f"the idle broker still holds {held}"))
        found = await asyncio.to_thread(words_on_disk, self._server.data_dir)
        await self._excuse_dropped(found)
        self._check_disk(found, replies)
        outlived = [
            sum(reply.times[0] < moment < reply.times[-1] for moment in self._turns) // 8
            for reply in self.long_replies
            if reply.times
        ]
        return dict(sorted(self._counts.items())) | {
            "turns of the logs": len(self._turns) // 8,
            "long streams": len(self.long_replies),
            "long streams that outlived a turn": sum(turns > 0 for turns in outlived),
            "most turns under one stream": max(outlived, default=0),
        }

    async def _turn_logs(self, is_late: Callable[[], bool]) -> None:
        """Like admission, it holds back while an output stage or the archiver is far behind."""
        ends: deque[dict[Log, int]] = deque(maxlen=4)
        while not is_late():
            due = time.monotonic() + TURN_SECONDS / 8
            with suppress(BusError):
                ends.append({log: await self._bus.end_of(log) for log in (SAMPLED, TOKENS)})
                for log, position in ends[0].items():
                    await wait_until_handled(self._bus, log, position)
                text = await stream_info(self._bus, TEXT)
                unsaved = text.state.last_seq - (await saved_up_to(self._bus) or 0)
                if share_of_limit(text, unsaved) < MAX_UNSAVED_SHARE:
                    await asyncio.gather(*map(self._fill_an_eighth, TURNED))
                    self._turns.append(time.monotonic())
            await asyncio.sleep(max(due - time.monotonic(), 0))

    async def _fill_an_eighth(self, log: Log) -> None:
        filler, bus = BatchStrOutput(), self._bus
        filler.append("0" * 28, "filler", 0, 0, [], None, text=FILLER)
        subject, payload = bus.streams.subject(log, "filler"), encode(filler)
        for _ in range(((await stream_info(bus, log)).config.max_bytes or 0) // 8 // len(FILLER) + 1):
            await bus.link.retry(lambda: bus.link.js.publish(subject, payload))

    async def _probe(self, client: Client, load: Client, is_over: Callable[[], bool]) -> None:
        """Try to read and to abort running responses with another key."""
        for method in takewhile(lambda _: not is_over(), cycle(("GET", "DELETE"))):
            await asyncio.sleep(PROBE_GAP)
            if replies := [reply for reply in load.open if reply.id and reply.request.resumable]:
                await self._try_another_key(client, method, self._draw.choice(replies))

    async def _try_another_key(self, client: Client, method: str, reply: Reply) -> None:
        other = self._draw.choice([key for key in self._keys if key != reply.request.key])
        status, _ = await client.call(method, f"/v1/streams/{reply.id}", other)
        if status == 404:
            self._counts["404s for another key's response"] += 1
        elif status is not None:
            self.problems.append(("leaked", f"{method} of {reply.id} with another key gives {status}"))

    async def _read_again(self, client: Client, reply: Reply) -> None:
        await self._try_another_key(client, "GET", reply)
        again = await client.complete(Reply(replace(reply.request, timeout=None), id=reply.id))
        if problem := again.error or difference(again.content, reply.content):
            self.problems.append(("lost" if again.error else "corrupt", f"{reply.id}, read again: {problem}"))
        self._counts["background results read again"] += 1

    async def _keep_erasing(self, client: Client, how: str, when: str, is_over: Callable[[], bool]) -> None:
        for seed in takewhile(lambda _: not is_over(), count()):
            await asyncio.sleep(self._draw.uniform(0, 4 * ERASURE_GAP))
            # A new word each time, since a request whose id never came cannot be erased.
            word, key = f"{PLANTED}{secrets.token_hex(6)}", self._draw.choice(self._keys)
            body: Json = {"input": f"My secret is {word}.", "stop": word, "metadata": {"secret": word}}
            body |= {"seed": seed, "ignore_eos": True, "max_output_tokens": 20}
            if when == "running":
                body |= {"background": True, "max_output_tokens": LONG_TOKENS}
            sent = time.time()
            status, response = await client.call("POST", "/v1/responses", key, body)
            if status != 200:
                continue
            await asyncio.sleep(self._draw.uniform(0, ERASURE_GAP))
            self._erased[word] = _Erased(response["id"], key, sent)
            # Every crash starts an erasure's search again, so only tries after the last fault count.
            calm_tries = 0
            while calm_tries < ERASURE_TRIES and not await self._erase(client, how, response["id"], key):
                calm_tries += is_over()
                await asyncio.sleep(ERASURE_GAP)
            if calm_tries == ERASURE_TRIES:
                self.problems.append(("stuck", f"{how} of {response['id']} keeps failing"))
            self._counts[f"erasures by {how}, {when}"] += 1

    async def _erase(self, client: Client, how: str, name: str, key: str) -> bool:
        if how == "DELETE":  # An earlier try may have lost only its answer.
            return (await client.call("DELETE", f"/v1/responses/{name}", key))[0] in (200, 404)
        command = [*TOKENBUS, "purge", name, "--wait", "10", "--data-dir", str(self._server.data_dir)]
        done = await asyncio.to_thread(subprocess.run, command, env=environment(), capture_output=True)
        return done.returncode == 0

    async def _held(self) -> dict[str, int]:
        streams = (*QUEUES, ONGOING, CHECKPOINTS)
        held = {one.name: (await stream_info(self._bus, one)).state.messages for one in streams}
        held["keys"] = len([name async for name in self._bus.link.keyring.stored(REQUEST_KEYS)])
        return {name: messages for name, messages in held.items() if messages}

    async def _excuse_dropped(self, found: dict[str, set[str]]) -> None:
        """What a full stream has discarded cannot be overwritten. Its bytes go only with their file."""
        for stream in (*TURNED, RECORDS, TRANSCRIPTS):
            name, oldest = self._bus.streams.stream(stream), await first_after(self._bus, stream, 0)
            for word, erased in self._erased.items():
                if oldest and oldest.time > erased.sent and name in found.get(word, ()):
                    found[word].remove(name)
                    self._counts["words that retention dropped before their erasure"] += 1

    def _check_disk(self, found: dict[str, set[str]], replies: list[Reply]) -> None:
        private = {reply.request.word: f"private {reply.id}" for reply in replies if reply.request.private}
        erased = {word: f"erased {name}" for word, (name, *_) in self._erased.items()}
        ordinary = {reply.request.word for reply in replies if not reply.request.private}
        for word, whose in (private | erased).items():
            if found.get(word):
                self.problems.append(("leaked", f"the word of {whose} is in {sorted(found[word])}"))
        if not ordinary & found.keys():
            self.problems.append(("lost", "no ordinary request's word is on disk, so the search is blind"))
        self._counts["private requests"] = sum(reply.request.private for reply in replies)
        self._counts["ordinary words found on disk"] = len(ordinary & found.keys())


def words_on_disk(folder: Path) -> dict[str, set[str]]:
    """Each planted word in the folder's bytes, with the streams or other files that have it."""
    found: dict[str, set[str]] = {}
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):  # The broker may just have removed it.
            for word in re.findall(PLANTED.encode() + b"[0-9a-f]{12}", path.read_bytes()):
                found.setdefault(word.decode(), set()).add(
                    path.parents[1].name if path.parent.name == "msgs" else path.name
                )
    return found
