"""/v1/files and /v1/batches. These routes only read and write the store, where a `Runner` finds its work."""

import time
from typing import TypeVar

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from tokenbus.gateway.api.batches.housekeeping import STORE_FULL, check_room_for_record, keep_seconds
from tokenbus.gateway.api.batches.protocol import (
    BatchBody,
    FileForm,
    Paging,
    batch_object,
    file_object,
    page_of,
    status_of,
)
from tokenbus.gateway.api.batches.upload import receive_file
from tokenbus.gateway.api.common.errors import openai_error_response
from tokenbus.gateway.api.common.idempotency import claim_key
from tokenbus.gateway.errors import ApiError, refusal
from tokenbus.gateway.http.app import ApiRoute, Dialect
from tokenbus.gateway.http.auth import all_tenants, tenant_of
from tokenbus.gateway.http.json_body import JsonResponse, parse, read_fields
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.infra.bus.files import FileGoneError, FileStore, StoreFullError, unfinished_batches
from tokenbus.schemas.batches import BATCH_PREFIX, FILE_PREFIX, BatchRecord, FileRecord, Listed, new_id
from tokenbus.schemas.tenants import may_see

L = TypeVar("L", bound=Listed)


class BatchRoutes:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def dialect(self) -> Dialect:
        file, batch, paging = "/v1/files/{id}", "/v1/batches/{id}", Paging.__struct_fields__
        routes = [
            ApiRoute("POST", "/v1/files", self.upload, "Upload a batch's input", (FileForm,), uploads=True),
            ApiRoute("GET", "/v1/files", self.list_files, "List files", query=[*paging, "purpose"]),
            ApiRoute("GET", file, self.retrieve_file, "Describe a file"),
            ApiRoute("GET", f"{file}/content", self.content, "Download a file"),
            ApiRoute("DELETE", file, self.delete_file, "Erase a file"),
            ApiRoute("POST", "/v1/batches", self.create, "Create a batch", (BatchBody,)),
            ApiRoute("GET", "/v1/batches", self.list_batches, "List batches", query=paging),
            ApiRoute("GET", batch, self.retrieve, "Describe a batch"),
            ApiRoute("POST", f"{batch}/cancel", self.cancel, "Cancel a batch"),
        ]
        return Dialect(openai_error_response, routes)

    async def upload(self, http: Request) -> Response:
        self._check_retention()
        pipeline = self._models.default
        try:
            return JsonResponse(file_object(await receive_file(http, pipeline.files, pipeline.settings)))
        except StoreFullError:
            raise ApiError(STORE_FULL) from None
        except FileGoneError:
            raise refusal(
                "The server was purged during the upload. Try again.", status=503, code="purged"
            ) from None

    async def list_files(self, http: Request) -> Response:
        purpose = http.query_params.get("purpose")
        files = [one for one in await self._all(http, FileRecord) if purpose in (None, one.purpose)]
        return JsonResponse(page_of(files, http.query_params, file_object, default=10_000, most=10_000))

    async def retrieve_file(self, http: Request) -> Response:
        return JsonResponse(file_object((await self._find(http, FileRecord))[1]))

    async def content(self, http: Request) -> Response:
        pipeline, file = await self._find(http, FileRecord)
        try:
            await pipeline.files.key(file.id)
        except FileGoneError:
            raise _not_found(file.id, "id") from None
        # If the file is deleted meanwhile, the connection is cut short of this length.
        headers = {"content-length": str(file.size), "x-content-type-options": "nosniff"}
        pieces = FileStore(pipeline.bus, patient=True).read(file)
        return StreamingResponse(pieces, headers=headers, media_type="application/octet-stream")

    async def delete_file(self, http: Request) -> Response:
        pipeline, file = await self._find(http, FileRecord)
        for batch in unfinished_batches(await pipeline.files.records()):
            if batch.input_file == file.id:
                message = f"The batch `{batch.id}` is reading this file. Cancel it, or wait for its end."
                raise refusal(message, status=409, param="id", code="file_in_use")
        await pipeline.files.erase(file.id)
        return JsonResponse({"id": file.id, "object": "file", "deleted": True})

    async def create(self, http: Request) -> Response:
        body = parse(await read_fields(http), BatchBody)
        self._check_retention(may_store=http.state.may_store)
        name = new_id(BATCH_PREFIX)
        async with claim_key(self._models.default, http, name, self._exists) as earlier:
            if earlier is None:
                return JsonResponse(batch_object(await self._create(http, body, name)))
        return JsonResponse(batch_object((await self._find(http, BatchRecord, earlier))[1]))

    async def list_batches(self, http: Request) -> Response:
        batches = await self._all(http, BatchRecord)
        return JsonResponse(page_of(batches, http.query_params, batch_object, default=20, most=100))

    async def retrieve(self, http: Request) -> Response:
        return JsonResponse(batch_object((await self._find(http, BatchRecord))[1]))

    async def cancel(self, http: Request) -> Response:
        def cancelling(batch: BatchRecord) -> BatchRecord:
            return (
                batch
                if batch.outcome or batch.cancelling_at
                else replace(batch, cancelling_at=int(time.time()))
            )

        pipeline, found = await self._find(http, BatchRecord)
        if (batch := await pipeline.files.change(found.id, cancelling)) is None:
            raise _not_found(found.id, "id")
        if not batch.cancelling_at:
            message = f"The batch cannot be cancelled, since it is {status_of(batch)}."
            raise refusal(message, status=409, param="id", code="batch_ended")
        return JsonResponse(batch_object(batch))

    async def _create(self, http: Request, body: BatchBody, name: str) -> BatchRecord:
        """A batch is stored beside its input, whichever models its lines name."""
        pipeline, file = await self._find(http, FileRecord, body.input_file_id, "input_file_id")
        if file.purpose != "batch":
            raise refusal("This file is a batch's result.", param="input_file_id", code="invalid_value")
        now, tenant = int(time.time()), tenant_of(http)
        default = self._models.named(None, body.task())
        batch = BatchRecord(
            id=name,
            tenant=tenant,
            created_at=now,
            keep_seconds=await keep_seconds(pipeline.files, pipeline.settings, body.output_expires_after),
            input_file=file.id,
            output_file=new_id(FILE_PREFIX),
            error_file=new_id(FILE_PREFIX),
            endpoint=body.endpoint,
            models=[*dict.fromkeys(one.card.name for one in (default, *self._models))],
            completion_window=body.completion_window,
            expires_at=now + body.window_seconds(),
            metadata=body.metadata,
        )
        try:
            await check_room_for_record(pipeline.files, tenant, len(all_tenants(http)))
            await pipeline.files.put(batch)
        except StoreFullError:
            raise ApiError(STORE_FULL) from None
        return batch

    def _check_retention(self, *, may_store: bool = True) -> None:
        if self._models.default.settings.retention_seconds == 0:
            message = "Files and batches are stored, and this server keeps nothing: --retention-seconds is 0."
            raise refusal(message, code="storage_disabled")
        if not may_store:
            raise refusal("A batch stores its results.", param="store", code="unsupported_parameter")

    async def _exists(self, name: str) -> bool:
        return any([await pipeline.files.get(name) for pipeline in self._models])

    async def _find(
        self, http: Request, kind: type[L], name: str | None = None, param: str = "id"
    ) -> tuple[Pipeline, L]:
        """By default, what the path names. To a tenant that may not see it, there is none."""
        name = http.path_params["id"] if name is None else name
        for pipeline in self._models:
            record = await pipeline.files.get(name)
            if isinstance(record, kind) and may_see(tenant_of(http), record.tenant):
                return pipeline, record
        raise _not_found(name, param)

    async def _all(self, http: Request, kind: type[L]) -> list[L]:
        records = [one for pipeline in self._models for one in await pipeline.files.records()]
        return [one for one in records if isinstance(one, kind) and may_see(tenant_of(http), one.tenant)]


def _not_found(name: str, param: str) -> ApiError:
    message = f"`{name:.100}` does not exist, or is no longer kept."
    return refusal(message, status=404, param=param, code="not_found")
