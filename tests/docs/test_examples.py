"""Runs the docs' Python, curl and tokenbus examples, as they are written but for addresses and names.

A new example runs without being listed here. If it chats, give the model its reply in REPLIES.
"""

import json
import re
import shutil
import subprocess

import pytest

from tests.docs.pages import BLOCKS, COMMANDS, DEMONSTRATION, commands_in
from tests.support.images import picture, save_tiny
from tests.support.pooling import EMBEDDER
from tests.support.reciter import train_reciter
from tests.support.servers import TOKENBUS, Server, environment
from tokenbus.stages.model.thinking_markers import CLOSING_SENTENCE

REASONER, VIEWER = "HuggingFaceTB/SmolLM3-3B", "HuggingFaceTB/SmolVLM-256M-Instruct"
# A token is a byte, and the thoughts are as long as the examples' budgets, so those end them.
REPLIES = {
    "Name three rivers.": "Nile, Po, Don.",
    "Which is longest?": "The Nile.",
    "What is 17 times 3?": f"<think>10 x 3 is 30, and 7 x 3 gives 21{CLOSING_SENTENCE}</think>51",
    "What is the capital of France? Reply in JSON.": (
        f'<think>France has Paris{CLOSING_SENTENCE}</think>{{"city": "Paris"}}'
    ),
}
PRINTS = {
    '"Thinking:"': f"gives 21{CLOSING_SENTENCE}\nAnswer: 51",
    "import Anthropic": "51",
    '"content": "Name three rivers."': "Nile, Po, Don.",
    "previous_response_id": "The Nile.",
    "/open_session": " But then",
}
"""What the example with each text prints. A line such as `print(x)  # 384` must also print its comment."""
NOT_RUN = {
    "import litellm": "./run clients has LiteLLM",
    '"model": "sql"': "tests/e2e/test_lora.py has adapters",
    "Last-Event-ID: …": "its ids are made up",
    "tokenbus backlog --since 14:00": "that time may be yet to come",
}
TOOLS = ("trace", "replay", "backlog", "tail", "purge", "requirements")
PARIS = "7042"
"""The demonstration model's token, which is beyond a tiny vocabulary."""


def runnable(examples):
    return [one for one in examples if not any(mark in one.text for mark in NOT_RUN)]


PYTHON = runnable(block for block in BLOCKS if block.language == "python")
CURL = runnable(command for command in COMMANDS if command.words[:1] == ["curl"])
TOOL_CALLS = runnable(
    command
    for command in COMMANDS
    if (command.arguments_of("tokenbus") or [""])[0] in TOOLS and command not in commands_in(DEMONSTRATION)
)


def by_page(commands):
    """A page's commands may build on each other."""
    pages = dict.fromkeys(command.page for command in commands)
    return [pytest.param([one for one in commands if one.page == page], id=page) for page in pages]


def aimed_at(server, example):
    text = re.sub(r"(http://)?(127\.0\.0\.1|localhost):8000", server.url, example.text)
    assert "://" not in text.replace(server.url, ""), f"{example} names another server"
    return text


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = train_reciter(tmp_path_factory.mktemp("reciter"), REPLIES)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 257, "temperature": 0}))
    with Server("--model", folder, "--served-model-name", REASONER, "--dtype", "float32") as server:
        yield server


@pytest.fixture
def embedder():
    with Server("--model", EMBEDDER) as server:
        yield server


@pytest.fixture
def viewer(tmp_path):
    picture(0).save(tmp_path / "photo.jpg")
    with Server(
        "--model", save_tiny(tmp_path / "model"), "--served-model-name", VIEWER, "--max-model-len", 256
    ) as server:
        yield server


def test_each_exception_is_still_needed():
    texts = [example.text for example in (*BLOCKS, *COMMANDS)]
    assert [mark for mark in NOT_RUN if not any(mark in text for text in texts)] == []
    assert [mark for mark in PRINTS if not any(mark in block.text for block in PYTHON)] == []


@pytest.mark.parametrize("block", PYTHON, ids=str)
def test_python(block, request, tmp_path, monkeypatch, capsys):
    kind = "embedder" if EMBEDDER in block.text else "viewer" if VIEWER in block.text else "reciter"
    source = aimed_at(request.getfixturevalue(kind), block)
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    exec(compile(source, str(block), "exec"), {"__name__": "example"})
    printed = capsys.readouterr().out
    assert printed and all(text in printed for mark, text in PRINTS.items() if mark in block.text)
    for promised in re.findall(r"^print\(.*\)  # (.+)", source, re.MULTILINE):
        assert promised in printed.splitlines()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("commands", by_page(CURL))
def test_curl(commands, reciter):
    for command in commands:
        aimed = command._replace(text=aimed_at(reciter, command).replace(PARIS, "80"))
        words = ["curl", "--silent", "--show-error", "--fail-with-body", *aimed.arguments_of("curl")]
        done = subprocess.run(words, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0 and done.stdout, f"{command}: {done.stderr}{done.stdout}"


@pytest.mark.parametrize("commands", by_page(TOOL_CALLS))
def test_tokenbus(commands, reciter, tmp_path):
    messages = [{"role": "user", "content": "What is 17 times 3?"}]
    # The default folder is a developer's own server, which `purge` must never find.
    env = environment({"TOKENBUS_DATA_DIR": str(reciter.data_dir), "XDG_STATE_HOME": str(tmp_path)})
    response = reciter.client.chat.completions.create(model=REASONER, messages=messages)
    for command in commands:
        words = [re.sub(r"^(ID|cmpl-\w+)$", response.id, word) for word in command.arguments_of("tokenbus")]
        assert not {"--data-dir", "--port", "--nats-url"} & set(words), f"{command} names another server"
        words += {"tail": ["--no-follow"], "purge": ["--yes"]}.get(words[0], [])
        done = subprocess.run(
            [*TOKENBUS, *words], env=env, cwd=tmp_path, capture_output=True, text=True, timeout=60
        )
        assert done.returncode == 0 and done.stdout, f"{command}: {done.stderr}{done.stdout}"
