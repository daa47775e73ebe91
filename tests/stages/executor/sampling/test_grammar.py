"""Masks against a plain rule: the grammar is a list of choices, and every token is one character."""

import json
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.stages.tokenizer import models as m
from tests.support.properties import tried
from tokenbus.schemas.requests import OutputFormat, TextPrompt
from tokenbus.stages.executor.sampling import grammar as grammar_module
from tokenbus.stages.executor.sampling.grammar import LONG_GRAMMAR, GrammarMask, Grammars
from tokenbus.stages.executor.scheduler.plan import Chunk
from tokenbus.stages.executor.worker.inputs import SlotState, StepRows
from tokenbus.stages.structured_output.guidance import GrammarError, start_matcher

EOS = {257, 258}


def words_for(card):
    return -(-card.vocab_size // 32)


class Model:
    def __init__(self, folder, **flags):
        self.served = m.Served(folder, **flags)
        self.grammars = Grammars(self.served.vocab, self.served.card)
        self.ids = self.served.ids

    def constraint(self, kind, source, prompt="Q", **options):
        source = source if isinstance(source, str) else json.dumps(source)
        form = OutputFormat(kind=kind, source=source)
        job = self.served.job(TextPrompt(text=prompt), output_format=form, **options)
        return self.grammars.compile(job).result()

    def allowed(self, constraint, output, drafts=()):
        masks = np.full((1 + len(drafts), words_for(self.served.card)), 0x5A5A5A5A, np.int32)
        constraint.fill(output, drafts, masks)
        bits = np.unpackbits(masks.view(np.uint8), axis=1, bitorder="little")
        return [set(np.flatnonzero(row).tolist()) for row in bits]

    def after(self, constraint, text):
        return self.allowed(constraint.copy(), self.ids(text))[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    return m.write_model(path, special=["<end>"], generation={"eos_token_id": [258]})


@pytest.fixture(scope="module")
def plain(folder):
    return Model(folder)


@pytest.fixture(scope="module")
def thinker(folder):
    return Model(folder, reasoning_start="<t>", reasoning_end="</>", tool_call_start="<c>")


def test_a_complete_answer_allows_only_eos_again_and_again(plain):
    constraint = plain.constraint("regex", "a+")
    assert plain.after(constraint, "") == set(plain.ids("a"))
    assert plain.after(constraint, "aa") == set(plain.ids("a")) | EOS
    assert plain.after(constraint, "a</s>") == plain.after(constraint, "a<end></s></s>") == EOS
    assert plain.after(plain.constraint("choice", ["a"]), "a") == EOS


def test_special_and_padding_tokens_are_never_text(plain):
    assert max(plain.after(plain.constraint("regex", ".+"), "")) < 256
    assert plain.after(plain.constraint("choice", ["</s>"]), "") == set(plain.ids("<"))


def test_a_block_allows_all_but_eos(thinker):
    constraint, free = thinker.constraint("choice", ["a"], prompt="<t>"), set(range(300)) - EOS
    assert thinker.after(constraint, "") == thinker.after(constraint, "so</") == free
    assert thinker.after(constraint, "so<c") == thinker.after(constraint, "so<c>{") == free
    assert thinker.after(constraint, "so</>") == set(thinker.ids("a"))


def test_the_start_marker_may_share_tokens_with_the_answer(thinker):
    constraint = thinker.constraint("choice", ["<", "<tb", "a"])
    assert thinker.after(constraint, "") == set(thinker.ids("<a"))
    assert thinker.after(constraint, "<") == set(thinker.ids("t")) | EOS
    assert thinker.after(constraint, "<t") == set(thinker.ids("b>"))
    assert thinker.after(constraint, "<tb") == EOS
    assert thinker.after(constraint, "<t></>") == set(thinker.ids("<a"))


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"thinking_budget": 1}, "<a"),
        ({"prompt": "<t></>Q"}, "<a"),
        ({"thinking_budget": 0}, "a"),
        ({"max_tokens": 10, "min_answer_tokens": 9}, "a"),
        ({"prompt": "Q<t>\n</>\n\n"}, "a"),
    ],
)
def test_the_start_marker_is_offered_only_while_thinking_is_on(thinker, options, allowed):
    assert thinker.after(thinker.constraint("choice", ["a"], **options), "") == set(thinker.ids(allowed))


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
@pytest.mark.parametrize(("on", "allowed"), [(True, "<a"), (False, "a")])
def test_a_switch_that_the_template_lacks_still_withholds_the_start_marker(thinker, switch, on, allowed):
    form = OutputFormat(kind="regex", source="a")
    job = thinker.served.job(m.chat("Hi", template_kwargs={switch: on}), output_format=form)
    assert thinker.after(thinker.grammars.compile(job).result(), "") == set(thinker.ids(allowed))


