"""What each route does, and the types that it decodes. A test holds this to what the handlers do."""

from typing import NamedTuple

from msgspec import defstruct

from tokenbus.gateway.anthropic import messages as anthropic
from tokenbus.gateway.anthropic.options import MessagesBody
from tokenbus.gateway.openai.chat import ChatBody
from tokenbus.gateway.openai.completions import CompletionBody
from tokenbus.gateway.openai.messages import Conversation
from tokenbus.gateway.openai.options import GenerateBody
from tokenbus.gateway.openai.routes import DetokenizeBody, TokenizeBody
from tokenbus.gateway.pooling.options import PoolingBody
from tokenbus.gateway.pooling.pairs import FIRSTS, SECONDS, RerankBody
from tokenbus.gateway.pooling.score import ScoreBody
from tokenbus.gateway.pooling.vectors import EncodeBody, InputBody
from tokenbus.gateway.responses.options import ResponsesBody
from tokenbus.gateway.responses.routes import Page, Retrieval
from tokenbus.gateway.sglang import body as sglang
from tokenbus.gateway.sglang.adapters import LoadBody, UnloadBody
from tokenbus.gateway.sglang.control import AbortBody, FlushBody, PauseBody
from tokenbus.gateway.sglang.sampling import SamplingParams
from tokenbus.gateway.sglang.sessions.routes import CloseSessionBody, OpenSessionBody

Form = tuple[type, ...]
"""Types that are all read from one body."""


class Operation(NamedTuple):
    summary: str
    forms: tuple[Form, ...] = ()
    """A body has one of them."""
    query: tuple[str, ...] = ()
    streams: bool = False


Sides = defstruct(
    "Sides",
    [(name, str | list[str] | None, None) for name in (*FIRSTS, *SECONDS)],
    module=PoolingBody.__module__,
)
"""The scoring routes look these up by name."""
Sampling = defstruct(
    "Sampling",
    [("sampling_params", SamplingParams | list[SamplingParams | None] | None, None)],
    module=sglang.__name__,
)
"""/generate decodes these in a second step."""

_CHAT = Operation("Chat, in OpenAI's form", ((Conversation, ChatBody),), streams=True)
_END_THINKING = Operation("Close a response's thinking")
_MESSAGES = ((MessagesBody, anthropic.Conversation),)
_RERANK = Operation("Rank documents for a query", ((RerankBody,),))
_SCORE = Operation("Score labels, or pairs of texts", ((ScoreBody,), (PoolingBody, Sides)))
_LOAD = Operation("Load a LoRA adapter", ((LoadBody,),))
_UNLOAD = Operation("Unload a LoRA adapter", ((UnloadBody,),))
_MODEL_INFO = Operation("Describe a model, in SGLang's form", query=("model",))
_SERVER_INFO = Operation("The server's settings and load", query=("model",))

OPERATIONS = {
    "/v1/chat/completions": _CHAT,
    "/v1/completions": Operation("Complete text or token ids", ((CompletionBody,),), streams=True),
    "/tokenize": Operation("Tokenize a text or a chat", ((TokenizeBody,), (Conversation, GenerateBody))),
    "/detokenize": Operation("Turn token ids into text", ((DetokenizeBody,),)),
    "/v1/models": Operation("List models and adapters", query=("limit", "after_id", "before_id")),
    "/v1/models/{name}": Operation("Describe a model or an adapter"),
    "/v1/embeddings": Operation("Embed texts, in OpenAI's form", ((InputBody,),)),
    "/encode": Operation("Embed texts, in SGLang's form", ((EncodeBody,),)),
    "/classify": Operation("Classify texts, in SGLang's or vLLM's form", ((EncodeBody,), (InputBody,))),
    "/v1/classify": Operation("Classify texts", ((InputBody,),)),
    **dict.fromkeys(("/v1/rerank", "/rerank", "/v2/rerank"), _RERANK),
    **dict.fromkeys(("/v1/score", "/score"), _SCORE),
    "/v1/responses": Operation("Create a response", ((ResponsesBody,),), streams=True),
    "/v1/responses/input_tokens": Operation("Count a response's input tokens", ((ResponsesBody,),)),
    "GET /v1/responses/{id}": Operation(
        "Read a stored response", query=(*Retrieval.__struct_fields__, "starting_after"), streams=True
    ),
    "DELETE /v1/responses/{id}": Operation("Delete a stored response"),
    "/v1/responses/{id}/cancel": Operation("Cancel a stored response"),
    "/v1/responses/{id}/input_items": Operation("List a response's input", query=Page.__struct_fields__),
    "/v1/messages": Operation("Chat, in Anthropic's form", _MESSAGES, streams=True),
    "/v1/messages/count_tokens": Operation("Count a chat's tokens, in Anthropic's form", _MESSAGES),
    "/generate": Operation("Generate, in SGLang's form", ((sglang.GenerateBody, Sampling),), streams=True),
    "/open_session": Operation("Open a session", ((OpenSessionBody,),)),
    "/close_session": Operation("Close a session", ((CloseSessionBody,),)),
    "/abort_request": Operation("Abort one request, or all", ((AbortBody,),), ("model",)),
    "/pause_generation": Operation("Pause generation", ((PauseBody,),), ("model",)),
    "/continue_generation": Operation("Continue after a pause", ((),), ("model",)),
    "/flush_cache": Operation("Empty the prefix cache", ((FlushBody,),), ("model", "timeout")),
    **dict.fromkeys(("/load_lora_adapter", "/v1/load_lora_adapter"), _LOAD),
    **dict.fromkeys(("/unload_lora_adapter", "/v1/unload_lora_adapter"), _UNLOAD),
    **dict.fromkeys(("/model_info", "/get_model_info"), _MODEL_INFO),
    **dict.fromkeys(("/server_info", "/get_server_info"), _SERVER_INFO),
    "GET /v1/streams/{id}": Operation("Resume a response", query=("stream",), streams=True),
    "DELETE /v1/streams/{id}": Operation("Abort a response"),
    "/v1/streams/{id}/end_thinking": _END_THINKING,
    "/health": Operation("Whether every stage works", query=("model",)),
    "/health_generate": Operation("Send a probe through every stage", query=("model",)),
    "/metrics": Operation("Metrics, in Prometheus's text form"),
    "/openapi.json": Operation("This description"),
    **dict.fromkeys(("/ui", "/ui/"), Operation("The inspector")),
    "/ui/static/{name}": Operation("A file of the inspector"),
    "/ui/api/pipeline": Operation("The inspector's view of the stages", query=("model",)),
    "/ui/api/requests": Operation("The inspector's list of requests", query=("model",)),
    "/ui/api/request": Operation("The inspector's view of a request", query=("id",)),
    "/ui/v1/chat/completions": _CHAT,
    "/ui/v1/streams/{id}/end_thinking": _END_THINKING,
}
"""By path, or by method and path where a path has several meanings."""


def operation_of(method: str, path: str) -> Operation:
    return OPERATIONS.get(f"{method} {path}") or OPERATIONS[path]
