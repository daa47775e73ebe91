"""Every API that the gateway serves."""

from tokenbus.gateway.anthropic.routes import AnthropicRoutes
from tokenbus.gateway.dialect import Dialect
from tokenbus.gateway.inspector.routes import InspectorRoutes
from tokenbus.gateway.openai.errors import error_response
from tokenbus.gateway.openai.routes import OpenAIRoutes
from tokenbus.gateway.openapi.route import with_description
from tokenbus.gateway.pipelines.models import Models
from tokenbus.gateway.pooling.routes import pooling_dialects
from tokenbus.gateway.responses.routes import ResponsesRoutes
from tokenbus.gateway.service.model_list import ModelListRoutes
from tokenbus.gateway.service.status import ServiceRoutes
from tokenbus.gateway.service.streams import StreamRoutes
from tokenbus.gateway.sglang.adapters import AdapterRoutes
from tokenbus.gateway.sglang.control import ControlRoutes
from tokenbus.gateway.sglang.info import InfoRoutes
from tokenbus.gateway.sglang.routes import GenerateRoutes


def dialects(models: Models) -> list[Dialect]:
    apis = [
        OpenAIRoutes(models).dialect(),
        *pooling_dialects(models),
        ResponsesRoutes(models).dialect(),
        AnthropicRoutes(models).dialect(),
        GenerateRoutes(models).dialect(),
        ControlRoutes(models).dialect(),
        *AdapterRoutes(models).dialects(),
        InfoRoutes(models).dialect(),
        InspectorRoutes(models).dialect(),
    ]
    renderers = {prefix: renderer for api in apis for prefix, renderer in api.renderers.items()}
    resumers = {prefix: resumer for api in apis for prefix, resumer in api.resumers.items()}
    service = [*ModelListRoutes(models).routes(), *ServiceRoutes(models).routes()]
    streams = StreamRoutes(models, renderers, resumers).routes()
    return with_description([*apis, Dialect(error_response, [*streams, *service])])
