"""The chat box, in Chromium, against a real server."""

import os
import signal
import time

import pytest
from playwright.sync_api import expect

from tests.gateway.observability.inspector.rig import (
    ANSWER,
    ENDLESS,
    KEYS,
    PHRASE,
    THOUGHT,
    add_to_chats,
    button,
    detail_of,
    row_of,
    send,
    sign_in,
    slide_to,
    text_of,
)


def think_for_ever(page):
    add_to_chats(page, **ENDLESS)
    slide_to(page, "Unlimited")
    reply = send(page, "Think.")
    expect(reply.locator(".thoughts p")).to_contain_text("aaaa")
    return reply


def test_a_reply_shows_its_thinking_apart_from_its_answer(visit, reciter):
    page = visit(reciter.url)
    reply = send(page, "17*3")
    expect(reply.locator("summary")).to_contain_text("ended by the model")
    expect(reply.locator(".text")).to_have_text([THOUGHT, ANSWER])
    with page.expect_request("**/chat/completions") as second:
        send(page, "markup")
    assert [one["content"] for one in second.value.post_data_json["messages"]] == ["17*3", ANSWER, "markup"]


@pytest.mark.parametrize("budget", [0, 8])
def test_the_slider_sets_where_thinking_is_cut(visit, reciter, budget):
    page = visit(reciter.url)
    add_to_chats(page, max_tokens=budget + len(PHRASE) + 2, min_answer_tokens=0)
    slide_to(page, f"{budget} tokens")
    reply = send(page, "17*3")
    expect(reply.locator("summary")).to_contain_text("ended by the budget")
    assert reply.locator(".thoughts p").text_content() == (THOUGHT[:budget] + PHRASE).lstrip()
    reply.get_by_role("link", name="Inspect").click()
    expect(page.locator("#request-state")).to_have_text("completed")
    assert text_of(page, "reasoning") + text_of(page, "forced") == THOUGHT[:budget] + PHRASE
    expect(page.locator(".tokens .reasoning")).to_have_count(1 + budget)
    expect(page.locator(".tokens .forced")).to_have_count(len(PHRASE) + 1)


def test_thinking_is_stopped_on_a_server_with_both_keys_and_no_address_holds_one(visit, keyed):
    page = visit(keyed, key=None)
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    sign_in(page, KEYS["admin_key"])
    expect(button(page, "Stop thinking")).to_be_disabled()
    reply = think_for_ever(page)
    button(page, "Stop thinking").click()
    expect(reply.locator("summary")).to_contain_text("ended on request")
    assert reply.locator(".thoughts p").text_content().lstrip("a") == PHRASE
    expect(button(page, "Stop thinking")).to_be_disabled()
    assert not [url for url in urls if "-key" in url]
    assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]


def test_a_running_request_is_followed_through_a_takeover_until_it_is_cancelled(visit, reciter):
    page = visit(reciter.url)
    reply = think_for_ever(page)
    reply.get_by_role("link", name="Inspect").click()
    expect(page.locator("#request-state")).to_have_text("running")
    expect(page.locator(".stage", has_text="Executor").locator(".rate b")).not_to_have_text("0")
    os.kill(reciter.pids()["executor"], signal.SIGKILL)
    killed = time.time()
    expect(page.locator(".tokens .attempt")).to_have_count(1, timeout=120_000)
    expect(page.locator(".ending")).to_contain_text("2 attempts")
    button(page, "Cancel").click()
    expect(reply.locator("footer")).to_contain_text("cancelled")
    expect(page.locator("#request-state")).to_have_text("aborted")

    expect(row_of(page, "Takeover").locator(".bar")).to_have_count(1)
    expect(row_of(page, "Decode").locator(".bar")).to_have_count(2)
    detail = detail_of(reciter, page.locator("#request-id").text_content())
    [takeover] = [one for one in detail["slices"] if one["stage"] == "takeover"]
    assert detail["received"] + takeover["start"] == pytest.approx(killed, abs=1, rel=0)
    tokens = detail["samples"][0]["tokens"]
    resumed = next(token for token in tokens if token["attempt"] != tokens[0]["attempt"])
    assert takeover["end"] == pytest.approx(resumed["after"], abs=1)


def test_a_refusal_is_shown_and_the_message_is_given_back(visit, reciter):
    page = visit(reciter.url)
    add_to_chats(page, max_tokens=32_767)  # of a context of 32,768
    expect(send(page, "17*3").locator(".notice")).to_contain_text("maximum context length")
    expect(page.get_by_label("Message")).to_have_value("17*3")
    page.locator(".entry", has_text="refused").first.click()
    expect(page.locator("#summary .notice")).to_contain_text("maximum context length")
