"""The page's own sign-in, in Chromium, against gateways with keys."""

import re
from urllib.parse import quote

from playwright.sync_api import expect

from tests.gateway.observability.inspector.rig import ANSWER, KEYS, ask, button, send, sign_in
from tests.support.servers import gateway
from tokenbus.infra.process.broker import free_port


def expect_signed_in(page):
    expect(page.locator(".stage").first).to_be_visible()
    expect(page.locator("#link")).to_have_text("Live")
    expect(page.get_by_label("Admin key")).to_be_hidden()


def test_a_wrong_key_is_called_wrong_and_the_right_one_lasts_until_signing_out(visit, keyed):
    page = visit(keyed, key=None)
    expect(page.get_by_label("Admin key")).to_be_focused()
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(page.locator("main")).to_be_hidden()
    for wrong in ("guess", KEYS["api_key"], "ключ"):
        with page.expect_response(lambda response: response.status == 401):
            sign_in(page, wrong)
        expect(page.get_by_role("alert")).to_contain_text("not this server's admin key")
    sign_in(page, f" {KEYS['admin_key']} ")
    expect_signed_in(page)
    page.reload()
    expect_signed_in(page)
    button(page, "Sign out").click()
    expect(page.get_by_label("Admin key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_a_link_signs_in_and_its_key_leaves_the_address(visit, reciter, keyed):
    name = ask(reciter, "17*3")["id"]
    page = visit(keyed, f"/ui?model=reciter#key={KEYS['admin_key']}&id={name}", key=None)
    expect_signed_in(page)
    expect(page.locator("#request-state")).to_have_text("completed")
    assert page.url == f"{keyed}/ui?model=reciter#{name}"

    page = visit(keyed, "/ui#key=old", key=None)
    expect(page.get_by_role("alert")).to_contain_text("not this server's admin key")
    page.goto(f"{keyed}/ui#key={KEYS['admin_key']}")  # The page is not loaded again.
    expect_signed_in(page)
    assert page.url == f"{keyed}/ui"


def test_a_changed_key_is_asked_for_once_and_a_closed_inspector_says_why(visit, reciter):
    port, old, new = free_port(), "a+b/c=&%é", "new-key"
    with gateway(reciter, port, admin_key=old) as url:
        page = visit(url, f"/ui#key={quote(old)}", key=None)
        expect_signed_in(page)
    with gateway(reciter, port, admin_key=new):
        expect(page.get_by_role("alert")).to_have_text(
            ["The admin key has changed since you signed in. Give the new one."]
        )
        expect(page.locator("main")).to_be_hidden()
        sign_in(page, new)
        expect_signed_in(page)
        expect(send(page, "17*3")).to_contain_text(ANSWER)
        expect(page.locator(".stale")).to_have_count(0)
    with gateway(reciter, port, api_key=new):
        expect(page.locator("#sign-in-problem")).to_contain_text("Start it with --admin-key")


def test_a_server_without_keys_shows_nothing_until_its_printed_link_is_opened(visit, reciter):
    ask(reciter, "17*3")
    page = visit(reciter.url, key=None)
    expect(page.get_by_label("Admin key")).to_be_visible()
    expect(page.locator("main")).to_be_hidden()
    page.goto(re.search(r"Watch it: (\S+)", reciter.log)[1])
    expect_signed_in(page)
    expect(page.locator("main")).to_contain_text("17*3")
