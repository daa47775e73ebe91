"""The dialect's routes: each reads a body, translates it, and hands it to the dispatcher."""

from functools import partial
from typing import Any

from msgspec import Struct, convert
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.dialect import Dialect
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.inbound.body import parse, read_fields
from tokenbus.gateway.limits import TokenId
from tokenbus.gateway.openai.chat import ChatBody, ChatRenderer
from tokenbus.gateway.openai.completions import CompletionBody, CompletionRenderer
from tokenbus.gateway.openai.errors import error_response
from tokenbus.gateway.openai.messages import Conversation
from tokenbus.gateway.openai.options import GenerateBody
from tokenbus.gateway.openai.render import ChoiceRenderer, View
from tokenbus.gateway.openai.unsupported import refuse_unsupported
from tokenbus.gateway.outbound.events import Renderer
from tokenbus.gateway.outbound.reply import JsonResponse, reply_to
from tokenbus.gateway.pipelines.adapters import model_name, with_adapter
from tokenbus.gateway.pipelines.models import Models
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.schemas.adapters import Adapter
from tokenbus.schemas.model import ModelCard, Task
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.requests import GenerateOptions, GenerateReqInput, Prompt, TextPrompt, TokenPrompt


class TokenizeBody(Struct):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Struct):
    tokens: list[TokenId]


class OpenAIRoutes:
    def __init__(self, models: Models) -> None:
        self._models = models

    def dialect(self) -> Dialect:
        routes = [
            Route("/v1/chat/completions", self.chat, methods=["POST"]),
            Route("/v1/completions", self.complete, methods=["POST"]),
            Route("/tokenize", self.tokenize, methods=["POST"]),
            Route("/detokenize", self.detokenize, methods=["POST"]),
        ]
        kinds = (ChatRenderer, CompletionRenderer)
        renderers = {kind.ID_PREFIX: partial(_renderer_again, kind) for kind in kinds}
        return Dialect(error_response, routes, renderers=renderers)

    async def chat(self, http: Request) -> Response:
        pipeline, adapter, fields = await self._read(http, "generate")
        conversation = parse(fields, Conversation)
        prompt, body = conversation.prompt(), parse(fields, ChatBody)
        prompt = await pipeline.images.load(prompt)
        request = with_adapter(body.translate(pipeline.route, prompt), adapter)
        return _reply(
            pipeline, http, body, request, ChatRenderer, body.view(prompt, conversation.custom_tools())
        )

    async def complete(self, http: Request) -> Response:
        pipeline, adapter, fields = await self._read(http, "generate")
        body = parse(fields, CompletionBody)
        view = body.shared_view(body.logprobs)
        request = with_adapter(body.translate(pipeline.route), adapter)
        return _reply(pipeline, http, body, request, CompletionRenderer, view)

    async def tokenize(self, http: Request) -> Response:
        pipeline, _, fields = await self._read(http)
        prompt: Prompt
        options = GenerateOptions()
        if "messages" in fields:
            if "prompt" in fields:
                raise invalid("prompt", "it cannot be combined with `messages`")
            prompt = await pipeline.images.load(parse(fields, Conversation).prompt())
            options = parse(fields, GenerateBody).thinking_options()
        else:
            body = parse(fields, TokenizeBody)
            prompt = TextPrompt(text=body.prompt, add_special_tokens=body.add_special_tokens)
        info = await pipeline.tokenize(http, prompt, options)
        return JsonResponse(
            {"count": info.num_tokens, "max_model_len": pipeline.card.max_model_len, "tokens": info.token_ids}
        )

    async def detokenize(self, http: Request) -> Response:
        pipeline, _, fields = await self._read(http)
        tokens, vocab_size = parse(fields, DetokenizeBody).tokens, pipeline.card.vocab_size
        if max(tokens, default=0) >= vocab_size:
            raise invalid("tokens", f"ids must be below the vocabulary size, {vocab_size}")
        info = await pipeline.tokenize(http, TokenPrompt(token_ids=tokens, param="tokens"), GenerateOptions())
        return JsonResponse({"prompt": info.text})

    async def _read(
        self, http: Request, task: Task | None = None
    ) -> tuple[Pipeline, Adapter | None, dict[str, Any]]:
        fields = await read_fields(http)
        pipeline, adapter = self._models.chosen(fields, task)
        refuse_unsupported(fields)
        return pipeline, adapter, fields


def _reply(
    pipeline: Pipeline,
    http: Request,
    body: GenerateBody,
    request: GenerateReqInput,
    kind: type[ChoiceRenderer],
    view: View,
) -> Response:
    labels = body.labels(request)
    state = pipeline.track(http, request, kind.ID_PREFIX, lifetime=body.lifetime, view=view, labels=labels)
    renderer = kind(view, state, model_name(state.record, pipeline.card))
    return reply_to(pipeline.dispatcher, state, renderer, stream=body.stream)


def _renderer_again(
    kind: type[ChoiceRenderer], record: RequestRecord, state: ReqState, card: ModelCard
) -> Renderer:
    return kind(convert(record.view, View), state, model_name(record, card))
