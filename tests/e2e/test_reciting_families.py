"""Each family through a whole server, as a tiny model of it that recites a thought and a call.

With CHAT_TEMPLATES naming a folder of the published templates, those take the place of our own.
"""

import json
import os
from pathlib import Path

import openai
import psutil
import pytest
import torch
import transformers

from tests.stages.executor.harness import SHAPE
from tests.stages.executor.latents import LATENT, SPARSE
from tests.stages.executor.windowed import WINDOWED, publish_gemma
from tests.stages.formats.families import TEMPLATES, serve
from tests.stages.tokenizer.models import chat, tool
from tests.support.reciter import teach
from tests.support.servers import Server

THOUGHT, BUDGET = "The sky must be asked.", 7
CITY = "Llanfairpwllgwyngyll, past the bridge; then 2 km by bus or 7 by foot, if dry"
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Any."}}}
TOOLS = [tool("sky", PARAMETERS, description="Any.")]
THINKING = {"enable_thinking": True}
GLM_CALL = f"<tool_call>sky<arg_key>city</arg_key><arg_value>{CITY}</arg_value></tool_call><|observation|>"
TWO_LAYERS = {"num_hidden_layers": 2, "indexer_types": ["full", "shared"]}
FAMILIES = {
    "glm-4.7-flash": (("Glm4MoeLite", LATENT | TWO_LAYERS), "glm47", "<think>", GLM_CALL),
    "glm-5.2": (
        ("GlmMoeDsa", SPARSE | TWO_LAYERS | {"index_topk": 200, "index_n_heads": 8}),
        "glm47",
        "<think>",
        GLM_CALL,
    ),
    "gpt-oss": (
        WINDOWED["gpt-oss"],
        "harmony",
        "<|channel|>analysis<|message|>",
        f'<|channel|>commentary to=functions.sky <|constrain|>json<|message|>{{"city": "{CITY}"}}<|call|>',
    ),
    "gemma-4": (
        WINDOWED["gemma with experts"],
        "gemma4",
        "<|channel>thought\n",
        f'<|tool_call>call:sky{{city:<|"|>{CITY}<|"|>}}<tool_call|><|tool_response>',
    ),
}
"""By its template's name: the tiny model, the format, and what it says before and after its thinking."""


def write_reciter(folder, name):
    (family, sizes), form, opening, call = FAMILIES[name]
    published = os.environ.get("CHAT_TEMPLATES")
    template = Path(published, f"{name}.jinja").read_text() if published else TEMPLATES[form]
    served = serve(folder, f"{template}{{# {call} #}}")  # The comment makes tokens of the call's tags.
    prompt = served.job(chat("Warm?", tools=TOOLS, template_kwargs=THINKING)).input_ids
    markers = served.card.markers
    if prompt[-len(markers.start) :] == list(markers.start):
        opening = ""
    thought = served.ids(opening + THOUGHT)
    cut = thought[: len(markers.start if opening else ()) + BUDGET]
    pairs = [
        (prompt, [*thought, *markers.end, *served.ids(call)]),
        ([*prompt, *cut, *markers.sentence], served.ids(call)),
    ]
    torch.manual_seed(0)
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    layers = layers if "sliding_window" in sizes else {}
    lengths = {"vocab_size": 300, "max_position_embeddings": 4096}
    quick = {"initializer_range": 0.1}  # It then learns in a tenth of the steps.
    config = getattr(transformers, f"{family}Config")(**SHAPE | sizes | layers | lengths | quick)
    teach(transformers.AutoModelForCausalLM.from_config(config), pairs).save_pretrained(folder)
    if name == "gemma-4":
        publish_gemma(folder)
    return folder


@pytest.fixture(scope="module", params=FAMILIES)
def server(request, tmp_path_factory):
    folder = write_reciter(tmp_path_factory.mktemp(request.param), request.param)
    with Server("--model", folder, "--model-impl", "tokenbus", "--max-model-len", 4096) as running:
        yield running


def ask(server, content="Warm?", stream=False, **extra):
    return server.client.chat.completions.create(
        model=server.model,
        messages=[{"role": "user", "content": content}],
        tools=TOOLS,
        temperature=0,
        max_tokens=400,
        stream=stream,
        extra_body={"chat_template_kwargs": THINKING, **extra},
    )


@pytest.mark.parametrize(("budget", "end"), [(-1, "natural"), (BUDGET, "budget")])
def test_a_call_follows_the_thinking_whether_or_not_that_is_cut(server, budget, end):
    [choice] = ask(server, thinking_token_budget=budget).choices
    [call], reasoning = choice.message.tool_calls, choice.message.reasoning.strip()
    assert (call.function.name, json.loads(call.function.arguments)) == ("sky", {"city": CITY})
    assert (choice.finish_reason, choice.reasoning_end) == ("tool_calls", end)
    assert reasoning.startswith(THOUGHT[: BUDGET - 1])
    assert (reasoning == THOUGHT) if end == "natural" else (THOUGHT[: BUDGET + 2] not in reasoning)


def test_an_image_is_refused(server):
    with pytest.raises(openai.BadRequestError, match="does not support images"):
        ask(server, [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])


def test_a_reply_survives_the_death_of_its_executor(server):
    executor, reasoning, calls = psutil.Process(server.pids()["executor"]), "", []
    for chunk in ask(server, stream=True):
        [choice] = chunk.choices
        if not reasoning and getattr(choice.delta, "reasoning", None):
            executor.kill()
        reasoning += getattr(choice.delta, "reasoning", None) or ""
        calls += choice.delta.tool_calls or []
    assert server.pids()["executor"] != executor.pid
    assert (reasoning.strip(), choice.finish_reason) == (THOUGHT, "tool_calls")
    assert json.loads("".join(call.function.arguments or "" for call in calls)) == {"city": CITY}
