"""Who gets through to each route of the real application. A new route fails here until it has a class."""

import asyncio
import re
from unittest.mock import Mock

import httpx
import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from tokenbus.gateway.api.routes import dialects
from tokenbus.gateway.http.app import build_app
from tokenbus.gateway.http.auth import Keys
from tokenbus.gateway.http.origin_check import OriginCheck
from tokenbus.infra.settings import Settings

PATHS = {
    "open": "/health /ui /ui/ /ui/static/{name}",
    "api": """
        /v1/chat/completions /v1/completions /v1/models /v1/models/{name} /tokenize /detokenize
        /v1/streams/{id} /v1/streams/{id}/end_thinking /v1/messages /v1/messages/count_tokens
        /v1/responses /v1/responses/input_tokens /v1/responses/{id} /v1/responses/{id}/cancel
        /v1/responses/{id}/input_items /v1/embeddings /encode /classify /v1/classify /rerank /v1/rerank
        /v2/rerank /score /v1/score /generate /open_session /close_session /abort_request
        /health_generate /model_info /get_model_info /metrics /openapi.json
        /v1/files /v1/files/{id} /v1/files/{id}/content /v1/batches /v1/batches/{id} /v1/batches/{id}/cancel
    """,
    "admin": """
        /pause_generation /continue_generation /flush_cache /server_info /get_server_info
        /update_weights_from_disk
        /load_lora_adapter /unload_lora_adapter /v1/load_lora_adapter /v1/unload_lora_adapter
    """,
    "inspector": """
        /ui/api/pipeline /ui/api/requests /ui/api/request
        /ui/v1/chat/completions /ui/v1/streams/{id}/end_thinking
    """,
}
CLASS_OF = {path: name for name, paths in PATHS.items() for path in paths.split()}
REACHED = 299


def application(**flags):
    """With its own routing and checks. Only what lies behind them is replaced."""
    settings = Settings(**flags)
    keys = Keys(dict.fromkeys(settings.api_keys, "name"), settings.admin_key, settings.inspector_key)
    app = build_app(dialects(Mock()), keys, OriginCheck.of(settings))
    for route in app.routes:
        route.app = Response(status_code=REACHED)
    return app


def statuses(app, headers):
    """All that each class of route answers, to every method that it takes."""
    found = {name: set() for name in PATHS}
    client = httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://localhost", headers=headers
    )

    async def walk():
        for route in app.routes:
            for method in route.methods:
                reply = await client.request(method, re.sub(r"\{\w+\}", "x", route.path_format))
                found[CLASS_OF[route.path_format]].add(reply.status_code)

    asyncio.run(walk())
    return found


def test_every_route_has_been_given_a_class():
    assert {route.path_format for route in application().routes} == set(CLASS_OF)


@pytest.mark.parametrize(
    ("keys", "sent", "api", "admin", "inspector"),
    [
        ({}, None, REACHED, REACHED, 403),
        ({"inspector_key": "look"}, None, REACHED, REACHED, 401),
        ({"inspector_key": "look"}, "look", REACHED, REACHED, REACHED),
        ({"api_key": "user"}, None, 401, 403, 403),
        ({"api_key": "user"}, "", 401, 403, 403),
        ({"api_key": "user"}, "user", REACHED, 403, 403),
        ({"api_key": "user\nother"}, "other", REACHED, 403, 403),
        ({"api_key": "user,other"}, "other", 401, 403, 403),
        ({"api_key": "user", "inspector_key": "look"}, "user", REACHED, 403, 401),
        ({"api_key": "user", "inspector_key": "look"}, "look", 401, 403, REACHED),
        ({"admin_key": "root"}, None, REACHED, 401, 401),
        ({"admin_key": "root"}, "root", REACHED, REACHED, REACHED),
        ({"api_key": "user", "admin_key": "root"}, None, 401, 401, 401),
        ({"api_key": "user", "admin_key": "root"}, "use", 401, 401, 401),
        ({"api_key": "user", "admin_key": "root"}, "user", REACHED, 401, 401),
        ({"api_key": "user", "admin_key": "root"}, "root", REACHED, REACHED, REACHED),
    ],
)
def test_each_key_opens_its_own_routes(keys, sent, api, admin, inspector):
    forms = [{}] if sent is None else [{"authorization": f"Bearer {sent}"}, {"x-api-key": sent}]
    expected = {"open": {REACHED}, "api": {api}, "admin": {admin}, "inspector": {inspector}}
    for headers in forms:
        assert statuses(application(**keys), headers) == expected


@pytest.mark.parametrize(
    "headers",
    [{"origin": "https://page.example"}, {"sec-fetch-site": "cross-site"}, {"host": "rebound.example:8000"}],
)
def test_another_page_reaches_no_route_of_a_keyless_server(headers):
    assert statuses(application(), headers) == {name: {403} for name in PATHS}


def test_an_invited_page_reaches_no_admin_route():
    found = statuses(
        application(allowed_origins=frozenset("*"), inspector_key="look"),
        {"origin": "https://page.example", "x-api-key": "look"},
    )
    assert found == {"open": {REACHED}, "api": {REACHED}, "admin": {403}, "inspector": {403}}


@pytest.mark.parametrize("path", ["/flush_cache/", "/flush%5Fcache", "/flush_cache%0A", "/ui/api/request/"])
def test_another_spelling_of_an_admin_path_needs_the_admin_key_too(path):
    http = TestClient(application(api_key="user", admin_key="root"), headers={"x-api-key": "user"})
    assert http.get(path).status_code in (401, 404)


@pytest.mark.parametrize("path", ["/health/", "/health%2F..%2Fmetrics", "/healthz", "/nowhere"])
def test_a_path_that_is_not_open_needs_a_key(path):
    assert TestClient(application(api_key="user")).get(path).status_code == 401
