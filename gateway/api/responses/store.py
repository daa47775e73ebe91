"""Stored responses, and the items that a new response takes from them. Any gateway serves any of them."""

import asyncio
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import convert, msgpack, to_builtins
from starlette.requests import Request

from tokenbus.gateway.api.common.progress import Progress
from tokenbus.gateway.api.common.submit import follow, read_back
from tokenbus.gateway.api.responses.items import ID_PREFIXES
from tokenbus.gateway.api.responses.protocol import ResponsesBody
from tokenbus.gateway.api.responses.render import (
    ID_PREFIX,
    ResponseRenderer,
    View,
    bare_result,
    response_object,
)
from tokenbus.gateway.dispatch.output_reader import DISCARDED
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import ApiError, invalid, refusal
from tokenbus.gateway.http.auth import tenant_of
from tokenbus.gateway.http.json_body import Json
from tokenbus.gateway.limits import MAX_BODY_BYTES, MAX_MESSAGES
from tokenbus.gateway.models.adapters import model_name
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.archive import find_input
from tokenbus.infra.bus.reads import fail_fast, latest
from tokenbus.infra.bus.streams import RESPONSES
from tokenbus.infra.storage.erasure import ask_to_erase
from tokenbus.schemas.base import BaseReq
from tokenbus.schemas.conversations import ResponseDeletion, ResponseInput, ResponseResult, result_key
from tokenbus.schemas.ids import REQUEST_ID_LENGTH
from tokenbus.schemas.records import RequestRecord

_UNKNOWN = "does not exist, or has expired"

MAX_REFERRED = 1024
"""The most responses whose items one request may refer to."""

_OUTPUT_ID = re.compile(rf"[a-z]+_([0-9a-f]{{{REQUEST_ID_LENGTH}}})[0-9a-f]{{1,6}}")


@dataclass(frozen=True)
class Stored:
    pipeline: Pipeline
    record: RequestRecord
    view: View
    items: list[Json]
    param: str
    """The request's field that named this response."""

    async def reader(self) -> ResponseRenderer:
        """A renderer whose state a reply fills from the text log."""
        bus = self.pipeline.bus
        try:
            state = await read_back(self.pipeline, self.record)
        except ApiError as error:
            raise self.explained(error) from None
        return ResponseRenderer(
            self.view, state, model_name(self.record, self.pipeline.card), _keeper(bus, self.record)
        )

    async def abort(self) -> None:
        if self.record.outcome is None:
            await _send(self.pipeline.bus, self.record.abort())

    async def delete(self) -> None:
        await self.abort()
        await ask_to_erase(self.pipeline.bus, self.record)
        await _send(self.pipeline.bus, ResponseDeletion(rid=self.record.rid, route=self.record.route))

    def shown(self, result: Json) -> Json:
        return response_object(self.record, self.view, model_name(self.record, self.pipeline.card), result)

    def explained(self, error: ApiError) -> ApiError:
        if error.failure != DISCARDED:
            return error
        return _not_found(ID_PREFIX + self.record.rid, "has expired", self.param)


class Store:
    def __init__(self, models: ModelRegistry) -> None:
        self._models, self._progress = models, Progress()

    async def find(self, http: Request, response_id: str, param: str = "response_id") -> Stored:
        found = await self._models.response(response_id, tenant_of(http))
        if found is None or not response_id.startswith(ID_PREFIX):
            raise _not_found(response_id, _UNKNOWN, param)
        pipeline, record = found
        match await latest(pipeline.bus, RESPONSES, record.rid) or await find_input(pipeline.bus, record.rid):
            case ResponseInput() as given:
                return Stored(pipeline, record, convert(given.view, View), given.items, param)
            case ResponseDeletion():
                raise _not_found(response_id, "has been deleted", param)
        raise _not_found(
            response_id, "was not stored (`store: false`, or no retention), or has expired", param
        )

    async def current(self, http: Request, stored: Stored, *, aborted: bool = False) -> Json:
        """The response as it is now. Its output is empty until it has ended."""
        pipeline, record, outcome = stored.pipeline, stored.record, stored.record.outcome
        if isinstance(kept := await latest(pipeline.bus, RESPONSES, result_key(record.rid)), ResponseResult):
            return stored.shown(kept.fields)
        try:
            if await self._progress.has_ended(http, pipeline, record, due=aborted or outcome is not None):
                return await _read(http, stored)
        except ApiError as error:
            raise stored.explained(error) from None
        if outcome is not None and outcome.failure is not None:
            return stored.shown(bare_result("failed", outcome.failure))
        return stored.shown(bare_result("cancelled" if aborted or outcome else "in_progress"))


