"""What a page of another origin can do in Chromium. The server's own record says what got through."""

import threading
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import Error

from tests.gateway.observability.inspector.rig import ANSWER, KEYS
from tests.support.servers import gateway

BODY = '{"messages": [{"role": "user", "content": "17*3"}]}'
BLIND_POST = """([url, body]) =>
    fetch(url, { method: "POST", mode: "no-cors", credentials: "include", body }).catch(() => {})"""
CALL = """async ([url, body, key]) => {
    const headers = { "content-type": "application/json", authorization: `Bearer ${key}` };
    return (await fetch(url, { method: "POST", headers, body })).json();
}"""


class Blank(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()


@pytest.fixture(scope="module")
def site():
    """The port of another web server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Blank) as server:
        threading.Thread(target=server.serve_forever).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()


def served(server):
    return server.metrics().get("prompt_tokens_total", 0)


@pytest.mark.parametrize("host", ["127.0.0.1", "other.example"])
def test_another_page_cannot_drive_or_read_a_keyless_server(page, reciter, site, host):
    url, before = f"{reciter.url}/v1/chat/completions", served(reciter)
    page.goto(f"http://{host}:{site}")
    page.evaluate(BLIND_POST, [url, BODY])
    with pytest.raises(Error, match="Failed to fetch"):
        page.evaluate("url => fetch(url)", f"{reciter.url}/ui/api/requests")
    assert served(reciter) == before
    page.goto(f"{reciter.url}/health")
    page.evaluate(BLIND_POST, [url, BODY])
    assert served(reciter) > before, "the same call works from the server's own origin"


@pytest.mark.parametrize("host", ["127.0.0.1", "llm.example"], ids=["with Sec-Fetch-Site", "without"])
def test_another_page_cannot_use_a_password_that_the_browser_adds(page, reciter, keyed, site, host):
    page.set_extra_http_headers(
        {"authorization": "Basic " + b64encode(f":{KEYS['admin_key']}".encode()).decode()}
    )
    url, before = keyed.replace("127.0.0.1", host), served(reciter)
    assert page.goto(f"{url}/ui").status == 200
    page.evaluate(BLIND_POST, [f"{url}/ui/v1/chat/completions", BODY])
    assert before < (after := served(reciter))
    page.goto(f"http://{host}:{site}")
    page.evaluate(BLIND_POST, [f"{url}/ui/v1/chat/completions", BODY])
    assert served(reciter) == after


def test_a_rebound_name_gets_nothing(page, reciter):
    response = page.goto(f"http://rebound.example:{reciter.port}/ui")
    assert response.status == 403
    assert "--allowed-hosts" in response.text()


def test_another_page_may_link_to_the_inspector_but_not_frame_it(page, reciter, site):
    page.goto(f"http://other.example:{site}")
    page.set_content(f'<a href="{reciter.url}/ui">Open</a><iframe src="{reciter.url}/ui"></iframe>')
    assert page.frames[1].title() != "tokenbus inspector"
    page.get_by_role("link").click()
    page.get_by_role("heading", name="tokenbus inspector").wait_for()


def test_an_allowed_front_end_calls_the_api_with_its_key(page, reciter, site):
    origin = f"http://app.example:{site}"
    with gateway(reciter, allowed_origins=origin, **KEYS) as url:
        page.goto(origin)
        reply = page.evaluate(CALL, [f"{url}/v1/chat/completions", BODY, KEYS["api_key"]])
        assert reply["choices"][0]["message"]["content"] == ANSWER
        with pytest.raises(Error, match="Failed to fetch"):
            page.evaluate(CALL, [f"{url}/ui/v1/chat/completions", BODY, KEYS["admin_key"]])
