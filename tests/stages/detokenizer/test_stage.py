"""Known replies: the split into reasoning and answer, hold-back, tool calls, and a full table."""

import json

import pytest

from tests.stages.decoding.harness import APPLE, EOS, Stages, encode, logprobs_of, markers_of, sentencepiece
from tokenbus.schemas.outputs import Extras
from tokenbus.schemas.params import TextParams, ThinkingParams
from tokenbus.stages.detokenizer.stage import Detokenizer

CHAT = TextParams(split_reasoning=True)
TOOLS = TextParams(split_reasoning=True, parse_tools=True)
CALL = '<tool_call>\n{"name": "find", "arguments": {"q": "a fox"}}\n</tool_call>'


def think(tokens, prefill="<think>", markers=None, budget=4, text=CHAT, **stop):
    stages = Stages(markers=markers or markers_of())
    history = encode("<think>Old.</think>Old.\n<think>")
    thinking = ThinkingParams(scan_from=len(history), budget=budget)
    stages.claim("a", history + encode(prefill), thinking, text, **{"max_tokens": len(tokens), **stop})
    return stages.stream(tokens)


def on_budget():
    return [APPLE] * 4 + list(markers_of().force) + [APPLE] * 8


def test_the_forced_phrase_belongs_to_the_reasoning():
    reply = think(on_budget())
    assert (reply.reasoning, reply.text) == (" apple" * 4 + " Time is up.\n", " apple" * 8)
    assert (reply.reasoning_tokens, reply.finish.reasoning_end) == (12, "budget")


@pytest.mark.parametrize("limit", range(1, 15))
def test_cut_off_thinking_is_never_the_answer(limit):
    reply = think(on_budget(), max_tokens=limit)
    assert (" apple" * 4 + " Time is up.\n").startswith(reply.reasoning)
    assert (reply.text, reply.reasoning_tokens) == (" apple" * (limit - 12), min(limit, 12))
    assert (reply.finish.reason, reply.finish.reasoning_end) == ("length", "budget" if limit >= 12 else None)


def test_stop_strings_see_only_the_answer_of_a_chat():
    reply = think(on_budget(), strings=["le ap", "\n"])
    assert (reply.reasoning, reply.text) == (" apple" * 4 + " Time is up.\n", " app")


def test_a_raw_completion_is_counted_but_not_split():
    reply = think(on_budget(), text=TextParams(), strings=["> ap"])
    assert (reply.reasoning, reply.text) == ("", " apple" * 4 + " Time is up.\n</think")
    assert reply.reasoning_tokens == 12


def test_a_natural_end_outside_a_block_is_text_once_the_answer_has_text():
    tokens = [APPLE] * 4 + encode(" a") + [APPLE] * 15
    reply = think(tokens, markers=markers_of(end=" apple apple", phrase=""), budget=50)
    assert (reply.reasoning, reply.text, reply.finish.reasoning_end) == ("", " a" + " apple" * 15, "natural")


def test_a_marker_in_history_opens_nothing():
    reply = think([APPLE] * 3, prefill="", budget=0)
    assert (reply.text, reply.reasoning_tokens, reply.finish.reasoning_end) == (" apple" * 3, 0, None)


def test_a_marker_may_begin_in_the_prompt():
    reply = think(encode("think> Hi"), prefill="<think>Hm</")
    assert (reply.reasoning, reply.text, reply.reasoning_tokens) == ("", " Hi", 2)


def test_repeated_starts_are_dropped():
    markers = markers_of(start=" apple")
    reply = think([APPLE] * 5 + [*markers.force, APPLE, *markers.force], prefill="", markers=markers)
    assert (reply.reasoning, reply.text, reply.reasoning_tokens) == (" Time is up.\n" * 2, "", 22)


def test_only_a_tail_that_could_begin_a_stop_string_is_held():
    stages = Stages()
    stages.claim(strings=["le pie"], max_tokens=3)
    assert [stages.row(at, [APPLE]).text for at in range(3)] == [" app", " apple app", " apple" * 3]


def test_logprobs_of_half_characters_carry_their_bytes():
    stages, tokens = Stages(), encode("🦊한鱻")
    stages.claim()
    for offset, token in enumerate(tokens):
        reply = stages.row(offset, [token], Extras(logprobs=logprobs_of([token])))
        assert "🦊한鱻".startswith(reply.text)
    assert b"".join(at.token.piece for at in reply.logprobs).decode() == reply.text == "🦊한鱻"
    assert {at.top[0].piece for at in reply.logprobs} == {b"<file_sep>"}


def test_a_tool_opener_ends_thinking_and_begins_the_answer():
    thought = encode("Look.\n")
    reply = think(thought + encode(f"{CALL}\n{CALL}") + [EOS], budget=50, text=TOOLS)
    assert (reply.reasoning, reply.text, reply.reasoning_tokens) == ("Look.\n", "", len(thought))
    assert [call[1:] for call in reply.calls] == [["find", '{"q": "a fox"}']] * 2
    assert (reply.finish.reason, reply.finish.reasoning_end) == ("tool_calls", "tool_call")


