"""The turns that one request adds to sessions: one for each sample of a prompt with `session_params`.

A session changes only once the tokenizer has accepted the request, so a refused one loses nothing. A turn's
tokens are stored before its reply's last byte, and only if nobody has replaced it or closed its session.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.limits import MAX_TURNS_AT_ONCE
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.gateway.sglang.render import GenerateRenderer
from tokenbus.gateway.sglang.sessions import history
from tokenbus.gateway.sglang.sessions.params import SessionParams
from tokenbus.gateway.sglang.sessions.store import Session, Sessions, unknown_session
from tokenbus.infra.bus import BusError
from tokenbus.infra.bus.tables import Entry
from tokenbus.schemas.control import AbortReq
from tokenbus.schemas.conversations import TurnRecord
from tokenbus.schemas.ids import label_key, request_id_of, sample_index_of
from tokenbus.schemas.requests import GenerateReqInput, Prompt, TextPrompt, TokenPrompt


class _Link(NamedTuple):
    """How a prompt joins its session."""

    params: SessionParams
    session: Session
    parent: str | None


class Turns:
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
            if not await self._sessions.renew(session, state.request.rid, state.n):
                raise unknown_session(params.id or "", "session_params.id")
            for sample in state.samples[prompt * state.n : (prompt + 1) * state.n]:
                key = label_key(names[sample.index])
                turn = TurnRecord(rid=sample.rid, route=state.request.route, parent=parent)
                revision = await self._sessions.turns_of(session).put(key, turn)
                self._begun.append((session, Entry(key, revision or 0, turn)))

    async def end(self, state: ReqState, renderer: GenerateRenderer) -> None:
        writes = []
        for session, (key, revision, turn) in self._begun:
            if (output := renderer.outputs[sample_index_of(turn.rid)]).complete:
                whole = history.with_tokens(turn, state, output.ids)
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
            raise invalid(history.PARAM, f"the session `{params.id}` has no turn `{name}`")
        if entry.value.input_ids:
            return entry.value
        if params.replace:
            self._stop(entry.value)
        turn = await history.recover(self._pipeline, entry.value, receive, stopped=bool(params.replace))
        await turns.put(entry.key, turn, replacing=entry.revision)
        return turn

    async def _drop_after(self, link: _Link) -> None:
        """Erase the turns that descend from its parent, or all if it has none, and stop those that run."""
        turns = self._sessions.turns_of(link.session)
        children: dict[str | None, list[Entry[TurnRecord]]] = {}
        async for key, revision, turn in turns:
            slim = replace(turn, input_ids=turn.input_ids[:1], output_ids=[])
            children.setdefault(link.parent and turn.parent, []).append(Entry(key, revision, slim))
        doomed = children.pop(link.parent, [])
        for entry in doomed:
            doomed += children.pop(entry.value.rid, [])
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
