import json
from unittest.mock import Mock

import pytest

from tests.stages.tokenizer import models as m
from tests.stages.tokenizer.models import chat, tool
from tokenbus.schemas.requests import OutputFormat
from tokenbus.stages.structured_output import cache
from tokenbus.stages.structured_output.guidance import grammar_tokenizer, start_matcher
from tokenbus.stages.tokenizer import structured_output

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
TOOLS = [tool("check", FLAG), tool("ping")]
CHECK = '<tool_call>\n{"name": "check", "arguments": {"ok": true}}\n</tool_call>'
PING = '<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>'


def output(kind, source=""):
    return OutputFormat(
        kind=kind, source=source if isinstance(source, str) else json.dumps(source), param="field"
    )


def matching(served, texts, prompt=None, **options):
    """Those of `texts` that are whole answers under the request's grammar."""
    grammar = served.job(prompt or chat("Hi"), **options).sampling.grammar
    start = start_matcher(grammar_tokenizer(served.vocab, served.card), grammar)

    def matches(ids):
        matcher = start.deep_copy()
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    return [text for text in texts if matches(served.ids(text))]


@pytest.mark.parametrize(
    ("kind", "source", "good", "bad"),
    [
        ("json_object", "", ["{}", '{"a": [1, 2],"b":null}'], ["[]", "{", '{"a":  1}', "{\n}", "{} ", " {}"]),
        ("json_schema", FLAG, ['{"ok":true}'], ["{}", '{"ok": 1}']),
        ("json_schema", FLAG | {"x-guidance": {"whitespace_flexible": True}}, [], ['{\n"ok":true}']),
        ("regex", r"\d{2}/a+", ["12/aa"], ["1/a", "١٢/a"]),
        ("choice", ["a", 'b"\n', "a🦊"], ["a", 'b"\n', "a🦊"], ["", "b"]),
        ("grammar", 'start: "(" start? ")"', ["(())"], ["(()"]),
        ("grammar", 'root ::= "x" [0-9]+', ["x12"], ["x"]),
    ],
)
def test_each_format_becomes_a_grammar_for_exactly_its_texts(small, kind, source, good, bad):
    assert matching(small(), good + bad, output_format=output(kind, source)) == good


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("format", {"type": "string", "format": "path"}),
        ("not", {"not": {}}),
    ],
)
def test_only_a_strict_format_is_refused_for_what_cannot_be_enforced(small, keyword, schema):
    served, source = small(), json.dumps(FLAG | {"properties": FLAG["properties"] | {"a": schema}})
    lax = OutputFormat(kind="json_schema", source=source, param="field", strict=False)
    assert matching(served, ['{"ok":true}', '{"ok":1}'], output_format=lax) == ['{"ok":true}']
    assert f"`{keyword}`" in served.refusal(chat("Hi"), output_format=output("json_schema", source)).message


def test_a_strict_format_takes_a_record_and_properties_in_any_order(small):
    number = {"type": "integer"}
    schema = {"properties": {"end": number, "start": number}, "propertyNames": {"type": "string"}}
    texts = ['{"start": 1, "end": 2}', '{"end": 2, "start": 1}', '{"end": 2, "end": 1}']
    assert matching(small(), texts, output_format=output("json_schema", schema)) == texts[:2]


def test_a_format_too_large_for_any_order_is_served_in_its_own(small):
    pairs = [{"properties": {f"a{index}": True, "b": True}} for index in range(2500)]
    schema = {"properties": {f"k{i}": each for i, each in enumerate(pairs)}}
    schema["required"] = list(schema["properties"])
    assert small().job(chat("Hi"), output_format=output("json_schema", schema)).sampling.grammar


def rule_chain(length):
    return "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(length)) + f'r{length}: "b"'


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("json_schema", "{"),
        ("json_schema", "[]"),
        ("json_schema", {"type": "thing"}),
        ("json_schema", {"type": "array", "uniqueItems": True}),
        ("json_schema", {"$ref": "#"}),
        ("json_schema", {"$ref": "elsewhere.json"}),
        pytest.param("json_schema", '{"items":' * 5000 + "{}" + "}" * 5000, id="deep"),
        ("regex", "(a"),
        ("regex", "[a&&b]"),
        ("choice", []),
        ("choice", [1]),
        ("grammar", "start: missing"),
        ("grammar", 'root ::= "a'),
        ("grammar", ""),
        pytest.param("grammar", rule_chain(20_000), id="long"),
    ],
)
def test_an_invalid_grammar_is_refused_by_its_field(small, kind, source):
    assert small().refusal(chat("Hi"), output_format=output(kind, source)).param == "field"


def test_the_longest_chain_of_rules_does_not_overflow_the_stack(small):
    text = "a" * 9900 + "b"
    assert matching(small(), [text], output_format=output("grammar", rule_chain(9900))) == [text]


def test_a_character_that_the_model_lacks_is_refused(smol):
    assert "no token" in smol.refusal(chat("Hi"), output_format=output("choice", ["\x04"])).message


