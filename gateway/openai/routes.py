"""The dialect's routes: each reads a body, translates it, and hands it to the dispatcher."""

import time
from functools import partial
from typing import Any

from msgspec import Struct, convert, to_builtins
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway import records
from tokenbus.gateway.body import parse, read_fields
from tokenbus.gateway.dispatcher import Dispatcher
from tokenbus.gateway.errors import invalid, refusal
from tokenbus.gateway.events import Renderer
from tokenbus.gateway.limits import TokenId
from tokenbus.gateway.openai.chat import ChatBody, ChatRenderer
from tokenbus.gateway.openai.completions import CompletionBody, CompletionRenderer
from tokenbus.gateway.openai.messages import Conversation
from tokenbus.gateway.openai.options import GenerateBody
from tokenbus.gateway.openai.render import ChoiceRenderer, View
from tokenbus.gateway.openai.unsupported import refuse_unsupported
from tokenbus.gateway.reply import JsonResponse, reply_to, serving
from tokenbus.gateway.state import ReqState
from tokenbus.gateway.streams import Dialects
from tokenbus.schemas.ids import new_request_id
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.records import RequestRecord
from tokenbus.schemas.requests import (
    GenerateOptions,
    GenerateReqInput,
    Prompt,
    PromptInfo,
    TextPrompt,
    TokenizeReqInput,
    TokenPrompt,
)


class TokenizeBody(Struct):
    prompt: str
    add_special_tokens: bool = True


class DetokenizeBody(Struct):
    tokens: list[TokenId]


class OpenAIRoutes:
    def __init__(self, dispatcher: Dispatcher, card: ModelCard) -> None:
        self._dispatcher, self._card = dispatcher, card
        self._model = {
            "id": card.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "tokenbus",
            "root": card.source,
            "parent": None,
            "max_model_len": card.max_model_len,
        }

    def routes(self) -> list[Route]:
        return [
            Route("/v1/chat/completions", self.chat, methods=["POST"]),
            Route("/v1/completions", self.complete, methods=["POST"]),
            Route("/v1/models", self.models),
            Route("/v1/models/{name:path}", self.model),
            Route("/tokenize", self.tokenize, methods=["POST"]),
            Route("/detokenize", self.detokenize, methods=["POST"]),
        ]

    def dialects(self) -> Dialects:
        return {
            kind.ID_PREFIX: partial(self._renderer_again, kind) for kind in (ChatRenderer, CompletionRenderer)
        }

    async def chat(self, request: Request) -> Response:
        fields = await self._fields(request)
        prompt, body = parse(fields, Conversation).prompt(), parse(fields, ChatBody)
        return self._reply(
            body, body.translate(self._dispatcher.route, prompt), ChatRenderer, body.view(prompt)
        )

    async def complete(self, request: Request) -> Response:
        body = parse(await self._fields(request), CompletionBody)
        view = body.shared_view(body.logprobs)
        return self._reply(body, body.translate(self._dispatcher.route), CompletionRenderer, view)

    async def models(self, request: Request) -> Response:
        return JsonResponse({"object": "list", "data": [self._model]})

    async def model(self, request: Request) -> Response:
        self._check_model(request.path_params["name"])
        return JsonResponse(self._model)

    async def tokenize(self, request: Request) -> Response:
        fields = await self._fields(request)
        prompt: Prompt
        options = GenerateOptions()
        if "messages" in fields:
            if "prompt" in fields:
                raise invalid("prompt", "it cannot be combined with `messages`")
            prompt = parse(fields, Conversation).prompt()
            options = parse(fields, GenerateBody).thinking_options()
        else:
            body = parse(fields, TokenizeBody)
            prompt = TextPrompt(text=body.prompt, add_special_tokens=body.add_special_tokens)
        info = await self._ask_tokenizer(request, prompt, options)
        return JsonResponse(
            {"count": info.num_tokens, "max_model_len": self._card.max_model_len, "tokens": info.token_ids}
        )

    async def detokenize(self, request: Request) -> Response:
        tokens = parse(await self._fields(request), DetokenizeBody).tokens
        if max(tokens, default=0) >= self._card.vocab_size:
            raise invalid("tokens", f"ids must be below the vocabulary size, {self._card.vocab_size}")
        info = await self._ask_tokenizer(request, TokenPrompt(token_ids=tokens), GenerateOptions())
        return JsonResponse({"prompt": info.text})

    async def _ask_tokenizer(self, request: Request, prompt: Prompt, options: GenerateOptions) -> PromptInfo:
        route = self._dispatcher.route
        state = ReqState(TokenizeReqInput(rid=new_request_id(), route=route, prompt=prompt, options=options))
        async with serving(self._dispatcher, state, request.receive):
            assert state.verdict is not None
            return state.verdict.prompts[0]

    def _reply(
        self, body: GenerateBody, request: GenerateReqInput, kind: type[ChoiceRenderer], view: View
    ) -> Response:
        kept = {} if body.lifetime == "plain" else to_builtins(view)
        grace, timeout = self._dispatcher.settings.resume_grace, self._dispatcher.timeout
        record = records.opened(request, body.lifetime, kind.ID_PREFIX, kept, grace=grace, timeout=timeout)
        state = ReqState(request, record)
        return reply_to(self._dispatcher, state, kind(view, state, self._card.name), stream=body.stream)

    def _renderer_again(self, kind: type[ChoiceRenderer], record: RequestRecord, state: ReqState) -> Renderer:
        return kind(convert(record.view, View), state, self._card.name)

    async def _fields(self, request: Request) -> dict[str, Any]:
        fields = await read_fields(request)
        self._check_model(fields.get("model"))
        refuse_unsupported(fields)
        return fields

    def _check_model(self, name: object) -> None:
        if name and name != self._card.name:
            message = f"The model `{name!s:.200}` does not exist. This server has `{self._card.name}`."
            raise refusal(message, status=404, param="model", code="model_not_found")
