"""What an API adds to the gateway: its routes, its form of error, and how its responses are resumed."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tokenbus.gateway.dispatch.state import ReqState
from tokenbus.gateway.outbound.events import Renderer
from tokenbus.gateway.pipelines.pipeline import Pipeline
from tokenbus.schemas.base import Failure
from tokenbus.schemas.model import ModelCard
from tokenbus.schemas.records import RequestRecord

Renderers = Mapping[str, Callable[[RequestRecord, ReqState, ModelCard], Renderer]]
"""By the prefix of their response ids."""
Resumers = Mapping[str, Callable[[Request, Pipeline, RequestRecord, bool], Awaitable[Response]]]
"""In place of renderers, for responses with event ids of their own. The flag asks for a stream."""


@dataclass(frozen=True)
class Dialect:
    error_response: Callable[[Failure], Response]
    routes: Sequence[Route] = ()
    admin_routes: Sequence[Route] = ()
    """Those that steer the server or show other people's requests. They take --admin-key."""
    renderers: Renderers = field(default_factory=dict)
    resumers: Resumers = field(default_factory=dict)
