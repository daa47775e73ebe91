"""The description is true of the routes, and nothing that is generated from it harms a server."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import msgspec
import pytest

from tests.e2e.bad_input.tiny import assert_unharmed
from tests.support.servers import THOROUGH, environment
from tokenbus.gateway.api.pooling.score import Sides
from tokenbus.gateway.api.routes import dialects
from tokenbus.gateway.api.sglang.protocol import SamplingField, SamplingParams
from tokenbus.gateway.errors import refusal
from tokenbus.gateway.limits import MAX_CHOICES

pytestmark = pytest.mark.anyio

USER = {"messages": [{"role": "user", "content": "a"}]}
PROBES = [
    {},
    USER,
    {"prompt": "a"},
    {"text": "a"},
    {"input": "a"},
    {"text_1": "a", "text_2": "a"},
]
"""Between them, they take every route down each of its ways of reading a body."""


def served(front):
    return {(method, one.path_format) for one in front.app.routes for method in one.methods - {"HEAD"}}


async def test_every_route_is_described_and_nothing_else_is(front):
    paths = (await front.get("/openapi.json")).json()["paths"]
    assert {(method.upper(), path) for path in paths for method in paths[path]} == served(front)
    assert all(operation["summary"] for path in paths.values() for operation in path.values())
    chat = paths["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert (chat["required"], chat["properties"]["n"]["maximum"]) == (["messages"], 1024)


async def test_each_route_decodes_exactly_the_types_that_describe_it(front, monkeypatch):
    decoded, convert = set(), msgspec.convert

    def watched(fields, shape, **options):
        decoded.add(shape)
        return convert(fields, shape, **options)

    async def no_order(order):
        raise refusal("There are no executors.")

    monkeypatch.setattr(msgspec, "convert", watched)
    monkeypatch.setattr(front.pipeline.broadcaster, "send", no_order)
    for route in front.app.routes:
        path = route.path_format
        for method in sorted(route.methods & {"POST", "PUT"}):
            decoded.clear()
            for probe in PROBES:
                await front.request(method, path, json=probe | {"session_id": "a"})
            if route.uploads:
                await front.request(method, path, files={"file": b"{}"})
            described = {shape for form in route.bodies for shape in form} - {Sides}
            assert (path, decoded) == (
                path,
                {SamplingParams if one is SamplingField else one for one in described},
            )


def test_a_gateway_starts_without_building_the_description(monkeypatch):
    monkeypatch.delattr(msgspec.json, "schema_components")
    assert dialects(Mock())


@pytest.mark.timeout(300 * THOROUGH)
def test_schemathesis_finds_no_server_error(tiny, tmp_path):
    described = tiny.http.get("/openapi.json").json()
    described["paths"]["/health"]["get"]["parameters"] = []  # An unknown model is a 503 there, by design.
    text = msgspec.json.encode(described).decode()
    for wide, narrow in [
        (f'"maximum":{MAX_CHOICES},"default":1}}', '"maximum":3,"default":1}'),  # or it takes minutes
        ('"model":{"type":"string"}', '"model":{"const":"tiny"}'),  # or most get no further than a 404
    ]:
        assert wide in text
        text = text.replace(wide, narrow)
    (tmp_path / "openapi.json").write_text(text)

    def run(*selection):
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            "openapi.json",
            "--url",
            tiny.url,
            *selection,
        ]
        command += ["--checks", "not_a_server_error", "--mode", "all", "--suppress-health-check", "all"]
        command += ["--max-examples", str(2 * THOROUGH), "--max-redirects", "0", "--request-timeout", "120"]
        command += [] if THOROUGH > 1 else ["--phases", "fuzzing", "--generation-deterministic"]
        done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert done.returncode == 0

    run("--exclude-path", "/pause_generation")  # which would hold up every request after it
    try:
        run("--include-path", "/pause_generation")
    finally:
        tiny.http.post("/continue_generation").raise_for_status()
    assert_unharmed(tiny)
