"""Stored responses. All is on the bus, so any gateway serves any of them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from msgspec import convert, to_builtins
from starlette.requests import Request

from tokenbus.gateway.blocks.render import Json
from tokenbus.gateway.dispatch.feeds import DISCARDED
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import ApiError, refusal
from tokenbus.gateway.outbound.reply import serving
from tokenbus.gateway.pipelines.adapters import model_name
from tokenbus.gateway.pipelines.models import Models
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.gateway.responses.progress import Progress
from tokenbus.gateway.responses.render import ID_PREFIX, ResponseRenderer, View, bare_result, response_object
from tokenbus.infra.bus import Bus
from tokenbus.infra.bus.reads import fail_fast, latest
from tokenbus.infra.bus.streams import RESPONSES
from tokenbus.schemas.base import BaseReq
from tokenbus.schemas.conversations import ResponseDeletion, ResponseInput, ResponseResult, result_key
from tokenbus.schemas.records import RequestRecord

_UNKNOWN = "does not exist, or has expired"


@dataclass(frozen=True)
class Stored:
    pipeline: Pipeline
    record: RequestRecord
    view: View
    items: list[Json]
    param: str
    """The field that named it."""

    async def reader(self) -> ResponseRenderer:
        """A renderer whose state a reply fills from the text log."""
        bus = self.pipeline.bus
        try:
            state = await self.pipeline.read_back(self.record)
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
        await _send(self.pipeline.bus, ResponseDeletion(rid=self.record.rid, route=self.record.route))

    def shown(self, result: Json) -> Json:
        return response_object(self.record, self.view, model_name(self.record, self.pipeline.card), result)

    def explained(self, error: ApiError) -> ApiError:
        if error.failure != DISCARDED:
            return error
        return _not_found(ID_PREFIX + self.record.rid, "has expired", self.param)


class Store:
    def __init__(self, models: Models) -> None:
        self._models, self._progress = models, Progress()

    async def find(self, response_id: str, param: str = "response_id") -> Stored:
        found = await self._models.response(response_id) if response_id.startswith(ID_PREFIX) else None
        if found is None:
            raise _not_found(response_id, _UNKNOWN, param)
        pipeline, record = found
        match await latest(pipeline.bus, RESPONSES, record.rid):
            case ResponseInput() as given:
                return Stored(pipeline, record, convert(given.view, View), given.items, param)
            case ResponseDeletion():
                raise _not_found(response_id, "has been deleted", param)
        raise _not_found(response_id, "was made with `store: false`, or has expired", param)

    async def current(self, http: Request, stored: Stored, *, aborted: bool = False) -> Json:
        """The response as it is now. Its output is empty until it has ended."""
        pipeline, record, outcome = stored.pipeline, stored.record, stored.record.outcome
        if isinstance(kept := await latest(pipeline.bus, RESPONSES, result_key(record.rid)), ResponseResult):
            return stored.shown(kept.fields)
        try:
            if await self._progress.has_ended(pipeline, record, due=aborted or outcome is not None):
                return await _read(http, stored)
        except ApiError as error:
            raise stored.explained(error) from None
        if outcome is not None and outcome.failure is not None:
            return stored.shown(bare_result("failed", outcome.failure))
        return stored.shown(bare_result("cancelled" if aborted or outcome else "in_progress"))


def storing(pipeline: Pipeline, state: ReqState, view: View, items: list[Json]) -> ResponseRenderer:
    """The renderer of a new response that is to be kept."""
    bus, request = pipeline.bus, state.request
    given = ResponseInput(rid=request.rid, route=request.route, view=to_builtins(view), items=items)
    state.on_accepted = partial(_send, bus, given)
    return ResponseRenderer(view, state, model_name(state.record, pipeline.card), _keeper(bus, request))


async def _read(http: Request, stored: Stored) -> Json:
    renderer = await stored.reader()
    state = renderer.state
    async with serving(stored.pipeline.dispatcher, state, http.receive):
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
    """It may be called from any thread, since a large reply is rendered apart."""

    def keep(result: Json) -> None:
        if not bus.outbox.full:
            bus.post(ResponseResult(rid=request.rid, route=request.route, fields=result))

    loop = asyncio.get_running_loop()
    return lambda result: loop.call_soon_threadsafe(keep, result)


def _not_found(response_id: str, why: str, param: str) -> ApiError:
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return refusal(f"The response `{response_id:.100}` {why}.", status=404, param=param, code=code)
