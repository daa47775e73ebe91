"""The pipeline, the list of requests and one request, in Chromium, against a real server."""

import os
import signal
from contextlib import ExitStack
from urllib.parse import quote

import pytest
from playwright.sync_api import Error, expect

from tests.gateway.observability.inspector.rig import (
    ANSWER,
    ARABIC,
    ENDLESS,
    HEBREW,
    MARKUP,
    REPLIES,
    THOUGHT,
    ask,
    asking,
    button,
    detail_of,
    find,
    row_of,
    send,
    text_of,
)
from tests.support.servers import frozen, gateway, listens, wait_until, worker
from tokenbus.gateway.observability.inspector.views import MAX_LISTED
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


def test_a_frozen_gateway_makes_every_panel_stale_and_the_page_catches_up_at_once(visit, reciter):
    port = free_port()
    with worker("gateway", reciter, port=port) as process, asking(reciter, "Think.", "stale", **ENDLESS):
        wait_until(lambda: listens(port))
        page = visit(f"http://127.0.0.1:{port}", "/ui#stale")
        expect(page.locator("#link")).to_have_text("Live")
        expect(page.locator("#request-state")).to_have_text("running")
        expect(page.locator(".entry").first).to_contain_text("running")
        with frozen(process.pid):
            expect(page.locator("#link")).to_have_text("Disconnected", timeout=6000)
            expect(page.get_by_role("alert")).to_contain_text("What is shown is from")
            expect(page.locator(".stage .badge")).to_have_text(["unknown"] * 5)
            expect(page.locator("#request-state")).to_have_text("unknown")
            for part in ("#stages", "#requests", "#request-body"):
                expect(page.locator(part)).to_have_css("opacity", "0.5")
        expect(page.locator("#link")).to_have_text("Live")
        for _ in range(2):  # The call that was held up earns no long pause.
            page.wait_for_event("request", lambda request: "/api/pipeline" in request.url, timeout=6000)
        expect(page.locator("#request-state")).to_have_text("running")
        expect(page.locator(".stale")).to_have_count(0)


def is_taken(server, name):
    return any(sample["attempts"] for sample in detail_of(server, name).get("samples", ()))


def stages_of(server, name):
    return [one["stage"] for one in detail_of(server, name).get("slices", ())]


def test_a_prefill_is_shown_as_one_even_if_its_client_leaves(visit, reciter):
    page = visit(reciter.url, "/ui#prefill")
    with ExitStack() as client:
        client.enter_context(asking(reciter, "p" * 32_000, "prefill"))
        wait_until(lambda: "prefill" in stages_of(reciter, "prefill"))
        with frozen(reciter.pids()["executor"]):
            page.reload()
            expect(page.locator(".waterfall th")).to_have_text(["Tokenize", "Dispatch", "Queue", "Prefill"])
            running = detail_of(reciter, "prefill")
            client.close()
            expect(page.locator("#request-state")).to_have_text("aborted")
    expect(page.locator(".waterfall th")).to_have_text(["Tokenize", "Dispatch", "Queue", "Prefill"])
    ended = detail_of(reciter, "prefill")
    assert ended["queue_time"] == pytest.approx(running["queue_time"], abs=0.001), "the wait was over by then"


def test_a_sample_that_an_executor_holds_without_a_step_is_not_said_to_be_in_prefill(reciter):
    more_than_fit = reciter.http.get("/server_info").json()["max_num_seqs"] + 1
    with asking(reciter, "Many.", "many", n=more_than_fit, **ENDLESS):
        wait_until(lambda: any(one["tokens"] for one in detail_of(reciter, "many").get("samples", ())))
        assert stages_of(reciter, "many") == ["tokenize", "dispatch", "queue_or_prefill"]


def test_a_takeover_before_the_first_token_is_not_shown_as_a_wait(visit, reciter):
    with asking(reciter, "q" * 32_000, "early"):
        wait_until(lambda: is_taken(reciter, "early"))
        waited = detail_of(reciter, "early")["queue_time"]
        os.kill(reciter.pids()["executor"], signal.SIGKILL)
        page = visit(reciter.url, "/ui#early")
        expect(row_of(page, "Takeover")).to_be_visible(timeout=120_000)
        detail = detail_of(reciter, "early")
    assert [one["stage"] for one in detail["slices"][:3]] == ["tokenize", "dispatch", "takeover"]
    assert detail["queue_time"] == pytest.approx(waited, abs=0.5)