@pytest.mark.parametrize(
    ("fields", "good"),
    [
        ({}, [CHECK, PING, f"{CHECK}\n{PING}"]),
        ({"parallel_tool_calls": False}, [CHECK, PING]),
        ({"tool_name": "ping"}, [PING]),
    ],
)
@pytest.mark.parametrize("tags", ["text", "added", "special"])
def test_forced_calls_follow_tool_choice(tmp_path, tags, fields, good):
    served = m.Served(m.write_model(tmp_path, **({} if tags == "text" else {tags: m.CALL_TOKENS})))
    texts = [
        CHECK,
        PING,
        f"{CHECK}\n{PING}",
        "Hi",
        CHECK.replace("true", "1"),
        CHECK.replace("true", " true"),
    ]
    assert matching(served, texts, chat("Hi", tools=TOOLS, tool_choice="required", **fields)) == good


@pytest.mark.parametrize(
    ("choice", "good"), [("auto", ['{"ok":true}', PING]), ("none", ['{"ok":true}']), ("required", [PING])]
)
def test_tools_together_with_a_format(small, choice, good):
    prompt, schema = chat("Hi", tools=TOOLS, tool_choice=choice), output("json_schema", FLAG)
    assert matching(small(), ['{"ok":true}', PING, "Hi"], prompt, output_format=schema) == good


@pytest.mark.parametrize("schema", [{"type": "object"}, {"properties": {"name": {"type": "string"}}}])
def test_a_json_answer_may_begin_like_a_bare_call(small, schema):
    call = '{"name": "ping", "parameters": {}}'
    good = ['{"name":"Ann"}', '{"name": "ping"}', '{"name": "ping", "age": 3}', '{"n": 1}', f"{call}; {call}"]
    prompt, answer = chat("Hi", tools=TOOLS), output("json_schema", schema)
    assert matching(small(m.LLAMA3), [*good, "{} {}"], prompt, output_format=answer) == good


def test_auto_alone_leaves_the_answer_free(small):
    assert small().job(chat("Hi", tools=TOOLS)).sampling.grammar is None


@pytest.mark.parametrize("tags", ["text", "added", "special"])
def test_auto_holds_a_strict_function_to_its_schema_amid_free_text(tmp_path, tags):
    served = m.Served(m.write_model(tmp_path, **({} if tags == "text" else {tags: m.CALL_TOKENS})))
    good = ["", "Hi <b> 🦊\n<tool_", CHECK, f"So:\n{CHECK}\n{PING} Done.", PING.replace("{}", '{"a": 1}')]
    bad = [f"So {CHECK.replace('true', '1')}", f"{PING}{CHECK.replace('check', 'other')}", "<tool_call>"]
    prompt = chat("Hi", tools=[tool("check", FLAG, strict=True), tool("ping")])
    assert matching(served, good + bad, prompt) == good


@pytest.mark.parametrize(("kind", "most"), [("integer", 2**63), ("number", 1.7e308)])
def test_the_bounds_of_machine_types_are_accepted(small, kind, most):
    bounded = {"type": kind, "minimum": -most, "maximum": most - 1}
    schema = {"properties": {"enum": bounded}, "additionalProperties": False}
    good, served = ['{"enum":-12}', f'{{"enum":{2**62}}}'], small()
    assert matching(served, [*good, '{"enum":"a"}'], output_format=output("json_schema", schema)) == good
    assert served.job(chat("Hi", tools=[tool("f", schema)], tool_choice="required")).sampling.grammar


def test_only_a_strict_function_is_refused_for_what_cannot_be_enforced(small):
    schema = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}
    served = small()
    assert served.job(chat("Hi", tools=[tool("f", schema)], tool_choice="required")).sampling.grammar
    strict = chat("Hi", tools=[tool("f", schema, strict=True)], tool_choice="required")
    assert served.refusal(strict).param == "tools"


def test_tools_in_an_unknown_format_are_refused(small):
    served = small(m.PLAIN + '{% if tools %}<tool_call><invoke name="f"></invoke></tool_call>{% endif %}')
    refusal = served.refusal(chat("Hi", tools=TOOLS))
    assert refusal.param == "tools" and "--" not in refusal.message
    assert served.job(chat("Hi", tools=TOOLS, tool_choice="none"))


@pytest.mark.parametrize("choice", ["auto", "none", "required"])
def test_only_a_forced_call_rules_out_content(small, choice):
    assert small().job(chat("Hi", tools=TOOLS, tool_choice=choice)).text.calls_only == (choice == "required")


@pytest.mark.parametrize(
    "form", [output("json_schema", FLAG), output("regex", "(")], ids=["valid", "invalid"]
)
def test_a_format_is_compiled_once_for_each_tenant_and_is_slow_only_then(small, monkeypatch, form):
    monkeypatch.setattr(structured_output, "start_matcher", compiles := Mock(wraps=start_matcher))
    served = small()
    assert not served.stage.is_slow(served.request(chat("Hi")))
    for count, tenant in enumerate("ab", 1):
        request = served.request(chat("Hi"), chat("Ho"), output_format=form, tenant=tenant)
        assert served.stage.is_slow(request)
        assert served.stage.handle(request) == served.stage.handle(request)
        assert (compiles.call_count, served.stage.is_slow(request)) == (count, False)


def test_the_least_recently_used_grammars_are_forgotten():
    grammars = cache.GrammarCache()
    for key in (b"a", b"b", b"c"):
        grammars.put(key, key, cache.MAX_CHARACTERS // 2)
        grammars.get(b"a")
    assert [grammars.get(key) for key in (b"a", b"b", b"c")] == [b"a", None, b"c"]
