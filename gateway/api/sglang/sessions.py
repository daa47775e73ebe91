"""SGLang's sessions: the token ids of earlier turns, kept on the bus and put before a prompt.

Those ids are never tokenized again. A turn's gateway stores them as it finishes the reply. Where it could
not, because it died or the client had left, they are read back from the text log.
"""

import asyncio
import math
import secrets
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tokenbus.gateway.api.common.submit import follow, read_back
from tokenbus.gateway.api.sglang.protocol import Name, SessionParams, refuse_unsupported
from tokenbus.gateway.api.sglang.render import GenerateRenderer
from tokenbus.gateway.dispatch.state import HUNG_UP, ReqState, Sample
from tokenbus.gateway.errors import ApiError, invalid, refusal
from tokenbus.gateway.http.app import ApiRoute
from tokenbus.gateway.http.json_body import JsonResponse, parse, read_fields
from tokenbus.gateway.limits import MAX_TURNS, MAX_TURNS_AT_ONCE, TokenCount
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.infra.bus import Bus, BusError
from tokenbus.infra.bus.reads import find_record, stream_info
from tokenbus.infra.bus.streams import SESSIONS, TURNS
from tokenbus.infra.bus.tables import Entries, Entry
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.conversations import SessionRecord, TurnRecord
from tokenbus.schemas.ids import label_key, request_id_of, sample_index_of
from tokenbus.schemas.requests import GenerateReqInput, Prompt, TextPrompt, TokenPrompt

Session = Entry[SessionRecord]

TURN_END_TIMEOUT = 2.0
"""How long the log is searched for the end of a turn that is not known to have one."""
ABORTED_TURN_END_TIMEOUT = 15.0
"""The same, for a turn that has been aborted."""
_TURN_PARAM = "session_params.rid"
_NOT_THE_TURNS_FAULT = ("overloaded", "shutting_down")

SWEEP_SECONDS = 1.0
"""A full table is searched for timed-out sessions no more often."""


class Sessions:
    """One model's sessions.

    Nothing watches the clock. A session that has timed out is erased by whoever next looks at it or needs
    room for another, and at the latest by the broker, when its retention ends.
    """

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._table = Entries(bus, SESSIONS, SessionRecord)

    async def count(self) -> int:
        """The number of sessions. Those that have timed out count until they are erased."""
        return (await stream_info(self._bus, SESSIONS)).state.messages

    async def open(self, name: str, capacity: int, timeout: float | None) -> None:  # noqa: ASYNC109
        retention = (await stream_info(self._bus, SESSIONS)).config.max_age
        if timeout is not None and retention and timeout > retention:
            raise invalid("timeout", f"it exceeds the server's retention of {retention:.0f} seconds")
        record = SessionRecord(
            key=secrets.token_hex(12), capacity=capacity, timeout=timeout, used_time=time.time()
        )
        if await self.find(name) or await self._table.put(label_key(name), record, replacing=0) is None:
            raise refusal(f"The session `{name}` is already open.", param="session_id", code="session_exists")

    async def find(self, name: str) -> Session | None:
        session = await self._table.get(label_key(name))
        return None if session is None else await self._unless_expired(session)

    async def named(self, name: str, param: str) -> Session:
        if (session := await self.find(name)) is None:
            raise unknown_session(name, param)
        return session

    async def close(self, session: Session) -> None:
        await self._table.clear(session.key)
        await self.turns_of(session).clear()

    async def sweep(self) -> None:
        async for session in self._table:
            await self._unless_expired(session)

    async def renew(self, session: Session, request: str | None = None, turns: int = 0) -> bool:
        """Count the session as used now, by a request with that many turns. False if it has been closed."""
        while (now := await self._table.get(session.key)) and now.value.key == session.value.key:
            record = replace(
                now.value,
                used_time=time.time(),
                request=request or now.value.request,
                turns=now.value.turns + turns,
            )
            if await self._table.put(session.key, record, replacing=now.revision):
                if turns and record.turns > MAX_TURNS:
                    await self.turns_of(session).clear(keep=MAX_TURNS - turns)
                return True
        return False

    def turns_of(self, session: Session) -> Entries[TurnRecord]:
        """The session's turns, by the hash of their `meta_info.id`."""
        return Entries(self._bus, TURNS, TurnRecord, session.value.key)

    async def _unless_expired(self, session: Session) -> Session | None:
        if not await self._has_expired(session.value):
            return session
        await self._table.erase(session)
        now = await self._table.get(session.key)  # It may have been renewed, or opened again, meanwhile.
        if now is None or now.value.key != session.value.key:
            await self.turns_of(session).clear()
        return now

    async def _has_expired(self, session: SessionRecord) -> bool:
        if session.timeout is None or session.used_time > (horizon := time.time() - session.timeout):
            return False
        if session.request is None or (record := await find_record(self._bus, session.request)) is None:
            return True
        return (record.outcome.finished_time if record.outcome else record.deadline) <= horizon


