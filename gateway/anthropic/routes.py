"""/v1/messages and /v1/messages/count_tokens."""

from msgspec import convert
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.anthropic.errors import error_response
from tokenbus.gateway.anthropic.messages import Conversation
from tokenbus.gateway.anthropic.options import UNSUPPORTED, MessagesBody
from tokenbus.gateway.anthropic.render import MessageRenderer, View
from tokenbus.gateway.blocks.render import last_event, reply_with
from tokenbus.gateway.dialect import Dialect
from tokenbus.gateway.inbound.body import parse, read_fields
from tokenbus.gateway.openai.unsupported import refuse_unsupported
from tokenbus.gateway.outbound.reply import JsonResponse
from tokenbus.gateway.pipelines.adapters import model_name, with_adapter
from tokenbus.gateway.pipelines.models import Models
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.schemas.adapters import Adapter
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.requests import ChatPrompt


class AnthropicRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models

    def dialect(self) -> Dialect:
        routes = [
            Route("/v1/messages", self.create, methods=["POST"]),
            Route("/v1/messages/count_tokens", self.count_tokens, methods=["POST"]),
        ]
        return Dialect(error_response, routes, resumers={MessageRenderer.ID_PREFIX: _resume})

    async def create(self, http: Request) -> Response:
        pipeline, adapter, prompt, body = await self._read(http)
        request, view = with_adapter(body.translate(pipeline.route, prompt), adapter), body.view()
        prefix, labels = MessageRenderer.ID_PREFIX, body.labels(request)
        state = pipeline.track(http, request, prefix, lifetime=body.lifetime, view=view, labels=labels)
        renderer = MessageRenderer(view, state, model_name(state.record, pipeline.card))
        return reply_with(pipeline.dispatcher, renderer, stream=body.stream)

    async def count_tokens(self, http: Request) -> Response:
        pipeline, _, prompt, body = await self._read(http)
        info = await pipeline.tokenize(http, prompt, body.thinking_options())
        return JsonResponse({"input_tokens": info.num_tokens})

    async def _read(self, http: Request) -> tuple[Pipeline, Adapter | None, ChatPrompt, MessagesBody]:
        fields = await read_fields(http)
        pipeline, adapter = self._models.chosen(fields, "generate")
        refuse_unsupported(fields, also=UNSUPPORTED)
        body = parse(fields, MessagesBody).settled()
        prompt = parse(fields, Conversation).prompt(body.chat_template_kwargs)
        return pipeline, adapter, await pipeline.images.load(prompt), body


async def _resume(http: Request, pipeline: Pipeline, record: RequestRecord, stream: bool) -> Response:
    state = await pipeline.read_back(record)
    renderer = MessageRenderer(convert(record.view, View), state, model_name(record, pipeline.card))
    renderer.after = last_event(http)
    return reply_with(pipeline.dispatcher, renderer, stream=stream)
