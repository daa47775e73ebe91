"""However a sample's tokens reach the output stages, its reply is the one that the oracle works out."""

from itertools import pairwise, permutations

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.stages.decoding.harness import EOS, Stages, logprobs_of, sentencepiece, smollm
from tests.stages.decoding.oracle import Case
from tests.support.properties import tried
from tokenbus.schemas.model import Markers
from tokenbus.schemas.outputs import Extras
from tokenbus.schemas.params import INT32_MAX, StopParams, TextParams, ThinkingParams

VOCABS = pytest.mark.parametrize("load", [smollm, sentencepiece])


def phrases(vocab):
    """Few enough that markers and stop strings meet often: words, characters byte by byte, and bad bytes."""
    words = [[vocab.tokenizer.token_to_id(word)] for word in ("a", "b", "ab", "<")]
    spaced = [[vocab.pieces.index(piece)] for piece in (b" a", b" ab", b"  ")]
    characters = [text.encode() for text in "\n é한🦊"] + [b"\xbf", b"\x80", b"\xf0\x9f", b"\xed\xa0"]
    return words + spaced, [[vocab.pieces.index(bytes([b])) for b in data] for data in characters] + [[1]]


def apart(markers):
    """They may overlap, but none lies within another."""
    texts = ["".join(map(chr, marker)) for marker in markers]
    return not any(one in other for one, other in permutations(texts, 2))


@st.composite
def cases(draw, load, thinking):
    words, others = phrases(load())
    markers = None
    if thinking:
        marker = st.lists(st.sampled_from([word[0] for word in words] + [1]), min_size=1, max_size=3).map(
            tuple
        )
        start, end, tool, closer = draw(st.lists(marker, min_size=4, max_size=4, unique=True).filter(apart))
        markers = Markers(
            start=start,
            end=end,
            force=(*draw(st.sampled_from([[], *others])), *end),
            tool=draw(st.sampled_from([tool, tool, ()])),
            tool_closer=draw(st.sampled_from([closer, closer, ()])),
            call_lead="a",
            channels=draw(st.booleans()),
        )
        call = (*tool, *words[0], *closer)
        others = [
            *others,
            *map(list, (start, start, start, end, end, tool, closer, call, call, call, call[:-1])),
        ]

    def tokens(least, most):
        drawn = draw(st.lists(st.sampled_from(words + others), min_size=least, max_size=most))
        return [token for phrase in drawn for token in phrase]

    prompt, wishes = tokens(1, 8), tokens(2, 12)
    if markers:
        prompt += draw(st.sampled_from([(), start]))
        wishes += draw(st.sampled_from([(), call, call + end]))
    wishes += draw(st.sampled_from([[], [EOS], [EOS]]))
    later = st.integers(len(prompt), len(prompt) + 12)
    params = ThinkingParams(
        scan_from=draw(st.just(0) | st.integers(0, len(prompt))),
        answer_from=draw(st.just(INT32_MAX) | st.integers(max(len(prompt) - 2, 0), len(prompt))),
        budget=draw(st.just(INT32_MAX) | st.integers(0, 8)),
        close_at=draw(st.just(INT32_MAX) | later),
    )
    stop = StopParams(
        max_tokens=max(len(wishes) - draw(st.sampled_from([0, 0, 1, 2])), 1),
        min_tokens=draw(st.integers(0, 6)),
        token_ids=draw(st.sampled_from([[], [], [], words[1], list(markers.force[:1]) if markers else []])),
        eos_token_ids=[EOS],
        strings=draw(st.lists(st.text("ab <\n한", min_size=1, max_size=4), max_size=3)),
    )
    is_chat = draw(st.sampled_from([True, True, False]))
    text = TextParams(
        split_reasoning=is_chat,
        parse_tools=thinking and is_chat and draw(st.sampled_from([True, True, False])),
        continues_message=draw(st.booleans()),
        skip_special_tokens=draw(st.booleans()),
        include_stop=draw(st.booleans()),
    )
    case = Case(load, markers, prompt, params if thinking else None, draw(st.none() | later), stop, text)
    sampled = []
    for wish in wishes:
        forced, *_ = case.forced(sampled)
        sampled.append(wish if forced is None else forced)
    return case, sampled


def begin(case):
    stages = Stages(case.vocab, case.markers, tool_format=None)
    stages.claim("a", case.prompt, case.thinking, case.text, **msgspec.structs.asdict(case.stop))
    return stages


def send(stages, case, sampled, start, stop):
    requested = case.requested_at is not None and len(case.prompt) + stop > case.requested_at
    tokens = sampled[start:stop]
    extras = Extras(logprobs=logprobs_of(tokens), close_thinking_at=case.requested_at if requested else None)
    return stages.row(start, tokens, extras)


@VOCABS
@pytest.mark.parametrize("thinking", [False, True])
@tried(150)
@given(data=st.data())
def test_streamed_equals_unstreamed_equals_the_oracle(load, thinking, data):
    case, sampled = data.draw(cases(load, thinking))
    whole = send(begin(case), case, sampled, 0, len(sampled))
    finish = whole.finish
    got = (whole.tokens, whole.reasoning, whole.text, whole.reasoning_tokens)
    assert (*got, finish.reason, finish.matched, finish.reasoning_end) == case.reply(sampled)
    assert [at.token.piece for at in whole.logprobs] == [case.vocab.pieces[token] for token in whole.tokens]

    stages = begin(case)
    cuts = data.draw(st.sets(st.integers(0, len(sampled))))
    for start, stop in pairwise(sorted({0, len(sampled), *cuts})):
        overlap, mishap = data.draw(st.tuples(st.integers(0, 3), st.integers(0, 3)))
        send(stages, case, sampled, max(start - overlap, 0), stop)
        if mishap == 1:
            stages.restart()
        elif mishap == 2:
            send(stages, case, sampled, start, stop)
        elif mishap == 3:
            for judged in stages.judged:
                stages.detokenize(judged)
    assert stages.replies["a"] == whole
    assert len(stages.processor) == len(stages.detokenizer) == 0


@VOCABS
@tried(80)
@given(data=st.data(), skip=st.booleans())
def test_any_tokens_decode_as_in_one_shot(load, data, skip):
    vocab = load()
    size = len(vocab.pieces)
    tokens = data.draw(st.lists(st.integers(0, size - 1) | st.integers(0, 270), min_size=1, max_size=60))
    stages = Stages(vocab)
    text = TextParams(split_reasoning=True, skip_special_tokens=skip)
    stages.claim(text=text, max_tokens=len(tokens), eos_token_ids=[])
    assert stages.stream(tokens).text == vocab.tokenizer.decode(tokens, skip)


@VOCABS
@pytest.mark.parametrize("unit", [b"\xbf", b"\xf0\x9f", "🦊".encode(), b" ", b"<", None])
def test_state_does_not_grow_with_the_output(load, unit):
    vocab = load()
    tokens = ([vocab.pieces.index(bytes([byte])) for byte in unit] if unit else [1]) * 1000
    stages = Stages(vocab)
    text = TextParams(split_reasoning=True, parse_tools=True)
    stages.claim(text=text, max_tokens=9000, strings=["  x", "🦊x"])
    stages.stream(tokens, size=50)
    assert max(len(stages.processor.snapshot()), len(stages.detokenizer.snapshot())) < 1000
    assert stages.row(len(tokens), [EOS]).text == vocab.tokenizer.decode(tokens)
