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

from tokenbus.gateway.api.common.submit import follow, is_private, read_back
from tokenbus.gateway.api.sglang.protocol import Name, SessionParams, refuse_unsupported
from tokenbus.gateway.api.sglang.render import GenerateRenderer
from tokenbus.gateway.api.sglang.session_store import Session, Sessions, unknown_session
from tokenbus.gateway.dispatch.state import HUNG_UP, ReqState, Sample
from tokenbus.gateway.errors import ApiError, invalid, refusal
from tokenbus.gateway.http.app import ApiRoute
from tokenbus.gateway.http.auth import all_tenants, tenant_of
from tokenbus.gateway.http.json_body import JsonResponse, parse, read_fields
from tokenbus.gateway.limits import MAX_TURNS_AT_ONCE, TokenCount
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.infra.bus import BusError
from tokenbus.infra.bus.archive import find_record
from tokenbus.infra.bus.tables import Entry
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.conversations import TurnRecord
from tokenbus.schemas.ids import label_key, request_id_of, sample_index_of
from tokenbus.schemas.requests import GenerateReqInput, Prompt, TextPrompt, TokenPrompt

TURN_END_TIMEOUT = 2.0
"""How long the log is searched for the end of a turn that is not known to have one."""
ABORTED_TURN_END_TIMEOUT = 15.0
"""The same, for a turn that has been aborted."""
_TURN_PARAM = "session_params.rid"
_NOT_THE_TURNS_FAULT = ("overloaded", "shutting_down")

SWEEP_SECONDS = 1.0
"""A tenant's sessions are searched no more often, for those that have timed out or are too large."""


def sessions_of(pipeline: Pipeline, http: Request) -> Sessions:
    return Sessions(pipeline.bus, tenant_of(http), all_tenants(http))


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

    def __init__(self, pipeline: Pipeline, sessions: Sessions) -> None:
        self._pipeline, self._sessions = pipeline, sessions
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
            samples = state.samples[prompt * state.n : (prompt + 1) * state.n]
            if not await self._sessions.renew(
                session, state.rid, state.n, state.prompt_of(samples[0]).num_tokens
            ):
                raise unknown_session(params.id or "", "session_params.id")
            for sample in samples:
                key = label_key(names[sample.index])
                turn = TurnRecord(rid=sample.rid, route=state.record.route, parent=parent)
                revision = await self._sessions.turns_of(session).put(key, turn)
                self._begun.append((session, Entry(key, revision or 0, turn)))

    async def end(self, state: ReqState, renderer: GenerateRenderer) -> None:
        writes, longest = [], 0
        for session, (key, revision, turn) in self._begun:
            if (output := renderer.outputs[sample_index_of(turn.rid)]).complete:
                whole = with_tokens(turn, state, output.ids)
                longest = max(longest, len(whole.input_ids) + len(whole.output_ids))
                writes.append(self._sessions.turns_of(session).put(key, whole, replacing=revision))
        sessions = {session.value.key: session for session, _ in self._begun}
        renewals = (self._sessions.renew(one, longest=longest) for one in sessions.values())
        with suppress(BusError):  # The next turn will read the log instead.
            await asyncio.gather(*writes, *renewals)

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
            await turns.overwrite(entry.key)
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
        self._swept: dict[str, float] = {}
        """By tenant."""
        self._trimming: dict[tuple[Pipeline, str], asyncio.Task[None]] = {}

    def routes(self) -> list[ApiRoute]:
        return [
            ApiRoute("GET POST", "/open_session", self.open_session, "Open a session", (OpenSessionBody,)),
            ApiRoute(
                "GET POST", "/close_session", self.close_session, "Close a session", (CloseSessionBody,)
            ),
        ]

    def turns(self, pipeline: Pipeline, http: Request) -> Turns:
        """For a request that adds turns. Where there are several keys, its tenant makes room for them."""
        sessions = sessions_of(pipeline, http)

        async def trim() -> None:
            with suppress(BusError):
                await sessions.keep_to_share()
            await asyncio.sleep(SWEEP_SECONDS)

        if len(sessions.tenants) > 1 and (key := (pipeline, sessions.tenant)) not in self._trimming:
            self._trimming[key] = asyncio.create_task(trim())
            self._trimming[key].add_done_callback(lambda _: self._trimming.pop(key))
        return Turns(pipeline, sessions)

    async def open_session(self, http: Request) -> Response:
        fields = await read_fields(http)
        pipeline = self._models.named(fields.get("model"), "generate")
        refuse_unsupported(fields, {"streaming"})
        if is_private(pipeline, http):
            raise refusal(
                "A session stores its turns, which `store: false` and --retention-seconds 0 forbid."
            )
        body, sessions = parse(fields, OpenSessionBody), sessions_of(pipeline, http)
        name = body.session_id or secrets.token_hex(16)
        await sessions.count()  # Without a broker, fail now and not after a wait for the lock.
        async with self._opening:
            if await sessions.find(name) is None:  # A duplicate is refused for what it is.
                await self._make_room(sessions, pipeline.settings.max_sessions)
            await sessions.open(name, body.capacity_of_str_len, body.timeout)
        return JsonResponse(name)

    async def close_session(self, http: Request) -> Response:
        fields = await read_fields(http)
        sessions = sessions_of(self._models.named(fields.get("model"), "generate"), http)
        await sessions.close(await sessions.named(parse(fields, CloseSessionBody).session_id, "session_id"))
        return Response()

    async def _make_room(self, sessions: Sessions, max_sessions: int) -> None:
        """Each API key has an equal share of the sessions, rounded up."""
        most = math.ceil(max_sessions / max(len(sessions.tenants), 1))
        if await sessions.count() < most:
            return
        if time.monotonic() - self._swept.get(sessions.tenant, -math.inf) > SWEEP_SECONDS:
            await sessions.sweep()
            self._swept[sessions.tenant] = time.monotonic()
        if await sessions.count() >= most:
            who = "This API key" if len(sessions.tenants) > 1 else "The server"
            message = f"{who} has its limit of {most} open sessions. Close one, or raise --max-sessions."
            raise refusal(message, status=429, code="too_many_sessions")
