"""A tiny Qwen3.5 as it is published, over HTTP."""

import json
import os
import signal

import openai
import pytest

from tests.stages.executor.hybrids import save_published
from tests.stages.tokenizer.models import THINK_TOKENS, write_model
from tests.support.servers import Server

BLOCK, TURN_END = 16, 259
# Qwen3.5 writes these turns so. Its history has no thinking.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}{% endif %}"
)
LETTERS = {str(token): 20 for token in range(64, 90)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3.5")
    save_published(folder, "sparse", vocab_size=300, max_position_embeddings=1024, eos_token_id=256)
    config = json.loads((folder / "config.json").read_text())
    write_model(folder, TEMPLATE, THINK_TOKENS, ["<|im_start|>", "<|im_end|>"])
    usage = {"eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(usage))
    (folder / "config.json").write_text(json.dumps(config))
    with Server("--model", folder, "--dtype", "float64", "--block-size", BLOCK) as running:
        yield running


def chat(server, messages, max_tokens=12, stream=False, **extra):
    return server.client.chat.completions.create(
        model=server.model, messages=messages, max_tokens=max_tokens, stream=stream, seed=1, extra_body=extra
    )


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("thinking", [True, False])
def test_each_turn_is_cached_to_within_a_block_of_where_the_last_history_ended(server, thinking):
    options = {"chat_template_kwargs": {"enable_thinking": thinking}, "logit_bias": LETTERS}
    options |= {"thinking_token_budget": 5, "cache_salt": "thinks"} if thinking else {}
    messages, history_end = [{"role": "system", "content": "Answer as briefly as you can."}], 0
    for turn in range(5):
        messages.append(user("Go on" + "!" * 3 * turn))
        reply = chat(server, messages, 120 if thinking else 12, stop="a", **options)
        assert history_end - BLOCK < reply.usage.prompt_tokens_details.cached_tokens <= history_end
        message = reply.choices[0].message.model_dump(exclude_none=True)
        assert thinking == ("reasoning" in message)
        messages.append({"content": ""} | message)
        history_end = reply.usage.prompt_tokens - (2 if thinking else 6)


def test_a_shared_system_prompt_is_cached(server):
    system = {"role": "system", "content": "You are a lighthouse keeper. " * 4}
    _, reply = (chat(server, [system, user(name * 40)], 1) for name in "AB")
    assert reply.usage.prompt_tokens_details.cached_tokens > len(system["content"]) - BLOCK


def test_the_tokenizer_s_end_of_turn_stops_a_reply_although_the_config_names_another(server):
    reply = chat(server, [user("Hi")], logit_bias={str(TURN_END): 100})
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("stop", 1)


def test_each_of_several_choices_follows_a_grammar(server):
    options = {
        "structured_outputs": {"regex": "[0-9]{6}"},
        "chat_template_kwargs": {"enable_thinking": False},
    }
    texts = {choice.message.content for choice in chat(server, [user("A number?")], n=3, **options).choices}
    assert len(texts) == 3
    assert all(len(text) == 6 and text.isdecimal() for text in texts)


def test_an_image_is_refused(server):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(openai.BadRequestError, match="does not support images"):
        chat(server, [user([image])])


def test_a_completion_survives_its_executor(server):
    request = {"model": server.model, "prompt": "Once", "max_tokens": 150, "seed": 1, "logit_bias": LETTERS}
    expected = server.client.completions.create(**request).choices[0].text
    executor, texts = server.pids()["executor"], []
    for chunk in server.client.completions.create(**request, stream=True):
        texts.append(chunk.choices[0].text)
        if len(texts) == 20:
            os.kill(executor, signal.SIGKILL)
    assert "".join(texts) == expected
    assert server.pids()["executor"] != executor
