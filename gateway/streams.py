"""/v1/streams/{id}: steering a response that is under way, whatever its dialect."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.dispatcher import Dispatcher
from tokenbus.gateway.errors import refusal
from tokenbus.gateway.reply import JsonResponse
from tokenbus.schemas.ids import REQUEST_ID_LENGTH
from tokenbus.schemas.model import ModelCard


class StreamRoutes:
    def __init__(self, dispatcher: Dispatcher, card: ModelCard) -> None:
        self._dispatcher, self._card = dispatcher, card

    def routes(self) -> list[Route]:
        return [Route("/v1/streams/{id}/end_thinking", self.end_thinking, methods=["POST"])]

    async def end_thinking(self, request: Request) -> Response:
        if self._card.markers is None:
            raise refusal("This model has no thinking markers. Set --reasoning-start and --reasoning-end.")
        response_id = request.path_params["id"]  # A dialect's prefix, then the request's id.
        if not await self._dispatcher.end_thinking(response_id[-REQUEST_ID_LENGTH:]):
            raise refusal("No response with this id is under way.", status=404, param="id", code="not_found")
        return JsonResponse({"id": response_id, "status": "ok"})