def test_a_call_cut_anywhere_ends_with_length_however_it_was_grouped():
    tokens = [*encode(CALL), EOS]
    for limit in range(1, len(tokens) + 1):
        replies = []
        for size in (1, 4, 100):
            stages = Stages()
            stages.claim(text=TOOLS, max_tokens=limit)
            for offset in range(0, limit, size):
                stages.row(offset, tokens[offset : offset + size])
                stages.restart()
            replies.append(stages.replies["a"])
        reply = replies[0]
        assert replies == [reply] * 3
        assert reply.finish.reason == ("tool_calls" if limit == len(tokens) else "length")
        assert reply.text == ""
    assert json.loads(reply.calls[0][2]) == {"q": "a fox"}


def test_a_call_cut_by_a_stop_id_is_not_complete():
    assert think(encode(CALL), prefill="", text=TOOLS, token_ids=encode(" fox")).finish.reason == "stop"


@pytest.mark.parametrize("stop", ["\n", "fox", "}", "</tool_call>"])
def test_stop_strings_apply_around_calls_but_not_inside_them(stop):
    reply = think(encode(f"So{CALL}\n{CALL}Done {stop} more"), prefill="", text=TOOLS, strings=[stop])
    assert [call[1:] for call in reply.calls] == [["find", '{"q": "a fox"}']] * 2
    assert (reply.text, reply.finish.matched) == ("SoDone ", stop)


def test_a_forced_call_has_no_content_and_no_stop_string():
    forced, tokens = TextParams(split_reasoning=True, parse_tools=True, calls_only=True), encode(f"\n{CALL}")
    whole = think([*tokens, EOS], prefill="", text=forced, strings=["\n"])
    assert (whole.calls[0][2], whole.finish.reason) == ('{"q": "a fox"}', "tool_calls")
    assert {think(tokens, prefill="", text=forced, token_ids=[token]).text for token in tokens} == {""}


@pytest.mark.parametrize(
    ("stop", "min_tokens", "length"), [(".", 0, 20), ("\n", 0, 20), ("</", 0, 10), ("</", 10, 20)]
)
def test_a_stop_id_in_the_forced_phrase_counts_only_in_its_natural_end(stop, min_tokens, length):
    assert len(think(on_budget(), token_ids=encode(stop), min_tokens=min_tokens).tokens) == length


def test_a_phrase_forced_on_request_is_not_stopped_or_blanked():
    stages = Stages(markers=markers_of())
    stages.claim("a", encode("<think>"), ThinkingParams(), CHAT, token_ids=encode("."))
    stages.row(0, [], Extras(close_thinking_at=3))
    reply = stages.stream([*markers_of().force, APPLE, *encode(".")])
    assert (reply.reasoning, reply.text, reply.finish.reason) == (" Time is up.\n", " apple", "stop")


def test_a_special_opener_reaches_the_parser_and_call_ids_differ_by_sample():
    vocab = sentencepiece()
    stages = Stages(vocab, tool_format="llama3_json")
    tokens = [*encode('ab<|python_tag|>{"name": "f", "parameters": {}}', vocab), EOS]
    for rid, text in [("a", TOOLS), ("b", TOOLS), ("c", CHAT)]:
        stages.claim(rid, text=text)
        stages.row(0, tokens, rid=rid)
    a, b, plain = stages.replies.values()
    assert (a.text, a.calls[0][1:], a.finish.reason) == ("ab", ["f", "{}"], "tool_calls")
    assert a.calls[0][0] != b.calls[0][0]
    assert plain.text == vocab.tokenizer.decode(tokens)


def test_a_full_table_refuses_new_samples_and_keeps_the_live_ones():
    stages = Stages()
    stages.detokenizer = Detokenizer(stages.vocab, stages.card, capacity=2)
    for rid in "abc":
        stages.claim(rid)
    for offset, token in enumerate([*encode("🦊"), EOS]):
        stages.rows(*((rid, offset, [token], None) for rid in "abc"))
    a, b, c = stages.replies.values()
    assert (a.text, b.text, c.text, c.finish.failure.status) == ("🦊", "🦊", "", 503)
    assert len(stages.detokenizer) == 0


def test_a_sample_whose_state_is_gone_ends_with_an_error():
    stages = Stages()
    stages.claim()
    stages.row(0, [APPLE])
    stages.detokenizer = Detokenizer(stages.vocab, stages.card)
    assert stages.row(1, [EOS]).finish.failure.code == "stream_lost"


def test_an_error_of_its_own_stops_the_executor():
    stages = Stages()
    stages.claim()
    stages.row(0, [APPLE])
    stages.detokenizer = Detokenizer(stages.vocab, stages.card)
    stages.row(1, [APPLE])
    (abort,) = stages.aborts
    stages.send(abort)
    assert (stages.control[-1].rids, len(stages.processor)) == (abort.rids, 0)


def test_a_missing_row_is_an_error():
    stages = Stages()
    stages.claim()
    stages.row(0, [APPLE])
    before = stages.detokenizer.snapshot()
    stages.row(1, [APPLE])
    stages.detokenizer.restore(before)
    assert stages.row(2, [EOS]).finish.failure.code == "bad_row"