def test_a_start_marker_within_the_answer_is_text(thinker):
    constraint = thinker.constraint("regex", "a<t[>b]c")
    assert thinker.after(constraint, "a<t") == set(thinker.ids("b>"))
    assert thinker.after(constraint, "a<t>") == set(thinker.ids("c"))


def test_no_second_block_opens_unless_the_grammar_insists(thinker):
    assert thinker.after(thinker.constraint("regex", "<t[>b]"), "<t></><t") == set(thinker.ids("b"))
    assert thinker.after(thinker.constraint("regex", "<t>"), "<t></><t") == set(thinker.ids(">"))


def test_a_line_break_before_the_block_is_not_the_answer(thinker):
    constraint = thinker.constraint("regex", "\n?a")
    assert thinker.after(constraint, "\n") == set(thinker.ids("<a"))
    assert thinker.after(constraint, "\n<t></>") == set(thinker.ids("\na"))


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return Model(m.write_model(tmp_path_factory.mktemp("caller"), m.QWEN3, m.THINK_TOKENS + m.CALL_TOKENS))


CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize("choice", ["required", "auto"])
@pytest.mark.parametrize(
    ("thought", "may_end"),
    [
        (CALL, True),
        (f"{CALL}\n{CALL}\n", True),
        (f"{CALL}\n</think>", True),
        (f"{CALL.replace('f', 'g')} No. {CALL}", True),
        (CALL.removesuffix("</tool_call>"), False),
        (f"{CALL} Right.", False),
        (CALL.replace("f", "g"), False),
        (CALL.replace("f", "g") + "</think>", False),
    ],
)
def test_the_turn_may_end_on_a_call_in_a_block_only_if_it_fits(caller, choice, thought, may_end):
    job = caller.served.job(m.chat("Hi", tools=[m.tool("f", strict=True)], tool_choice=choice))
    constraint, output = caller.grammars.compile(job).result(), caller.ids(f"<think>Hm. {thought}")
    assert (257 in caller.allowed(constraint.copy(), output)[0]) is may_end
    assert (257 in caller.allowed(constraint, output[:3], output[3:])[-1]) is may_end


@pytest.mark.parametrize("written", ["", "<think>Hm.</think>", "<think>Hm.</think>\n\n"])
@pytest.mark.parametrize(
    ("ranking", "chosen"),
    [
        (["<tool_call>", "I", "{"], "<tool_call>"),
        (["I", "<tool_call>", "{"], "{"),
        (["I", "\n", "<tool_call>", "{"], "{"),
    ],
)
def test_beside_a_format_a_call_begins_only_if_it_was_the_likeliest(caller, written, ranking, chosen):
    form = OutputFormat(kind="json_schema", source='{"type": "object"}')
    job = caller.served.job(m.chat("Hi", tools=[m.tool("f")]), output_format=form)
    state = SlotState(0, job, 0, caller.ids(written), 0, 0, caller.grammars.compile(job).result())
    logits, zero, mask = torch.zeros(1, caller.served.card.vocab_size), np.zeros(1, int), GrammarMask(1)
    logits[0, caller.ids("".join(ranking))] = torch.arange(len(ranking), 0.0, -1)
    mask.admit([state])
    assert not mask.apply(logits, StepRows(1, [Chunk(0, 0, 1, 1, 0)], [state], *[zero] * 5, 1)).failures
    assert [logits.argmax()] == caller.ids(chosen)


def test_output_that_breaks_the_grammar_is_an_error(plain):
    with pytest.raises(GrammarError):
        plain.after(plain.constraint("regex", "a+"), "ab")