async def store_input(
    pipeline: Pipeline, state: ReqState, view: View, items: list[Json]
) -> Callable[[Json], object]:
    """Stores a new response's input. Returns the function that stores its result."""
    given = ResponseInput(rid=state.rid, route=state.record.route, view=to_builtins(view), items=items)
    await _send(pipeline.bus, given)
    await pipeline.dispatcher.keep_input(state, given)
    return _keeper(pipeline.bus, state.record)


async def _read(http: Request, stored: Stored) -> Json:
    renderer = await stored.reader()
    state = renderer.state
    async with follow(stored.pipeline, state, http.receive):
        try:
            deltas = await state.joined()
        except ApiError:
            if state.last_position is None:
                raise
            deltas = state.take()  # The response has failed, and not this reading of it.
    return renderer.whole(deltas)


async def _send(bus: Bus, message: BaseReq) -> None:
    await fail_fast(bus, lambda: bus.send(message))


def _keeper(bus: Bus, request: BaseReq) -> Callable[[Json], object]:
    """A function that stores the result. Any thread may call it, since a large reply is rendered on one."""

    def keep(result: Json) -> None:
        if not bus.outbox.full:
            bus.post(ResponseResult(rid=request.rid, route=request.route, fields=result))

    loop = asyncio.get_running_loop()
    return lambda result: loop.call_soon_threadsafe(keep, result)


def _not_found(response_id: str, why: str, param: str) -> ApiError:
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return refusal(f"The response `{response_id:.100}` {why}.", status=404, param=param, code=code)


class Context:
    """All the items that a new response follows: its chain's, those that it refers to, and its own."""

    def __init__(self, store: Store, http: Request) -> None:
        self._store, self._http = store, http
        self._referred: dict[str, dict[str, Json]] = {}

    async def items(self, body: ResponsesBody) -> list[Json]:
        items, referred_bytes = [], 0
        if body.previous_response_id:
            earlier, output = await self._ended(body.previous_response_id, "previous_response_id")
            items = earlier + output
        for index, given in enumerate(body.items()):
            param = f"input[{index}]"
            if given.kind == "item_reference":
                items.append(await self._referred_to(given.id or "", f"{param}.id"))
                if (referred_bytes := referred_bytes + len(msgpack.encode(items[-1]))) > MAX_BODY_BYTES:
                    raise invalid("input", f"its references exceed {MAX_BODY_BYTES // 2**20} MiB")
            else:
                item = given.stored(param)
                items.append(item | {"id": given.id or f"{ID_PREFIXES[given.kind]}_{secrets.token_hex(8)}"})
        if len(items) > MAX_MESSAGES:
            raise invalid("input", f"with those of earlier responses, it may have {MAX_MESSAGES} items")
        return items

    async def _referred_to(self, item_id: str, param: str) -> Json:
        if parts := _OUTPUT_ID.fullmatch(item_id):
            if (rid := parts[1]) not in self._referred:
                if len(self._referred) == MAX_REFERRED:
                    raise invalid("input", f"it may refer to the items of {MAX_REFERRED} responses")
                _, output = await self._ended(ID_PREFIX + rid, param)
                self._referred[rid] = {item["id"]: item for item in output}
            if item_id in self._referred[rid]:
                return self._referred[rid][item_id]
        message = f"No stored response has the output item `{item_id:.100}`."
        raise refusal(message, status=404, param=param, code="not_found")

    async def _ended(self, response_id: str, param: str) -> tuple[list[Json], list[Json]]:
        """A response's input and output."""
        stored = await self._store.find(self._http, response_id, param)
        response = await self._store.current(self._http, stored)
        if response["status"] == "in_progress":
            raise invalid(param, f"the response `{response_id}` is still in progress")
        return stored.items, response["output"]
