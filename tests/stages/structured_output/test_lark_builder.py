"""The rules for a schema's values, against jsonschema_rs and three toy syntaxes."""

import itertools
import json
import random
import re
import sys

import jsonschema_rs
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from llguidance import LLTokenizer, TokenizerWrapper

from tokenbus.stages.structured_output.guidance import GrammarError, check, start_matcher
from tokenbus.stages.structured_output.json_schema import prepare
from tokenbus.stages.structured_output.lark_builder import STRING_FORMATS, LarkBuilder, Syntax
from tokenbus.stages.structured_output.schema import SchemaError

TAGS = ["<q>", "</v>"]
EOS = 256 + len(TAGS)
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


class Bytes:
    """A token for each byte, and one for each tag, unless tags are `text`."""

    bos_token_id, eos_token_id = None, EOS

    def __init__(self, tags="text"):
        self.tags = {} if tags == "text" else {tag: 256 + index for index, tag in enumerate(TAGS)}
        self.tokens = [bytes([byte]) for byte in range(256)] + [tag.encode() for tag in [*TAGS, "<eos>"]]
        self.special_token_ids = [EOS] if tags == "added" else [256, 257, EOS]
        self.tokenizer = LLTokenizer(TokenizerWrapper(self))

    def __call__(self, text):
        return list(text)

    def spell(self, tag):
        return f"<[{self.tags[tag]}]>" if tag in self.tags else json.dumps(tag)

    def ids(self, text):
        pieces = re.split(f"({'|'.join(TAGS)})", text)
        return [t for each in pieces for t in ([self.tags[each]] if each in self.tags else each.encode())]


def as_json(rules, schema):
    return rules.value(schema)


def as_bare(rules, schema):
    return rules.value(schema, Syntax(quote="<q>", bare_key=r"\w+"))


def as_tags(rules, schema):
    def member(key, value):
        return f'"<v " {key} ">" {rules.raw(value, "</v>", python_literals=True)}'

    return rules.members(schema, member, '";"', syntax=Syntax(bare_key=r"\w+"))


def bare(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{bare(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(bare, value))}]"
    return f"<q>{value}<q>" if isinstance(value, str) else json.dumps(value)


def tagged(value):
    return ";".join(f"<v {k}>{v if isinstance(v, str) else json.dumps(v)}</v>" for k, v in value.items())


SYNTAXES = [(as_json, json.dumps), (as_bare, bare), (as_tags, tagged)]


class Grammar:
    def __init__(self, schema, build=as_json, strict=True, tags="text"):
        self.vocab = Bytes(tags)
        rules = LarkBuilder(self.vocab.spell)
        start = build(rules, prepare(schema, strict))
        self.matcher = start_matcher(self.vocab.tokenizer, f"start: {start}\n{rules.lark()}")

    def accepts(self, text):
        matcher = self.matcher.deep_copy()
        for token in self.vocab.ids(text):
            if token not in allowed(matcher):
                return False
            matcher.consume_token(token)
        return EOS in allowed(matcher)

    def matching(self, texts):
        return [text for text in texts if self.accepts(text)]

    def sample(self, rng):
        """A random text of the grammar, or None if it runs long. A dead end is an error."""
        matcher, text = self.matcher.deep_copy(), b""
        for _ in range(200):
            tokens = allowed(matcher)
            liked = [token for token in tokens if token == EOS or token in b'abc012"[]{},:']
            if (token := rng.choice(liked if liked and rng.random() < 0.9 else tokens)) == EOS:
                return text.decode()
            matcher.consume_token(token)
            text += bytes([token])
        return None


def allowed(matcher):
    mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    check(matcher)
    return np.flatnonzero(mask).tolist()


def record(required=(), **properties):
    closed = {"required": list(required), "additionalProperties": False}
    return {"type": "object", "properties": properties} | closed


@pytest.mark.parametrize(("build", "write"), SYNTAXES)
def test_members_come_in_any_order_and_only_once(build, write):
    grammar = Grammar(record(["id"], end=INTEGER, start=INTEGER, id=STRING), build)
    values = {"end": 2, "start": 1, "id": "x"}
    for count in range(4):
        for keys in itertools.permutations(values, count):
            assert grammar.accepts(write({key: values[key] for key in keys})) == ("id" in keys)
    assert not grammar.accepts(write(values).replace("start", "end"))