def test_drafts_work_where_llguidance_cannot_roll_back(plain):
    constraint = plain.constraint("grammar", 'start: x "b"\nx[max_tokens=5]: /a+/')
    assert plain.allowed(constraint, [], plain.ids("ab"))[2] == EOS
    assert plain.allowed(constraint, []) == [set(plain.ids("a"))]


def expected(model, choices, text):
    def next_in(answer):
        following = {choice[len(answer) :][:1] for choice in choices if choice.startswith(answer)}
        return set(model.ids("".join(following))) | (EOS if "" in following else set())

    if text.endswith("</s>"):
        return EOS
    if not text.startswith("<t>"):
        return next_in(text) | set(model.ids("<t>"[len(text)]) if "<t>".startswith(text) else ())
    if "</>" in text:
        return next_in(text.partition("</>")[2])
    return set(range(300)) - EOS


@tried(100)
@given(st.lists(st.text("<ta", max_size=4), min_size=1, max_size=4), st.data())
def test_masks_follow_the_rule_with_any_drafts_and_after_a_resume(thinker, choices, data):
    moves = st.sampled_from(["<t>", "</>", "</s>", "<c", *"<t>a"])
    fresh, text = thinker.constraint("choice", choices), ""
    running = fresh.copy()

    def reachable(text, tokens):
        yield text
        for token in tokens:
            if token not in expected(thinker, choices, text):
                return
            text += thinker.served.text([token])
            yield text

    for _ in range(8):
        drafts = thinker.ids("".join(data.draw(st.lists(moves, max_size=3))))
        texts = list(reachable(text, drafts))
        rows = thinker.allowed(running, thinker.ids(text), drafts)
        assert rows[: len(texts)] == [expected(thinker, choices, each) for each in texts]
        assert all(rows)
        assert thinker.after(fresh, text) == rows[0]
        text = data.draw(st.sampled_from(texts[::-1]))


@pytest.mark.parametrize("name", [m.SMOLLM2, m.SMOLLM3])
def test_any_walk_through_the_masks_of_a_real_vocabulary_is_a_valid_call(name):
    served = m.Served(m.hub_folder(name))
    grammars = Grammars(served.vocab, served.card)
    schema = {"properties": {"q": {"enum": ["é🦊", "b"]}}, "required": ["q"], "additionalProperties": False}
    job = served.job(m.chat("Hi", tools=[m.tool("find", schema)], tool_choice="required", tool_name="find"))
    start, masks = grammars.compile(job).result(), np.zeros((1, words_for(served.card)), np.int32)
    random = np.random.default_rng(0)
    for _ in range(10):
        constraint, output = start.copy(), []
        while not output or output[-1] not in served.card.eos_token_ids:
            constraint.fill(output, [], masks)
            allowed = np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little"))
            output.append(int(random.choice(allowed[allowed != 128002])))  # 128002 would open a block.
        call = served.text(output[:-1]).strip().removeprefix("<tool_call>").removesuffix("</tool_call>")
        assert json.loads(call) in [{"name": "find", "arguments": {"q": q}} for q in ("é🦊", "b")]


def test_a_long_grammar_is_compiled_once_and_holds_up_no_short_one(folder, monkeypatch):
    model, compiled, release = Model(folder), [], threading.Event()

    def held_up(tokenizer, grammar):
        compiled.append(len(grammar) > LONG_GRAMMAR)
        assert len(grammar) <= LONG_GRAMMAR or release.wait(30)
        return start_matcher(tokenizer, grammar)

    monkeypatch.setattr(grammar_module, "start_matcher", held_up)
    choices = json.dumps([f"ab{number}" for number in range(LONG_GRAMMAR // 8)])
    job = model.served.job(TextPrompt(text="Q"), output_format=OutputFormat(kind="choice", source=choices))
    long = [model.grammars.compile(job) for _ in range(3)]
    assert model.after(model.constraint("regex", "z"), "") == set(model.ids("z"))
    assert not any(future.done() for future in long)
    release.set()
    assert model.allowed(long[0].result(), model.ids("a")) == [set(model.ids("b"))]
    assert model.after(long[2].result(), "") == set(model.ids("a"))
    assert sorted(compiled) == [False, True]
