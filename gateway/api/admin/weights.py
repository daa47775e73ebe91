"""SGLang's /update_weights_from_disk.

Every executor first copies and checks the checkpoint, and a bad one leaves no trace. One write to the bucket
then puts the update in force, and each executor restarts on it once its requests have ended. Should one fail
to load it even so, the earlier weights are put in force again.
"""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from tokenbus.gateway.api.admin.control import abort_all
from tokenbus.gateway.api.common.errors import failure_response, sglang_error_body
from tokenbus.gateway.api.common.options import UNSET, refuse_unsupported
from tokenbus.gateway.errors import ApiError, invalid, refusal
from tokenbus.gateway.http.app import ApiRoute, Dialect
from tokenbus.gateway.http.json_body import JsonResponse, parse, read_fields
from tokenbus.gateway.models.broadcast import POLL_INTERVAL, Acks
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.infra.bus import BusError
from tokenbus.infra.bus.identity import TENSORS, WEIGHT_VERSION, WEIGHTS, amend, on_record
from tokenbus.infra.bus.reads import fail_fast
from tokenbus.infra.bus.state import read_update, replace_update
from tokenbus.schemas.base import Failure
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.weights import MAX_VERSION_LENGTH, CheckedWeights, ReadWeightsReqInput, WeightUpdate

RETURN_TIMEOUT = 30.0
"""How long to wait for an executor that has left, once all others are ready."""
UNSUPPORTED = {
    "load_format": ("auto", "safetensors"),
    "is_async": UNSET,
    "keep_pause": UNSET,
    "manifest": UNSET,
}


class UpdateBody(Struct):
    model_path: Annotated[str, Meta(min_length=1, max_length=4096)]
    weight_version: Annotated[str, Meta(min_length=1, max_length=MAX_VERSION_LENGTH)] | None = None
    """Default: a hash of the tensors."""
    abort_all_requests: bool = False


class WeightRoutes:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._updating: set[Pipeline] = set()

    def dialect(self) -> Dialect:
        path, summary = "/update_weights_from_disk", "Serve another checkpoint of the model"
        return Dialect(
            _error_response, [ApiRoute("POST", path, self.update, summary, (UpdateBody,), key="admin")]
        )

    async def update(self, http: Request) -> Response:
        fields = await read_fields(http)
        refuse_unsupported(fields, UNSUPPORTED)
        pipeline, body = self._models.named(fields.get("model"), "generate"), parse(fields, UpdateBody)
        if not (body.weight_version or "").isprintable():
            raise invalid("weight_version", "expected printable characters")
        if pipeline in self._updating:
            raise _overtaken()
        self._updating.add(pipeline)
        try:
            await pipeline.membership.refresh()
            paused = [one.engine for one in pipeline.membership.executors() if one.paused and one.engine]
            version = await _Update(pipeline, body).carry_out()
        finally:
            self._updating.remove(pipeline)
        return JsonResponse(
            {
                "success": True,
                "message": f"The weights {version} are being served.",
                "num_paused_requests": sum(one.running + one.waiting for one in paused),
                "weight_version": version,
            }
        )


