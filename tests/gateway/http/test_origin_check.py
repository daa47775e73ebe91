"""The origin check's rules, header by header. test_origins.py has a real browser send them."""

import pytest
from starlette.testclient import TestClient

from tests.gateway.http.test_auth import fine, route
from tokenbus.cli.settings_parser import parse_settings
from tokenbus.gateway.api.common.errors import openai_error_response
from tokenbus.gateway.http.app import Dialect, build_app
from tokenbus.gateway.http.auth import Keys, require_admin
from tokenbus.gateway.http.origin_check import OriginCheck
from tokenbus.infra.errors import StartupError

APP = "https://app.example"
FROM_APP = {"origin": APP, "sec-fetch-site": "cross-site"}
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
LINK = {"sec-fetch-site": "cross-site", "sec-fetch-mode": "navigate", "sec-fetch-dest": "document"}
BROWSER = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64)", "accept-language": "en"}


async def sometimes_admin(request):
    require_admin(request)
    return await fine(request)


def client(**flags):
    settings = parse_settings(flags)
    routes = [route("/read"), route("/write", "POST"), route("/abort-all", "POST", sometimes_admin)]
    routes += [route("/page", key="admin"), route("/flush", "GET POST", key="admin")]
    keys = Keys(dict.fromkeys(settings.api_keys, "name"), settings.admin_key)
    app = build_app([Dialect(openai_error_response, routes)], keys, OriginCheck.of(settings))
    return TestClient(app, base_url="http://127.0.0.1:8000")


def passing(http, headers):
    calls = [("GET", "/read"), ("POST", "/write"), ("GET", "/page"), ("GET", "/flush")]
    statuses = {path[1:]: http.request(method, path, headers=headers).status_code for method, path in calls}
    assert set(statuses.values()) <= {200, 403}
    return " ".join(name for name, status in statuses.items() if status == 200)


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"user-agent": "node", "accept-language": "*", "sec-fetch-mode": "cors"},
        {"user-agent": "Mozilla/5.0 (Windows NT 10.0) WindowsPowerShell/5.1"},
        BROWSER | {"sec-fetch-site": "none"},
        BROWSER | {"sec-fetch-site": "same-origin", "origin": "https://in-front.example"},
        BROWSER | {"origin": "http://127.0.0.1:8000"},
        BROWSER | {"origin": "http://in-front.example", "x-forwarded-host": "in-front.example"},
    ],
)
def test_programs_and_the_servers_own_pages_pass(headers):
    assert passing(client(), headers) == "read write page flush"


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        (FROM_APP, ""),
        ({"origin": APP}, ""),
        ({"origin": "null"}, ""),
        ({"origin": "http://127.0.0.1:3000"}, ""),
        ({"sec-fetch-site": "same-site", "sec-fetch-dest": "image"}, ""),
        (LINK | {"sec-fetch-dest": "iframe"}, ""),
        (LINK, "read page"),
        (BROWSER, "read page"),
    ],
)
def test_another_page_can_at_most_link_to_what_changes_nothing(headers, allowed):
    assert passing(client(), headers) == allowed


@pytest.mark.parametrize("origins", [None, "*"])
@pytest.mark.parametrize("path", ["/flush", "/abort-all"])
def test_a_remembered_password_is_no_use_to_another_page(origins, path):
    http = client(admin_key="root", allowed_origins=origins)
    assert http.post(path, auth=("", "root")).status_code == 200
    assert http.post(path, auth=("", "root"), headers=FROM_APP).status_code == 403
    assert "www-authenticate" not in http.get("/page", headers=FROM_APP).headers


def test_a_refusal_names_the_flag():
    by_origin = client().post("/write", headers=FROM_APP).json()["error"]["message"]
    by_host = client().get("/read", headers={"host": "llm.example:8000"}).json()["error"]["message"]
    assert APP in by_origin and "--allowed-origins" in by_origin
    assert "`llm.example`" in by_host and "--allowed-hosts" in by_host


@pytest.mark.parametrize("origins", [f'["{APP}"]', "http://a:1, HTTPS://App.example:443/", '["*"]', "*"])
def test_an_allowed_origin_gets_all_but_the_admin_routes(origins):
    assert passing(client(allowed_origins=origins), FROM_APP) == "read write"
    http = client(allowed_origins=origins, api_key="user")
    asked = http.options("/write", headers=FROM_APP | PREFLIGHT)
    assert (asked.status_code, asked.headers["access-control-allow-headers"]) == (200, "authorization")
    refused = http.post("/write", headers=FROM_APP)
    assert refused.status_code == 401
    for response in (asked, refused):
        assert response.headers["access-control-allow-origin"] == ("*" if "*" in origins else APP)
        assert "access-control-allow-credentials" not in response.headers
    assert http.options("/flush", headers=FROM_APP | PREFLIGHT).status_code == 403


@pytest.mark.parametrize("origin", [APP + ":8443", APP + ".example", "http://app.example"])
def test_an_origin_must_match_whole(origin):
    assert passing(client(allowed_origins=APP), {"origin": origin}) == ""


@pytest.mark.parametrize(
    "host",
    [
        "localhost:8000",
        "LOCALHOST.",
        "a.localhost",
        "[::1]:80",
        "10.0.0.5",
        "host.docker.internal",
        "up",
        "llm.ai.svc",
        "llm.ai.svc.cluster.local",
    ],
)
def test_a_name_that_no_stranger_can_own_is_answered(host):
    assert passing(client(), {"host": host}) == "read write page flush"


@pytest.mark.parametrize(
    ("server", "status"),
    [
        ({}, 403),
        ({"admin_key": "root"}, 403),
        ({"api_key": "user"}, 200),
        ({"host": "0.0.0.0"}, 403),
        ({"api_key": "user", "allowed_hosts": "other.example"}, 403),
        ({"allowed_hosts": "other.example,Localhost.example"}, 200),
        ({"allowed_hosts": "*"}, 200),
        ({"host": "localhost.example"}, 200),
    ],
)
def test_a_public_name_is_refused_by_a_keyless_server(server, status):
    headers = {"host": "localhost.example:8000", "x-forwarded-host": "localhost", "x-api-key": "user"}
    assert client(**server).get("/read", headers=headers).status_code == status


@pytest.mark.parametrize(
    "flags",
    [
        {"allowed_origins": "app.example"},
        {"allowed_origins": APP + "/chat"},
        {"allowed_origins": "null"},
        {"allowed_origins": "[1]"},
        {"allowed_hosts": "llm.example:8000"},
        {"allowed_hosts": APP},
    ],
)
def test_a_value_that_could_never_match_fails_at_start(flags):
    with pytest.raises(StartupError, match="--allowed-"):
        parse_settings(flags)
