"""In float32, greedy output through HTTP is transformers' own, however the engine came by it.

Each test also proves that its condition arose. Logprobs are compared too, since a damaged cache can
leave the likeliest token unchanged.

To save minutes, the cramped server has only the model's first layers, and the whole model's outputs are
short. TOKENBUS_TEST_LARGE=1 takes neither short cut.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from math import ceil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.gateway.calls import wait_until_idle, whole
from tests.support.servers import APPLE, LARGE, MODEL, Server, wait_until

NEW_TOKENS = 16
ALONE, TOGETHER = (NEW_TOKENS, NEW_TOKENS) if LARGE else (3, 8)
CRAMPED_LAYERS = 30 if LARGE else 3
BLOCK = 16
SLOTS = 16
CRAMPED_BLOCKS = 18
CHUNK = 23
"""Odd, so that chunks end inside blocks."""

STORY = (
    "The lighthouse at Skarvik was built in 1871, after three ships had been lost on the reef in one winter. "
    "Its first keeper, a pilot's widow, rowed out with two goats, a clock and forty books, and stayed for "
    "thirty-one years. Each evening she climbed the ninety steps, trimmed the wicks and wound the weight "
    "that turned the lens. Each morning she wrote the wind, the weather and the names of passing ships in "
    "a ledger. In the storm of 1888 the sea broke the lower door and carried off the oil, so she burned her "
    "chairs, her table and at last her books in the lantern room, and no ship was lost. The town sent her "
    "a hundred new books in the spring. When the lamp was made electric in 1952, the ledgers went to the "
    "museum, where scientists now use them to study how the climate of the coast has changed. The goats' "
    "descendants still live on the island, and visitors are asked not to feed them."
)
ORDERS = "id,item,count,price\n" + "".join(
    f"{100 + row},{item},{row * 7 % 9 + 1},{row * 13 % 20 + 2}.50\n"
    for row, item in enumerate(["bolt", "nut", "washer", "hinge", "spring", "valve"] * 3)
)


def turns(*texts, system=None):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


PROMPTS = {
    "one token": "The",
    "a phrase": "Once upon a time, in a",
    "numbers": "2, 3, 5, 7, 11, 13, 17, 19,",
    "python": 'def fibonacci(n):\n    """Return the n-th Fibonacci number."""\n    if n < 2:\n',
    "c": "#include <stdio.h>\n\nint main(void) {\n\tfor (int i = 0; i < 10; i++) {\n\t\t",
    "json": '{"name": "Ada", "born": 1815, "fields": ["mathematics", "computing"], "notes":',
    "chinese": "长江是中国最长的河流。它发源于",
    "russian": "Москва является столицей России и",
    "emoji": "Weather: ☀️ Monday, 🌧️ Tuesday, ❄️ Wednesday,",
    "a long table": ORDERS,
    "a greeting": turns("Hi"),
    "a short answer": turns("What is the capital of France?"),
    "arithmetic": turns("A pen costs $3 and a book $12. What do 4 pens and 2 books cost?"),
    "a system prompt": turns("Describe the sea.", system="You are a pirate."),
    "sql": turns("Write SQL that counts the orders of each customer.", system="Reply with code."),
    "french": turns("Où se trouve la tour Eiffel ?", system="Réponds en français."),
    "korean": turns("안녕하세요", system="Translate."),
    "two turns": turns("My name is Bo.", "Hello, Bo!", "What is my name?"),
    "three turns": turns("Name a fruit.", "Apple.", "Another.", "Pear.", "Compare them.", system="Be kind."),
    "a long passage": turns(f"{STORY}\n\nWhat happened in 1888?"),
}


@dataclass
class Output:
    prompt: list
    tokens: list
    text: str
    logprobs: list


class Reference:
    def __init__(self, **config):
        self.tokenizer = tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self.model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, **config)
        self.model.requires_grad_(False)
        self.prompts = {
            name: tokenizer.encode(prompt)
            if isinstance(prompt, str)
            else tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False)
            for name, prompt in PROMPTS.items()
        }
        self._passes = {}

    def greedy(self, name, max_tokens, guess):
        """The greedy output if that is `guess`, and else something other than `guess`.

        One pass over a guess gives the likeliest token after each of its beginnings. If they are all as
        guessed, generating token by token would have given the same, in several times as long.
        """
        logprobs, tokens = (part[:max_tokens].tolist() for part in self._likeliest(name, guess))
        if self.tokenizer.eos_token_id in tokens:
            tokens = tokens[: tokens.index(self.tokenizer.eos_token_id) + 1]
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return Output(self.prompts[name], tokens, text, pytest.approx(logprobs[: len(tokens)], abs=1e-3))

    def _likeliest(self, name, guess):
        earlier, result = self._passes.get(name, ([], None))
        if result is None or earlier[: len(guess)] != guess:
            logits = self.model(
                torch.tensor([self.prompts[name] + guess]), logits_to_keep=len(guess) + 1
            ).logits
            result = logits[0].log_softmax(1).max(1)
            self._passes[name] = guess, result
        return result


@contextmanager
def serve(model, reference, *flags):
    with Server(
        "--model", model, "--device", "cpu", "--dtype", "float32", "--block-size", BLOCK, *flags
    ) as server:
        server.reference = reference
        yield server


@pytest.fixture(scope="module")
def roomy():
    with serve(MODEL, Reference(), "--max-num-seqs", SLOTS, "--max-num-batched-tokens", 1024) as server:
        yield server


@pytest.fixture(scope="module")
def cramped(tmp_path_factory):
    """Its cache holds the longest prompt and little else."""
    reference, folder = Reference(num_hidden_layers=CRAMPED_LAYERS), tmp_path_factory.mktemp("cramped")
    reference.model.save_pretrained(folder)
    reference.tokenizer.save_pretrained(folder)
    cache = ("--max-model-len", CRAMPED_BLOCKS * BLOCK, "--num-gpu-blocks-override", CRAMPED_BLOCKS)
    with serve(folder, reference, "--max-num-batched-tokens", CHUNK, *cache) as server:
        yield server


def check(server, name, salt, max_tokens):
    """Returns how many tokens were cached, and how many made. Only this prompt and salt share a cache."""
    raw = isinstance(PROMPTS[name], str)
    body = {"temperature": 0, "max_tokens": max_tokens, "return_token_ids": True}
    body |= {"prompt": PROMPTS[name], "logprobs": 0} if raw else {"messages": PROMPTS[name], "logprobs": True}
    reply = whole(server, body | {"cache_salt": f"{salt}: {name}"})
    [choice] = reply["choices"]
    if raw:
        prompt, text, logprobs = (
            choice["prompt_token_ids"],
            choice["text"],
            choice["logprobs"]["token_logprobs"],
        )
    else:
        prompt, text = reply["prompt_token_ids"], choice["message"]["content"]
        logprobs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    tokens = choice["token_ids"]
    assert Output(prompt, tokens, text, logprobs) == server.reference.greedy(name, max_tokens, tokens), name
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], len(tokens)


def steps_so_far(server):
    return wait_until_idle(server)["engine_steps_total"]


def check_each_alone(server, salt, chunk, max_tokens):
    for name, prompt in server.reference.prompts.items():
        before = steps_so_far(server)
        cached, made = check(server, name, salt, max_tokens)
        assert cached == 0
        steps = ceil(len(prompt) / chunk) + made - 1
        # A step is launched before the one that sampled EOS is read.
        ended_early = made < max_tokens
        assert steps_so_far(server) - before == steps + ended_early, name


def test_sixteen_at_once(roomy):
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        calls = [pool.submit(check, roomy, name, "together", TOGETHER) for name in PROMPTS]
        wait_until(lambda: roomy.metrics()["num_requests_running"] == SLOTS)
    assert not any(call.result()[0] for call in calls)


def test_alone_and_then_from_the_prefix_cache(roomy):
    check_each_alone(roomy, "alone", 1024, ALONE)

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        cached = list(pool.map(lambda name: check(roomy, name, "alone", ALONE)[0], PROMPTS))
    # Whole blocks, short of the last token, whose logits are needed.
    assert cached == [(len(prompt) - 1) // BLOCK * BLOCK for prompt in roomy.reference.prompts.values()]
    assert sum(map(bool, cached)) >= 16


def test_with_chunked_prefill(cramped):
    """A few tokens of each. The next test chunks the same prompts, and compares all of their tokens."""
    check_each_alone(cramped, "chunked", CHUNK, 4)
    assert sum(len(prompt) > CHUNK for prompt in cramped.reference.prompts.values()) >= 16


def test_under_preemption(cramped):
    """Besides crowding each other out, they make way three times for a request that needs every block."""
    before = wait_until_idle(cramped)

    def added(counter):
        return cramped.metrics()[counter] - before[counter]

    urgent = {"prompt": [APPLE] * (CRAMPED_BLOCKS * BLOCK - 1), "max_tokens": 1, "priority": 1}
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        calls = [pool.submit(check, cramped, name, "preempted", NEW_TOKENS) for name in PROMPTS]
        for mark in (20, 90, 160):
            wait_until(lambda mark=mark: added("generation_tokens_total") >= mark)
            whole(cramped, urgent | {"cache_salt": str(mark)})
    assert not any(call.result()[0] for call in calls)
    assert added("num_preemptions_total") >= 3