class _Update:
    def __init__(self, pipeline: Pipeline, body: UpdateBody) -> None:
        self._pipeline, self._bus, self._body = pipeline, pipeline.bus, body
        self._order = ReadWeightsReqInput(rid=new_request_id(), route=pipeline.route, path=body.model_path)
        self._deadline = time.monotonic() + pipeline.settings.request_timeout
        self._executors = 0

    async def carry_out(self) -> str:
        """Returns the version once no executor has other weights."""
        bus = self._bus
        old, revision = await fail_fast(bus, partial(read_update, bus))
        identity, _ = await fail_fast(bus, partial(on_record, bus))
        old_digests = old.digests if old else {one: identity.get(one, "") for one in (WEIGHTS, TENSORS)}
        old_version = old.weight_version if old else identity.get(WEIGHT_VERSION)
        new = await self._check()
        if new.weight_version == old_version:
            if new.digests != old_digests:
                raise invalid("weight_version", f"`{old_version}` is the name of the other weights in force")
            await self._await_executors(old, list)  # The caller is trying again.
            return new.weight_version
        with self._pipeline.broadcaster.refusals(self._order) as refusals:
            await self._put_in_force(new, revision)
            await amend(bus, new.digests)
            if self._body.abort_all_requests:
                await abort_all(self._pipeline)
            if (problem := await self._await_executors(new, refusals)) is None:
                return new.weight_version
        current, revision = await bus.link.retry(partial(read_update, bus))
        if _key(current) != new.key:
            raise _overtaken()
        await amend(bus, old_digests)  # first, since executors with the weights of --model are held to it
        await self._put_in_force(old, revision)
        await self._await_executors(old, list)
        raise self._bad(f"an executor could not load it, and the weights {old_version} are back. {problem}")

    async def _check(self) -> WeightUpdate:
        acks = await self._ask()
        if not (acks.details or acks.late):  # The executors have died, and their successors are asked.
            await self._await_any_executor()
            acks = await self._ask()
        if acks.refused:
            raise self._bad(acks.details[acks.refused[0]])
        if acks.late:
            message = f"{', '.join(acks.late)} did not read the checkpoint in time. Nothing has changed."
            raise refusal(message, status=504, code="unconfirmed")
        checked = [msgspec.json.decode(one, type=CheckedWeights) for one in acks.details.values()]
        if not checked:
            message = "No executor is there to read the checkpoint. Nothing has changed. Try again."
            raise refusal(message, status=503, code="model_unavailable")
        if any(one.digests != checked[0].digests for one in checked):
            raise self._bad("the executors have different files at that path")
        self._executors = len(checked) + len(acks.silent)
        return WeightUpdate(
            key=self._order.rid,
            weight_version=self._body.weight_version or checked[0].digests[TENSORS],
            path=self._body.model_path,
            digests=checked[0].digests,
            launches=sorted({one.launch for one in checked}),
        )

    async def _ask(self) -> Acks:
        return await self._pipeline.broadcaster.send(self._order, self._deadline - time.monotonic())

    async def _await_any_executor(self) -> None:
        executors = self._pipeline.membership.executors
        while not any(one.ready for one in executors()) and time.monotonic() < self._deadline:  # noqa: ASYNC110
            await asyncio.sleep(POLL_INTERVAL)

    async def _put_in_force(self, update: WeightUpdate | None, revision: int) -> None:
        """A write that seems to have failed may have been stored, so the bucket says how it went."""
        retry = self._bus.link.retry
        await retry(partial(replace_update, self._bus, update, revision))
        if _key((await retry(partial(read_update, self._bus)))[0]) != _key(update):
            raise _overtaken()

    async def _await_executors(
        self, update: WeightUpdate | None, refusals: Callable[[], list[str]]
    ) -> str | None:
        """Returns why an executor cannot load these weights, or None once all have."""
        enough_at = math.inf
        while not (problems := refusals()):
            now, executors = time.monotonic(), self._pipeline.membership.executors()
            keys = {one.settings.get("weight_update", "") if one.ready else None for one in executors}
            enough_at = min(enough_at, now + RETURN_TIMEOUT) if keys == {_key(update)} else math.inf
            if keys == {_key(update)} and (len(executors) >= self._executors or now > enough_at):
                return None
            if now > self._deadline:
                name = f"The weights {update.weight_version}" if update else "The weights of --model"
                message = f"{name} are in force, but not every executor has loaded them in --request-timeout."
                raise refusal(message, status=504, code="unconfirmed")
            with suppress(BusError):
                if _key((await fail_fast(self._bus, partial(read_update, self._bus)))[0]) != _key(update):
                    raise _overtaken()
            await asyncio.sleep(POLL_INTERVAL)
        return problems[0]

    def _bad(self, problem: str) -> ApiError:
        message = f"Cannot use the checkpoint in {self._body.model_path}: {problem.removesuffix('.')}."
        return refusal(message, param="model_path", code="invalid_checkpoint")


def _key(update: WeightUpdate | None) -> str:
    return update.key if update else ""


def _overtaken() -> ApiError:
    return refusal("Another update of the weights is under way.", status=409, code="update_in_progress")


def _error_response(failure: Failure) -> Response:
    body = {"success": False, "message": failure.message, "num_paused_requests": 0}
    return failure_response(sglang_error_body(failure) | body, failure)
