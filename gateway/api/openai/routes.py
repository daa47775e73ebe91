"""The routes of chat and text completions, and of tokenizing."""

from functools import partial
from typing import Any

from msgspec import Struct, convert
from starlette.requests import Request
from starlette.responses import Response

from tokenbus.gateway.api.common.errors import openai_error_response
from tokenbus.gateway.api.common.messages import Conversation
from tokenbus.gateway.api.common.options import GenerateBody, refuse_unsupported
from tokenbus.gateway.api.common.reply import reply_to
from tokenbus.gateway.api.common.streams import Resumer, resumer_by_event_id
from tokenbus.gateway.api.common.submit import submit, tokenize
from tokenbus.gateway.api.openai.chat import ChatBody, ChatRenderer
from tokenbus.gateway.api.openai.completions import CompletionBody, CompletionRenderer
from tokenbus.gateway.api.openai.render import ChoiceRenderer, View, view_of
from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.errors import invalid
from tokenbus.gateway.http.app import ApiRoute, Dialect
from tokenbus.gateway.http.json_body import JsonResponse, parse, read_fields
from tokenbus.gateway.http.sse import Renderer
from tokenbus.gateway.limits import TokenId
from tokenbus.gateway.models.adapters import model_name, with_adapter
from tokenbus.gateway.models.pipeline import Pipeline
from tokenbus.gateway.models.registry import ModelRegistry
from tokenbus.schemas.adapters import Adapter
from tokenbus.schemas.model import ModelCard, Task
from tokenbus.schemas.requests import GenerateOptions, GenerateReqInput, Prompt, TextPrompt, TokenPrompt


class TokenizeBody(Struct):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Struct):
    tokens: list[TokenId]


class OpenAIRoutes:
    def __init__(self, models: ModelRegistry) -> None:
        self._models = models

    def dialect(self) -> Dialect:
        chat, text = (Conversation, ChatBody), (CompletionBody,)
        to_tokenize = (TokenizeBody,), (Conversation, GenerateBody)
        routes = [
            ApiRoute("POST", "/v1/chat/completions", self.chat, "Chat, in OpenAI's form", chat, streams=True),
            ApiRoute(
                "POST", "/v1/completions", self.complete, "Complete text or token ids", text, streams=True
            ),
            ApiRoute("POST", "/tokenize", self.tokenize, "Tokenize a text or a chat", *to_tokenize),
            ApiRoute("POST", "/detokenize", self.detokenize, "Turn token ids into text", (DetokenizeBody,)),
        ]
        return Dialect(openai_error_response, routes)

    def resumers(self) -> dict[str, Resumer]:
        kinds = (ChatRenderer, CompletionRenderer)
        return {kind.ID_PREFIX: resumer_by_event_id(partial(_renderer_again, kind)) for kind in kinds}

    async def chat(self, http: Request) -> Response:
        pipeline, adapter, fields = await self._read(http, "generate")
        conversation = parse(fields, Conversation)
        prompt, body = conversation.prompt(), parse(fields, ChatBody)
        prompt = await pipeline.images.load(prompt)
        request = with_adapter(body.translate(pipeline.route, prompt), adapter)
        return await _generate(
            pipeline, http, body, request, ChatRenderer, body.view(prompt, conversation.custom_tools())
        )

    async def complete(self, http: Request) -> Response:
        pipeline, adapter, fields = await self._read(http, "generate")
        body = parse(fields, CompletionBody)
        view = view_of(body, body.logprobs)
        request = with_adapter(body.translate(pipeline.route), adapter)
        return await _generate(pipeline, http, body, request, CompletionRenderer, view)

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
        info = await tokenize(pipeline, http, prompt, options)
        return JsonResponse(
            {"count": info.num_tokens, "max_model_len": pipeline.card.max_model_len, "tokens": info.token_ids}
        )

    async def detokenize(self, http: Request) -> Response:
        pipeline, _, fields = await self._read(http)
        tokens, vocab_size = parse(fields, DetokenizeBody).tokens, pipeline.card.vocab_size
        if max(tokens, default=0) >= vocab_size:
            raise invalid("tokens", f"ids must be below the vocabulary size, {vocab_size}")
        info = await tokenize(
            pipeline, http, TokenPrompt(token_ids=tokens, param="tokens"), GenerateOptions()
        )
        return JsonResponse({"prompt": info.text})

    async def _read(
        self, http: Request, task: Task | None = None
    ) -> tuple[Pipeline, Adapter | None, dict[str, Any]]:
        fields = await read_fields(http)
        pipeline, adapter = self._models.chosen(fields, task)
        refuse_unsupported(fields)
        return pipeline, adapter, fields


async def _generate(
    pipeline: Pipeline,
    http: Request,
    body: GenerateBody,
    request: GenerateReqInput,
    kind: type[ChoiceRenderer],
    view: View,
) -> Response:
    prefix, labels = kind.ID_PREFIX, body.labels(request)
    async with submit(
        pipeline, http, request, prefix, lifetime=body.lifetime, view=view, labels=labels
    ) as opened:
        renderer = kind(view, opened.state, model_name(opened.state.record, pipeline.card))
        return reply_to(opened, renderer, stream=body.stream)


def _renderer_again(kind: type[ChoiceRenderer], state: ReqState, card: ModelCard) -> Renderer:
    return kind(convert(state.record.view, View), state, model_name(state.record, card))