@pytest.mark.parametrize(("build", "write"), SYNTAXES)
def test_an_unlisted_key_cannot_pass_for_a_listed_one(build, write):
    grammar = Grammar({"type": "object", "properties": {"a": INTEGER}}, build)
    assert grammar.accepts(write({"ab": [True], "a": 1, "b": "x"}))
    assert not grammar.accepts(write({"b": 1, "a": "x"}))
    assert not grammar.accepts(r'{"\u0061": "x"}')


@pytest.mark.parametrize(("build", "write"), SYNTAXES)
def test_references_and_recursion_work_from_any_depth(build, write):
    tree = record(["n"], kids={"type": "array", "items": {"$ref": "#/$defs/tree"}}, n=INTEGER)
    grammar = Grammar(
        record(top={"$ref": "#/$defs/tree"}, me={"$ref": "#"}) | {"$defs": {"tree": tree}}, build
    )
    assert grammar.accepts(write({"me": {"me": {}}, "top": {"n": 1, "kids": [{"kids": [], "n": 2}]}}))
    assert not grammar.accepts(write({"top": {"n": 1, "kids": [{"kids": []}]}}))


def test_required_properties_keep_their_order_except_in_a_union():
    answer = record(["why", "what"], why=STRING, what=record(b=INTEGER, a=INTEGER))
    texts = ['{"why": "", "what": {"a": 1, "b": 2}}', '{"what": {}, "why": ""}']
    assert Grammar(answer).matching(texts) == texts[:1]
    assert Grammar({"anyOf": [answer, record(["what"], what=STRING)]}).matching(texts) == texts


@pytest.mark.parametrize(("build", "write"), SYNTAXES)
@pytest.mark.parametrize("required", [0, 3, 100])
def test_hundreds_of_properties_lose_nothing(build, write, required):
    keys = [f"k{index}" for index in range(300)]
    grammar = Grammar(record(keys[:required], **{key: {"const": key} for key in keys}), build)
    assert grammar.accepts(write({key: key for key in [*keys[:99:-7], *keys[:required]]}))
    assert grammar.accepts(write({key: key for key in keys[1:100]})) == (not required)


def test_thousands_of_unlisted_keys_stay_within_the_parser_s_limits():
    matcher = Grammar({"properties": {"a": INTEGER}}).matcher
    assert matcher.consume_tokens(
        list(json.dumps(dict.fromkeys(map(str, range(2500)), 0) | {"a": 1}).encode())
    )
    assert EOS in allowed(matcher)


@pytest.mark.parametrize("tags", ["text", "added", "special"])
@pytest.mark.parametrize(("build", "write"), SYNTAXES[1:])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (STRING, ["", 'a "b"\\\n<q </v 🦊', "<"], ["a<q>b</v>c"]),
        ({"enum": ["a", "ab", 1]}, ["a", "ab", 1], ["", "b", 2]),
        ({"const": 'a"'}, ['a"'], ["a"]),
        (STRING | {"minLength": 1, "maxLength": 2}, ["a", "🦊\n"], ["", "abc"]),
        (STRING | {"minLength": 1, "maxLength": 100_000}, ["a b"], ["", "a<q>b</v>c"]),
        (STRING | {"pattern": r"^a|\d/$"}, ["ax", "x1/"], ["xa", "1/x"]),
        (STRING | {"pattern": "(^a$)|(^[|b]$)"}, ["a", "|"], ["ab"]),
        ({"type": ["string", "null"], "format": "date"}, ["2024-02-29", None], ["2024-02-30"]),
        ({"type": "array", "items": {"type": "number", "maximum": 2}}, [[], [1.5, 2]], [[3], "x"]),
    ],
)
def test_raw_strings_are_held_to_their_schema(build, write, tags, schema, good, bad):
    grammar = Grammar(record(a=schema, b=INTEGER), build, tags=tags)
    assert [each for each in good + bad if grammar.accepts(write({"a": each, "b": 1}))] == good


def test_a_panic_is_reported_without_its_backtrace():
    with pytest.raises(GrammarError, match=r"^panic: [^\n]+$"):
        start_matcher(Bytes().tokenizer, "start: PAIRS <[256]>\nPAIRS: /(ab)+/ & /.{0,3}/")


