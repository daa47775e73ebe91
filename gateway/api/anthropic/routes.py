"""/v1/messages and /v1/messages/count_tokens."""

from msgspec import convert
from starlette.requests import Request
from starlette.responses import Response

from tokenbus.gateway.api.anthropic.protocol import UNSUPPORTED, Conversation, MessagesBody
from tokenbus.gateway.api.anthropic.render import MessageRenderer, View, error_response
from tokenbus.gateway.api.common.content_blocks import block_reply, resume_blocks
from tokenbus.gateway.api.common.options import refuse_unsupported
from tokenbus.gateway.api.common.streams import Resumer
from tokenbus.gateway.api.common.submit import read_back, submit, tokenize
from tokenbus.gateway.http.app import ApiRoute, Dialect
from tokenbus.gateway.http.json_body import JsonResponse, parse, read_fields
from tokenbus.gateway.models.adapters import model_name, with_adapter
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.schemas.adapters import Adapter
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.requests import ChatPrompt


class AnthropicRoutes:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def dialect(self) -> Dialect:
        body, counts = (MessagesBody, Conversation), "Count a chat's tokens, in Anthropic's form"
        routes = [
            ApiRoute("POST", "/v1/messages", self.create, "Chat, in Anthropic's form", body, streams=True),
            ApiRoute("POST", "/v1/messages/count_tokens", self.count_tokens, counts, body),
        ]
        return Dialect(error_response, routes)

    def resumers(self) -> dict[str, Resumer]:
        return {MessageRenderer.ID_PREFIX: _resume}

    async def create(self, http: Request) -> Response:
        pipeline, adapter, prompt, body = await self._read(http)
        request, view = with_adapter(body.translate(pipeline.route, prompt), adapter), body.view()
        prefix, labels = MessageRenderer.ID_PREFIX, body.labels(request)
        async with submit(
            pipeline, http, request, prefix, lifetime=body.lifetime, view=view, labels=labels
        ) as opened:
            renderer = MessageRenderer(view, opened.state, model_name(opened.state.record, pipeline.card))
            return block_reply(opened, renderer, stream=body.stream)

    async def count_tokens(self, http: Request) -> Response:
        pipeline, _, prompt, body = await self._read(http)
        info = await tokenize(pipeline, http, prompt, body.thinking_options())
        return JsonResponse({"input_tokens": info.num_tokens})

    async def _read(self, http: Request) -> tuple[Pipeline, Adapter | None, ChatPrompt, MessagesBody]:
        fields = await read_fields(http)
        pipeline, adapter = self._models.chosen(fields, "generate")
        refuse_unsupported(fields, UNSUPPORTED)
        body = parse(fields, MessagesBody).normalized()
        prompt = parse(fields, Conversation).prompt(body.chat_template_kwargs)
        return pipeline, adapter, await pipeline.images.load(prompt), body


async def _resume(http: Request, pipeline: Pipeline, record: RequestRecord, stream: bool) -> Response:
    state = await read_back(pipeline, record)
    renderer = MessageRenderer(convert(record.view, View), state, model_name(record, pipeline.card))
    return await resume_blocks(http, pipeline, renderer, stream=stream)
