"""Playwright's loop keeps others from running, so these fixtures end with this package."""

import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.gateway.observability.inspector.rig import KEYS, PHRASE, REPLIES
from tests.support.reciter import TEMPLATE, train_reciter
from tests.support.servers import UNHURRIED, Server, gateway

BROWSERS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
NAMES = "MAP *.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
"""Names under .example stand for other sites. No other name resolves."""
TIMEOUT_MS = 30_000


@pytest.fixture(scope="package")
def browser():
    if (path := next(filter(None, map(shutil.which, BROWSERS)), None)) is None:
        pytest.skip("Chromium is not on PATH. Install it with the system's package manager.")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server", f"--host-resolver-rules={NAMES}"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="package")
def reciter(tmp_path_factory):
    """A keyless server whose model thinks, and has room to do so for minutes."""
    folder = train_reciter(tmp_path_factory.mktemp("reciter"), REPLIES)
    for name, fields in {
        "config.json": {"max_position_embeddings": 32768},
        "generation_config.json": {"temperature": 0.0},
        "tokenizer_config.json": {"chat_template": TEMPLATE + "{% if opened %}<think>{% endif %}"},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | fields))
    flags = ("--served-model-name", "reciter", "--reasoning-force", PHRASE + "</think>")
    with Server("--model", folder, "--max-model-len", "32768", *flags, env=UNHURRIED) as server:
        yield server


@pytest.fixture(scope="package")
def keyed(reciter):
    """The URL of a gateway with both keys, on the same bus."""
    with gateway(reciter, **KEYS) as url:
        yield url


@pytest.fixture
def visit(browser, reciter):
    """Opens a page. In the end none may have thrown, broken its policy, or called another origin.

    The tab has already signed in with `key`. By default that is the one in the reciter's data folder.
    """
    contexts, faults = [], []

    def visit(url, path="/ui", key=reciter.inspector_key, **options):
        contexts.append(browser.new_context(**{"viewport": {"width": 1400, "height": 900}} | options))
        page = contexts[-1].new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(f"{url}/") or faults.append(request.url))
        if key:
            page.add_init_script(f"sessionStorage.setItem('tokenbus admin key /ui', '{key}')")
        page.goto(url + path)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []
