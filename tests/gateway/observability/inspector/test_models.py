"""The page with several models, and with those that cannot do all that it offers."""

from playwright.sync_api import expect

from tests.gateway.observability.inspector.rig import MARKUP, button, send
from tests.stages.tokenizer.models import write_model
from tests.support.pooling import EMBEDDER
from tests.support.servers import Server, worker


def test_a_model_that_arrives_can_be_chosen_and_without_markers_gets_no_budget(visit, reciter, tmp_path):
    page = visit(reciter.url, "/ui?model=gone")
    expect(page.locator("#model-name")).to_have_text("reciter")
    with worker("tokenizer", reciter, model=write_model(tmp_path), served_model_name=MARKUP):
        page.get_by_label("Model").select_option(MARKUP)
        expect(page.locator("#chat-note")).to_contain_text("no thinking markers")
        expect(page.get_by_role("slider")).to_be_disabled()
        expect(page.locator("#recent-note")).to_contain_text("No requests yet")
        expect(page.locator(".stage.bad .badge")).to_have_text(["silent"] * 3)
        send(page, "Hi")
        expect(page.locator(".entry")).to_contain_text("running")  # Any budget would have been refused.
        page.reload()
        expect(page.get_by_label("Model")).to_have_value(MARKUP)


def test_an_embedding_model_has_no_chat_but_its_requests_open(visit):
    with Server("--model", EMBEDDER) as server:
        server.http.post("/v1/embeddings", json={"input": ["One.", "Two."]}).raise_for_status()
        page = visit(server.url, key=server.inspector_key)
        expect(page.get_by_role("log")).to_contain_text("cannot chat")
        expect(button(page, "Send")).to_be_disabled()
        page.locator(".entry").click()
        expect(page.locator(".prompt dd")).to_have_text(["One.", "Two."])
        expect(page.locator(".waterfall")).to_contain_text("Prefill")
        expect(page.locator(".sample")).to_have_count(0)