def unknown_session(name: str, param: str) -> ApiError:
    message = f"The session `{name}` does not exist. It was never opened, or was closed, or has timed out."
    return refusal(message, param=param, code="session_not_found")


class _Link(NamedTuple):
    """How a prompt joins its session."""

    params: SessionParams
    session: Session
    parent: str | None


class Turns:
    """The turns that one request adds to sessions: one for each sample of a prompt with `session_params`.

    A session changes only once the tokenizer has accepted the request, so a refused one loses nothing. A
    turn's tokens are stored before its reply's last byte, unless it was replaced or its session was closed.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline, self._sessions = pipeline, Sessions(pipeline.bus)
        self._links: dict[int, _Link] = {}
        self._begun: list[tuple[Session, Entry[TurnRecord]]] = []

    async def join(
        self, request: GenerateReqInput, wanted: Sequence[SessionParams | None], receive: Receive
    ) -> GenerateReqInput:
        """The request, with each prompt put after its history."""
        if sum(map(bool, wanted)) * request.n > MAX_TURNS_AT_ONCE:
            raise invalid("session_params", f"a request may add {MAX_TURNS_AT_ONCE} turns to sessions")
        prompts = [
            await self._join(index, prompt, params, receive) if params else prompt
            for index, (prompt, params) in enumerate(zip(request.prompts, wanted, strict=True))
        ]
        return replace(request, prompts=prompts, return_prompts=True)

    async def begin(self, state: ReqState, names: list[str]) -> None:
        for link in self._links.values():
            if link.params.replace:
                await self._drop_after(link)
        for prompt, (params, session, parent) in self._links.items():
            if not await self._sessions.renew(session, state.rid, state.n):
                raise unknown_session(params.id or "", "session_params.id")
            for sample in state.samples[prompt * state.n : (prompt + 1) * state.n]:
                key = label_key(names[sample.index])
                turn = TurnRecord(rid=sample.rid, route=state.record.route, parent=parent)
                revision = await self._sessions.turns_of(session).put(key, turn)
                self._begun.append((session, Entry(key, revision or 0, turn)))

    async def end(self, state: ReqState, renderer: GenerateRenderer) -> None:
        writes = []
        for session, (key, revision, turn) in self._begun:
            if (output := renderer.outputs[sample_index_of(turn.rid)]).complete:
                whole = with_tokens(turn, state, output.ids)
                writes.append(self._sessions.turns_of(session).put(key, whole, replacing=revision))
        sessions = {session.key: session for session, _ in self._begun}
        with suppress(BusError):  # The next turn will read the log instead.
            await asyncio.gather(*writes, *map(self._sessions.renew, sessions.values()))

    async def _join(self, index: int, prompt: Prompt, params: SessionParams, receive: Receive) -> Prompt:
        if not isinstance(prompt, TextPrompt | TokenPrompt):
            raise invalid("session_params", "a session holds token ids, so it cannot take `input_embeds`")
        if prompt.images:
            raise invalid("session_params", "a session holds token ids, so it cannot take `image_data`")
        if params.id is None:
            raise invalid("session_params.id", "it is required")
        session = await self._sessions.named(params.id, "session_params.id")
        parent = None if params.rid is None else await self._finished(session, params.rid, params, receive)
        self._links[index] = _Link(params, session, parent.rid if parent else None)
        if parent is None:
            return prompt
        return replace(prompt, history=params.history(parent, session.value.capacity))

    async def _finished(
        self, session: Session, name: str, params: SessionParams, receive: Receive
    ) -> TurnRecord:
        turns = self._sessions.turns_of(session)
        if (entry := await turns.get(label_key(name))) is None:
            raise invalid(_TURN_PARAM, f"the session `{params.id}` has no turn `{name}`")
        if entry.value.input_ids:
            return entry.value
        if params.replace:
            self._stop(entry.value)
        turn = await recover(self._pipeline, entry.value, receive, stopped=bool(params.replace))
        await turns.put(entry.key, turn, replacing=entry.revision)
        return turn

    async def _drop_after(self, link: _Link) -> None:
        """Erase the turns that descend from the link's parent, or all without one, and abort those that
        run.
        """
        turns = self._sessions.turns_of(link.session)
        children: dict[str | None, list[Entry[TurnRecord]]] = {}
        async for key, revision, turn in turns:
            slim = replace(turn, input_ids=turn.input_ids[:1], output_ids=[])
            children.setdefault(link.parent and turn.parent, []).append(Entry(key, revision, slim))
        dropped = children.pop(link.parent, [])
        for entry in dropped:
            dropped += children.pop(entry.value.rid, [])
            await turns.clear(entry.key)
            if not entry.value.input_ids:
                self._stop(entry.value)

    def _stop(self, turn: TurnRecord) -> None:
        self._pipeline.bus.post(AbortReq(rid=request_id_of(turn.rid), route=turn.route, rids=[turn.rid]))


class TurnsReply(Response):
    """A reply that stores its turns before its last byte."""

    def __init__(self, reply: Response, turns: Turns, state: ReqState, renderer: GenerateRenderer) -> None:
        super().__init__()
        self._reply, self._turns, self._state, self._renderer = reply, turns, state, renderer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def store_and_send(message: Message) -> None:
            if message["type"] == "http.response.body" and not message.get("more_body"):
                await self._turns.end(self._state, self._renderer)
            await send(message)

        await self._reply(scope, receive, store_and_send)


def with_tokens(turn: TurnRecord, state: ReqState, output: list[int]) -> TurnRecord:
    prompt = state.prompt_of(state.samples[sample_index_of(turn.rid)])
    return replace(turn, input_ids=prompt.token_ids or [], output_ids=output)


async def recover(pipeline: Pipeline, turn: TurnRecord, receive: Receive, *, stopped: bool) -> TurnRecord:
    """The turn with its tokens, from the log."""
    request_id = request_id_of(turn.rid)
    record = pipeline.dispatcher.record_of(request_id) or await find_record(pipeline.bus, request_id)
    if record is None:
        raise invalid(_TURN_PARAM, "that turn has not finished, or the log no longer has it")
    try:
        state = await read_back(pipeline, record)
        async with (
            asyncio.timeout(
                None if record.outcome else ABORTED_TURN_END_TIMEOUT if stopped else TURN_END_TIMEOUT
            ),
            follow(pipeline, state, receive),
        ):
            output = await _output_of(state, state.samples[sample_index_of(turn.rid)])
    except TimeoutError:
        raise invalid(_TURN_PARAM, "that turn has not finished") from None
    except ApiError as error:
        if error.failure.code in _NOT_THE_TURNS_FAULT:
            raise
        raise invalid(
            _TURN_PARAM, f"that turn has no output to go on from ({error.failure.message})"
        ) from None
    return with_tokens(turn, state, output)


async def _output_of(state: ReqState, sample: Sample) -> list[int]:
    """The sample's token ids. This does not wait for the request's other samples."""
    output: list[int] = []
    while True:
        for delta in state.take():
            if delta.sample is sample:
                output += delta.token_ids
                if delta.finish is not None:
                    return output
        if state.failure is not None or not state.client_connected:
            raise ApiError(state.failure or HUNG_UP)
        state.buffer_room = sys.maxsize  # It is never parked, as a slow client is.
        await state.changed()


class OpenSessionBody(Struct):
    capacity_of_str_len: TokenCount
    session_id: Name | None = None
    timeout: Annotated[float, Meta(gt=0)] | None = None


class CloseSessionBody(Struct):
    session_id: Name


class SessionRoutes:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._opening = asyncio.Lock()
        self._swept = -math.inf

    def routes(self) -> list[ApiRoute]:
        return [
            ApiRoute("GET POST", "/open_session", self.open_session, "Open a session", (OpenSessionBody,)),
            ApiRoute(
                "GET POST", "/close_session", self.close_session, "Close a session", (CloseSessionBody,)
            ),
        ]

    async def open_session(self, http: Request) -> Response:
        fields = await read_fields(http)
        pipeline = self._models.named(fields.get("model"), "generate")
        refuse_unsupported(fields, {"streaming"})
        body, sessions = parse(fields, OpenSessionBody), Sessions(pipeline.bus)
        name = body.session_id or secrets.token_hex(16)
        await sessions.count()  # Without a broker, fail now and not after a wait for the lock.
        async with self._opening:
            if await sessions.find(name) is None:  # A duplicate is refused for what it is.
                await self._make_room(sessions, pipeline.settings.max_sessions)
            await sessions.open(name, body.capacity_of_str_len, body.timeout)
        return JsonResponse(name)

    async def close_session(self, http: Request) -> Response:
        fields = await read_fields(http)
        sessions = Sessions(self._models.named(fields.get("model"), "generate").bus)
        await sessions.close(await sessions.named(parse(fields, CloseSessionBody).session_id, "session_id"))
        return Response()

    async def _make_room(self, sessions: Sessions, most: int) -> None:
        if await sessions.count() < most:
            return
        if time.monotonic() - self._swept > SWEEP_SECONDS:
            await sessions.sweep()
            self._swept = time.monotonic()
        if await sessions.count() >= most:
            message = f"The server has its limit of {most} open sessions. Close one, or raise --max-sessions."
            raise refusal(message, status=429, code="too_many_sessions")
