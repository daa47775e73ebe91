"""The pipeline, the list of requests and one request, in Chromium, against a real server."""

from urllib.parse import quote

import pytest
from playwright.sync_api import Error, expect

from tests.gateway.observability.inspector.rig import (
    ANSWER,
    MARKUP,
    THOUGHT,
    ask,
    button,
    find,
    gateway,
    send,
    text_of,
)
from tests.support.servers import frozen
from tokenbus.infra.process.broker import free_port

STAGES = ["Gateway", "Tokenizer", "Executor", "Output processor", "Detokenizer"]
SLICES = ["Tokenize", "Dispatch", "Queue", "Prefill", "Decode", "Output processing", "Detokenize", "Send"]
SET_HIDDEN = """hidden => {
    Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
    document.dispatchEvent(new Event("visibilitychange"));
}"""


def test_a_new_request_is_listed_and_opens_with_its_waterfall_and_tokens(visit, reciter):
    page = visit(reciter.url)
    expect(page.locator(".stage h3")).to_have_text(STAGES)
    reply = ask(reciter, "17*3", seed=2**62 + 1)
    entry = page.locator(f'.entry[title="{reply["id"]}"]')
    expect(entry).to_contain_text("17*3")
    expect(entry).to_contain_text(f"{reply['usage']['completion_tokens']} tokens")
    entry.press("Enter")
    expect(page.locator(".waterfall th")).to_have_text(SLICES)
    expect(page.locator(".prompt dd")).to_have_text("17*3")
    expect(page.locator("#summary")).to_contain_text(str(2**62 + 1))
    assert (text_of(page, "reasoning"), text_of(page, "forced"), text_of(page, "answer")) == (
        THOUGHT,
        "",
        ANSWER,
    )
    expect(page.locator(".ending")).to_contain_text("thinking ended by the model · 1 attempt")

    bars = [bar.bounding_box() for bar in page.locator(".waterfall .bar").all()]
    track = page.locator(".track div").first.bounding_box()
    ends = [track["x"], *(bar["x"] + bar["width"] for bar in bars)]
    assert [*(bar["x"] for bar in bars), track["x"] + track["width"]] == pytest.approx(ends, abs=3)

    page.locator(".tokens").press("Home")
    expect(page.locator(".readout")).to_contain_text("Offset 0 · reasoning, start marker")
    page.keyboard.press("ArrowRight")
    expect(page.locator(".readout")).to_contain_text("Offset 1 · reasoning · id")


def test_markup_in_a_prompt_an_output_or_a_label_stays_text(visit, reciter):
    history = [{"role": MARKUP, "content": "\x1b[2J\u202e"}, {"role": "user", "content": "markup"}]
    ask(reciter, "", label=MARKUP, messages=history)
    ask(reciter, MARKUP, max_tokens=1)
    page = visit(reciter.url)
    expect(page.locator(".preview").first).to_have_text(MARKUP)
    find(page, MARKUP)
    expect(page.locator(".prompt dt").first).to_have_text(MARKUP)
    expect(page.locator(".prompt dd").first).to_have_text(r"\u001b[2J\u202e")
    assert (text_of(page, "reasoning"), text_of(page, "answer")) == ("<i>i</i>", MARKUP)
    expect(send(page, "markup").locator(".text")).to_have_text(["<i>i</i>", MARKUP])
    send(page, MARKUP)
    expect(page.locator(".asked").last).to_have_text(MARKUP)
    expect(page.locator("main").locator("img, i, :not(.rate) > b")).to_have_count(0)
    page.goto(f"{reciter.url}/ui#{quote(MARKUP + '?')}")
    expect(page.locator("#request-note")).to_contain_text("may have expired")
    expect(page.locator("#request-id")).to_have_text(MARKUP + "?")
    assert page.evaluate("window.ran") is None


def test_the_browser_itself_refuses_markup_and_other_origins(browser, reciter):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{reciter.url}/ui")
        with pytest.raises(Error, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>b</b>'")
        violation = """url => new Promise((resolve) => {
            document.onsecuritypolicyviolation = (event) => resolve(event.effectiveDirective);
            fetch(url).catch(() => {});
        })"""
        assert page.evaluate(violation, f"http://other.example:{reciter.port}/health") == "connect-src"


def test_a_shared_label_leads_to_the_latest_request_and_links_to_the_others(visit, reciter):
    first, second = ask(reciter, "17*3", label="twice", n=2), ask(reciter, "markup", label="twice")
    page = visit(reciter.url)
    find(page, "twice")
    expect(page.locator("#request-id")).to_have_text(second["id"])
    page.locator("#summary .notice a").click()
    expect(page.locator("#request-id")).to_have_text(first["id"])
    expect(page.locator(".sample h3")).to_have_text(["Output 1 of 2", "Output 2 of 2"])


def test_a_stage_that_holds_requests_up_is_marked(visit, reciter):
    page = visit(reciter.url)
    expect(page.locator(".stage")).to_have_count(5)
    with frozen(reciter.pids()["detokenizer"]):
        reply = send(page, "17*3")
        expect(page.locator("#verdict")).to_contain_text("detokenizer")
        expect(page.locator(".stage:is(.warn, .bad) h3")).to_have_text(["Detokenizer"])
    expect(reply).to_contain_text(ANSWER)
    expect(page.locator(".stage:is(.warn, .bad)")).to_have_count(0)


def test_the_page_says_when_the_gateway_is_away_and_recovers_by_itself(visit, reciter):
    with gateway(reciter, port := free_port()) as url:
        page = visit(url)
        expect(page.locator("#link")).to_have_text("Live")
    expect(page.get_by_role("alert")).to_contain_text("The gateway does not answer.")
    expect(send(page, "17*3")).to_contain_text("The gateway does not answer.")
    with gateway(reciter, port):
        expect(page.get_by_role("alert")).to_be_hidden()
        button(page, "Send").click()
        expect(page.locator(".reply").last).to_contain_text(ANSWER)


def test_a_hidden_tab_asks_for_nothing(visit, reciter):
    page = visit(reciter.url, "/health")
    page.clock.install()
    page.goto(f"{reciter.url}/ui")
    expect(page.locator(".stage")).to_have_count(5)
    count = "() => { const own = fetch; window.calls = 0; fetch = (...all) => (calls++, own(...all)); }"
    page.evaluate(SET_HIDDEN, True)
    page.evaluate(count)
    for _ in range(5):
        page.clock.run_for(10_000)
    assert page.evaluate("calls") == 0
    with page.expect_request("**/api/pipeline*"):
        page.evaluate(SET_HIDDEN, False)
    assert page.evaluate("calls") > 0


def test_nothing_is_wider_than_the_window(visit, reciter):
    reply = ask(reciter, "x" * 500, max_tokens=200, logit_bias={"64": 100})
    page = visit(reciter.url, f"/ui#{reply['id']}")
    for part in (".tokens", ".stage", ".entry"):
        expect(page.locator(part).first).to_be_visible()
    overflowing = "all => all.filter((one) => one.scrollWidth > one.clientWidth).map((one) => one.outerHTML)"
    for width in (320, 900, 1250):
        page.set_viewport_size({"width": width, "height": 700})
        parts = page.locator("html, .panel, .stage, #request-body, #requests")
        assert (width, parts.evaluate_all(overflowing)) == (width, [])
