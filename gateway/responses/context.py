"""All the items that a new response follows: its chain's, those that it refers to, and its own."""

import re
import secrets

from msgspec import msgpack
from starlette.requests import Request

from tokenbus.gateway.blocks.render import Json
from tokenbus.gateway.errors import invalid, refusal
from tokenbus.gateway.limits import MAX_BODY_BYTES, MAX_MESSAGES
from tokenbus.gateway.responses.items import ID_PREFIXES
from tokenbus.gateway.responses.options import ResponsesBody
from tokenbus.gateway.responses.render import ID_PREFIX
from tokenbus.gateway.responses.store import Store
from tokenbus.schemas.ids import REQUEST_ID_LENGTH

MAX_REFERRED = 1024
"""Responses whose items one request refers to."""

_OUTPUT_ID = re.compile(rf"[a-z]+_([0-9a-f]{{{REQUEST_ID_LENGTH}}})[0-9a-f]{{1,6}}")


class Context:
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
        stored = await self._store.find(response_id, param)
        response = await self._store.current(self._http, stored)
        if response["status"] == "in_progress":
            raise invalid(param, f"the response `{response_id}` is still in progress")
        return stored.items, response["output"]
