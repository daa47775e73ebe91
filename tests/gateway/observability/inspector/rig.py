"""What the page's tests share: a model's lines, another gateway, and the page's controls by their names."""

import json
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from playwright.sync_api import expect

MARKUP = '<img src=//a.example/x onerror="window.ran=1"><b>b</b>'
THOUGHT, ANSWER, PHRASE = "Ten threes, and seven more threes.", "It is 51.", " Time is up."
HEBREW, ARABIC = "שלום", "كتب"
REPLIES = {
    "17*3": f"<think>{THOUGHT}</think>{ANSWER}",
    "markup": f"<think><i>i</i></think>{MARKUP}",
    "rtl": f"{HEBREW} {ARABIC}\n\u202eup",
}
"""Each byte is a token, and so is each marker."""
ENDLESS = {"logit_bias": {"64": 100}, "stop": "aaa", "chat_template_kwargs": {"opened": True}}
"""It starts in a thinking block, every free token is an "a", and the answer stops at its third."""
KEYS = {"api_key": "user-key", "admin_key": "admin-key"}


def ask(server, text, label=None, **fields):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 80} | fields
    headers = {"x-request-id": label} if label else {}
    return server.http.post("/v1/chat/completions", json=body, headers=headers).json()


@contextmanager
def asking(server, text, label, **fields):
    """A request whose client reads nothing, and leaves when the block ends."""
    body = {"messages": [{"role": "user", "content": text}]} | fields
    headers = {"content-type": "application/json", "x-request-id": label}
    with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        yield


def detail_of(server, name):
    """What the page is told of a request. Empty while it is not found."""
    reply = server.http.get("/ui/api/request", params={"id": name})
    return reply.json() if reply.is_success else {}


def sign_in(page, key):
    page.get_by_label("Admin key").fill(key)
    page.keyboard.press("Enter")


def row_of(page, stage):
    return page.locator(".waterfall tr").filter(has=page.get_by_role("rowheader", name=stage, exact=True))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text):
    """Returns the place of the reply."""
    expect(button(page, "Send")).to_be_enabled()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".reply").last


def slide_to(page, words):
    slider = page.get_by_role("slider", name="Thinking budget")
    expect(slider).to_be_enabled()
    slider.press("Home")
    for _ in range(int(slider.get_attribute("max"))):
        if slider.get_attribute("aria-valuetext") != words:
            slider.press("ArrowRight")
    expect(page.locator("#budget-value")).to_have_text(words)


def find(page, name):
    page.get_by_role("searchbox").fill(name)
    page.keyboard.press("Enter")


def add_to_chats(page, **fields):
    """Give the chat box's requests options for which it has no control."""

    def add(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route("**/chat/completions", add)


def text_of(page, kind):
    return "".join(page.locator(f".tokens .{kind}").all_text_contents())