def test_a_running_request_stays_listed_however_many_follow_it(visit, reciter):
    with asking(reciter, "The long one.", "long", **ENDLESS):
        name = wait_until(lambda: detail_of(reciter, "long"))["id"]
        for _ in range(MAX_LISTED + 10):
            ask(reciter, "17*3", max_tokens=1)
        page = visit(reciter.url)
        entry = page.locator(f'.entry[title="{name}"]')
        expect(entry).to_contain_text("The long one.")
        expect(entry).to_contain_text("running")
        expect(entry).to_be_in_viewport()
    expect(entry.filter(has_text="running")).to_have_count(0)


def test_a_request_that_was_not_found_is_shown_when_it_arrives(visit, reciter):
    page = visit(reciter.url, "/ui#late")
    expect(page.locator("#request-note")).to_contain_text("No request has this id")
    reply = ask(reciter, "17*3", label="late")
    expect(page.locator("#request-id")).to_have_text(reply["id"])
    expect(page.locator("#request-note")).to_be_hidden()


def test_hebrew_and_arabic_run_from_the_right_and_no_control_character_turns_the_chat(visit, reciter):
    page = visit(reciter.url)
    reply = send(page, "rtl")
    expect(reply.locator("> .text")).to_have_text(f"{HEBREW} {ARABIC}\n\\u202eup")
    expect(reply).to_contain_text("finish: stop")
    reply.get_by_role("link", name="Inspect").click()
    expect(page.locator("#request-state")).to_have_text("completed")

    def lefts(letters):
        return [page.locator(".tokens span", has_text=one).last.bounding_box()["x"] for one in letters]

    assert lefts(HEBREW + ARABIC) == sorted(lefts(HEBREW + ARABIC), reverse=True)
    assert lefts("up") == sorted(lefts("up"))
    with page.expect_request("**/chat/completions") as second:
        send(page, "a\u202ebc")
    expect(page.locator(".asked").last).to_have_text(r"a\u202ebc")
    sent = [one["content"] for one in second.value.post_data_json["messages"]]
    assert sent == ["rtl", REPLIES["rtl"], "a\u202ebc"]


def test_in_a_narrow_window_a_link_brings_its_request_into_view(visit, reciter):
    name = [ask(reciter, "17*3") for _ in range(8)][-1]["id"]
    page = visit(reciter.url, f"/ui#{name}", viewport={"width": 400, "height": 700})
    expect(page.locator(".stage")).to_have_count(5)
    expect(page.locator(".entry[aria-current]")).to_have_count(1)
    expect(page.locator(".waterfall")).to_be_in_viewport(ratio=1)
    for entry in (page.locator(".entry[aria-current]"), page.locator(".entry:not([aria-current])").first):
        page.evaluate("scrollTo(0, 0)")
        entry.click()
        expect(page.locator("#request-title")).to_be_in_viewport()
        expect(page.locator("#summary .facts")).to_be_in_viewport(ratio=1)


@pytest.fixture(scope="module")
def long_reply(reciter):
    return ask(reciter, "x", max_tokens=900, logit_bias={"64": 100})


@pytest.mark.parametrize("width", [400, 1400])
def test_the_hint_line_covers_no_token(visit, reciter, long_reply, width):
    page = visit(reciter.url, f"/ui#{long_reply['id']}", viewport={"width": width, "height": 900})
    expect(page.locator(".readout")).to_contain_text("Point at a token")
    hint, scrolling = page.locator(".readout").bounding_box(), page.locator("#request-body").bounding_box()
    assert scrolling["y"] + scrolling["height"] <= hint["y"] + 0.5
    page.locator(".tokens").press("End")
    expect(page.locator(".readout")).to_contain_text("Offset 899")
    expect(page.locator(".readout")).to_be_in_viewport()
    on_top = """token => {
        const { x, y, width, height } = token.getBoundingClientRect();
        return document.elementFromPoint(x + width / 2, y + height - 2) === token;
    }"""
    assert page.locator(".tokens span").last.evaluate(on_top)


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
