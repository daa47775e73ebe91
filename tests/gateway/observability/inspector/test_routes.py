"""What needs no browser: who may see the page, and what it costs."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.gateway.observability.inspector.rig import KEYS, ask
from tokenbus.gateway.observability.inspector.views import MAX_CHARACTERS, MAX_TURNS, preview_of, turns_of
from tokenbus.schemas.requests import ChatPrompt, TextPrompt

PATHS = ["/ui", "/ui/", "/ui/static/main.js", "/ui/api/pipeline", "/ui/api/requests", "/ui/api/request?id=x"]


def test_all_but_the_pages_files_take_the_admin_key_also_as_a_password(keyed):
    calls = [("GET", path) for path in PATHS]
    calls += [("POST", "/ui/v1/chat/completions"), ("POST", "/ui/v1/streams/x/end_thinking")]
    with httpx.Client(base_url=keyed, trust_env=False, follow_redirects=True, timeout=60) as http:
        for auth in (None, ("", KEYS["api_key"])):
            replies = [http.request(*call, auth=auth) for call in calls]
            assert [reply.status_code for reply in replies] == [200] * 3 + [401] * 5
            # A browser would answer "Basic" with a prompt of its own.
            assert {reply.headers["www-authenticate"] for reply in replies[3:]} == {"Bearer"}
        statuses = [http.request(*call, auth=("", KEYS["admin_key"])).status_code for call in calls]
    assert statuses == [200, 200, 200, 200, 200, 404, 400, 404]


@pytest.mark.parametrize("path", PATHS)
def test_no_reply_may_be_framed_or_kept(reciter, path):
    headers = reciter.http.get(path, follow_redirects=True).headers
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert headers["cache-control"] == "no-store"


@pytest.mark.parametrize("name", ["..%2Froutes.py", "routes.py", "%2e%2e"])
def test_only_the_pages_own_files_are_served(reciter, name):
    assert reciter.http.get(f"/ui/static/{name}").status_code == 404


def test_pages_share_their_answers(reciter):
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(reciter.http.get, ["/ui/api/pipeline"] * 20))
    assert len({reply.json()["load"]["until"] for reply in replies}) < 10


def test_a_large_batch_is_cut_and_says_so(reciter):
    detail = reciter.http.get("/ui/api/request", params={"id": ask(reciter, "17*3", n=17)["id"]}).json()
    assert (detail["num_samples"], len(detail["samples"])) == (17, 16)
    assert "first 16" in detail["caveats"][0]


def test_a_long_conversation_is_cut_and_says_so():
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}],
    }
    long = {"role": "user", "content": "x" * (MAX_CHARACTERS + 7)}
    prompt = ChatPrompt(messages=[*[{"role": "user", "content": "Hi"}] * MAX_TURNS, long, call])
    first, *_, cut, last = turns_of(prompt)
    assert (first.text, cut.left_out, last.text) == ("2 earlier messages", 7, "f({})")
    assert set(preview_of(prompt)) == {"x"}


def test_a_turn_of_a_session_shows_what_it_goes_on_from():
    prompt = TextPrompt(text="more", history=[5, 6])
    assert [(turn.role, turn.text) for turn in turns_of(prompt)] == [
        ("earlier turns", "5 6"),
        ("text", "more"),
    ]
    assert preview_of(prompt) == "more"