def test_a_raw_value_may_be_a_python_literal():
    grammar = Grammar(record(a={"enum": [True, None]}), as_tags)
    texts = [f"<v a>{word}</v>" for word in ("True", "true", "None", "False")]
    assert grammar.matching(texts) == texts[:3]


@pytest.mark.parametrize("name", STRING_FORMATS)
def test_raw_strings_have_the_formats_that_json_has(name):
    texts = [
        "2024-12-31",
        "2024-04-31",
        "23:59:01Z",
        "2024-01-02T03:04:05.6+01:00",
        "P1DT2H",
        "P",
        "a.b@c.de",
    ]
    texts += [
        "c.de",
        "10.0.0.255",
        "::1",
        "1::2::3",
        "123e4567-e89b-12d3-a456-426614174000",
        "a://b/c?d#e",
        "a b",
    ]
    schema = STRING | {"format": name}
    valid = list(filter(jsonschema_rs.validator_for(schema, validate_formats=True).is_valid, texts))
    grammar = Grammar(schema, as_bare)
    assert valid and [text for text in texts if grammar.accepts(bare(text))] == valid


KEYS = st.sampled_from("abc")
VALUES = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 2, 1.5, "", "a", "ab"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner),
    max_leaves=5,
)
LEAVES = st.sampled_from(
    [
        *({"type": kind} for kind in ("null", "boolean", "integer", "number", "string")),
        {},
        {"type": ["integer", "string"], "minimum": 1, "maxLength": 1},
        {"type": "string", "pattern": "^a"},
        {"type": "number", "exclusiveMaximum": 2},
    ]
) | st.fixed_dictionaries({"enum": st.lists(VALUES, min_size=1, max_size=3)})


def compound(inner):
    counts, some = st.integers(0, 2), st.lists(inner, min_size=1, max_size=3)
    loose = inner | st.just(False) | st.just({"anyOf": [{"type": "null"}, {"$ref": "#"}]})
    members = {
        "required": st.lists(KEYS, unique=True),
        "additionalProperties": loose,
        "patternProperties": st.fixed_dictionaries({"^a": inner}),
        "minProperties": st.integers(0, 1),
        "maxProperties": counts,
        "anyOf": some,
    }
    items = {"items": loose, "prefixItems": some, "minItems": counts, "maxItems": counts}
    properties = st.dictionaries(KEYS, inner | st.just(False))
    return (
        st.fixed_dictionaries({"type": st.just("object"), "properties": properties}, optional=members)
        | st.fixed_dictionaries({"type": st.just("array")}, optional=items)
        | st.dictionaries(st.sampled_from(["anyOf", "allOf", "oneOf"]), some, min_size=1, max_size=1)
    )


def orders(value):
    """`value` with the keys of its objects in every order."""
    if isinstance(value, list):
        return map(list, itertools.product(*map(orders, value)))
    if isinstance(value, dict):
        return (
            dict(zip(keys, values, strict=True))
            for keys in itertools.permutations(value)
            for values in itertools.product(*(orders(value[key]) for key in keys))
        )
    return [value]


@settings(max_examples=100, deadline=None, suppress_health_check=list(HealthCheck))
@given(compound(st.recursive(LEAVES, compound, max_leaves=4)), st.lists(VALUES, max_size=8), st.integers())
def test_a_strict_grammar_accepts_exactly_the_valid_values(schema, values, seed):
    is_valid = jsonschema_rs.validator_for(schema).is_valid
    try:
        grammar, bare_grammar = Grammar(schema), Grammar(schema, as_bare)
    except (SchemaError, GrammarError) as error:
        assert "oneOf" in str(error) or not any(map(is_valid, values)), error
        return
    rng = random.Random(seed)
    for text in filter(None, (grammar.sample(rng) for _ in range(5))):
        assert is_valid(json.loads(text, parse_float=finite)), text
        if re.fullmatch(r'("[abc]+"|\d(?![\d.eE])|[^"\d])*', text):  # Both syntaxes can write it.
            values.append(json.loads(text))
    for value in values:
        shuffled = list(itertools.islice(orders(value), 200))
        assert any(grammar.accepts(json.dumps(each)) for each in shuffled) == is_valid(value), value
        assert all(bare_grammar.accepts(bare(each)) == is_valid(value) for each in shuffled[:6]), value


def finite(number):
    """JSON has no largest number, but the validator refuses the infinity that Python makes of a huge one."""
    return max(-sys.float_info.max, min(float(number), sys.float_info.max))
