"""Every API that the gateway serves."""

from tokenbus.gateway.api.admin.adapters import AdapterRoutes
from tokenbus.gateway.api.admin.control import ControlRoutes
from tokenbus.gateway.api.admin.inspector import InspectorRoutes
from tokenbus.gateway.api.admin.status import InfoRoutes, StatusRoutes
from tokenbus.gateway.api.admin.weights import WeightRoutes
from tokenbus.gateway.api.anthropic.routes import AnthropicRoutes
from tokenbus.gateway.api.batches.routes import BatchRoutes
from tokenbus.gateway.api.common.errors import openai_error_response
from tokenbus.gateway.api.common.model_list import ModelListRoutes
from tokenbus.gateway.api.common.streams import StreamRoutes
from tokenbus.gateway.api.openai.routes import OpenAIRoutes
from tokenbus.gateway.api.openapi import with_description
from tokenbus.gateway.api.pooling.routes import pooling_dialects
from tokenbus.gateway.api.responses.routes import ResponsesRoutes
from tokenbus.gateway.api.sglang.routes import GenerateRoutes
from tokenbus.gateway.http.app import Dialect
from tokenbus.gateway.models.registry import ModelRegistry


def dialects(models: ModelRegistry) -> list[Dialect]:
    chat, responses = OpenAIRoutes(models), ResponsesRoutes(models)
    messages, generate = AnthropicRoutes(models), GenerateRoutes(models)
    resumers = chat.resumers() | responses.resumers() | messages.resumers() | generate.resumers()
    openai, streams = chat.dialect(), StreamRoutes(models, resumers).routes()
    shared = [*streams, *ModelListRoutes(models).routes(), *StatusRoutes(models).routes()]
    return with_description(
        [
            openai,
            *pooling_dialects(models),
            responses.dialect(),
            BatchRoutes(models).dialect(),
            messages.dialect(),
            generate.dialect(),
            ControlRoutes(models).dialect(),
            *AdapterRoutes(models).dialects(),
            WeightRoutes(models).dialect(),
            InfoRoutes(models).dialect(),
            InspectorRoutes(models).dialect([*openai.routes, *streams]),
            Dialect(openai_error_response, shared),
        ]
    )
