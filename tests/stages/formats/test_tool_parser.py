"""The parser of every format, on text."""

import json
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.stages.decoding.harness import join_calls
from tests.support.properties import tried
from tokenbus.stages.formats import FORMATS
from tokenbus.stages.formats.partial_json import MAX_HELD, MAX_REPAIR_LENGTH, MAX_REPAIR_MARKS
from tokenbus.stages.formats.tool_parser import ToolParser

JSON_FORMATS = ["hermes", "llama3_json", "deepseek_v3", "deepseek_v31", "mistral", "mistral_list", "harmony"]
TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}


def parse(name, *chunks, ending="turn", properties=None, **fields):
    """The parser goes through a snapshot after each chunk."""
    form, content, calls = FORMATS[name], "", []
    types = {"f": form.types({"parameters": properties})} if properties else {}
    parser = ToolParser(**{"repairs": True, "types": types} | fields)
    for index, chunk in enumerate(chunks, 1):
        parsed = parser.feed(form, chunk, ending if index == len(chunks) else None)
        parser = msgspec.msgpack.decode(msgspec.msgpack.encode(parser), type=ToolParser)
        content += parsed.content
        join_calls(calls, parsed.calls)
    assert len({call[0] for call in calls}) == len(calls)
    return content, [(name, arguments) for _, name, arguments in calls], parser.complete


def whole_calls(name, text, **options):
    content, calls, complete = parse(name, text, **options)
    assert parse(name, *text, **options) == (content, calls, complete)
    assert (content, complete) == ("", True), calls
    return [(function, json.loads(arguments)) for function, arguments in calls]


def with_arguments(name, text):
    form = FORMATS[name]
    return form.begin + form.call.replace("NAME", "f").replace("ARGUMENTS", text) + form.end


def chunked(data, text):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


SCRAPS = [*"{}[]\"'\\,:;é🦊\n <1", "<tool_call>", "name", "None", "```", "[TOOL_CALLS]", "</parameter", "<|"]
awkward = st.lists(st.sampled_from(SCRAPS)).map("".join)
keys = st.sampled_from(["a", "name", "b c", "x:y", "f[0]", "é"])
values = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.sampled_from([0.5, -1e-07]) | awkward,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize("name", FORMATS)
@tried(40)
@given(data=st.data(), arguments=st.dictionaries(keys, values), count=st.integers(1, 2))
def test_written_calls_are_read_back_in_any_chunks(name, data, arguments, count):
    schema = {"properties": {key: {"type": TYPE_NAMES.get(type(v), "null")} for key, v in arguments.items()}}
    calls = [("f", arguments), ("a.b-c", {})][:count]
    content, found, complete = parse(name, *chunked(data, FORMATS[name].write(calls)), properties=schema)
    assert (content, complete) == ("", True)
    assert repr([(function, json.loads(text)) for function, text in found]) == repr(calls)


@pytest.mark.parametrize("name", ["hermes", "llama3_json", "mistral_list"])
@tried(40)
@given(data=st.data(), arguments=st.dictionaries(awkward, values), indent=st.sampled_from([None, 1]))
def test_valid_json_is_passed_on_as_written_in_either_key_order(name, data, arguments, indent):
    form, text = FORMATS[name], json.dumps(arguments, indent=indent, ensure_ascii=bool(indent))
    members = data.draw(st.permutations(['"name": "f"', f'"parameters": {text}', '"id": 1']))
    call = f"{form.begin or form.opener}\n{{{', '.join(members)}}}\n{form.end or form.closer}"
    assert parse(name, *chunked(data, call)) == ("", [("f", text)], True)


@pytest.mark.parametrize("name", FORMATS)
@tried(80)
@given(data=st.data(), ending=st.sampled_from(["turn", "stop"]))
def test_any_text_parses_alike_in_any_chunks_and_only_json_is_a_whole_call(name, data, ending):
    form = FORMATS[name]
    call = form.write([("f", {"a": "b", "c": [1]})])
    starts = st.integers(0, len(call)).map(lambda end: call[:end])
    ends = st.integers(0, len(call)).map(lambda start: call[start:])
    text = "".join(data.draw(st.lists(starts | ends | st.sampled_from([*SCRAPS, *form.tags]), max_size=8)))
    options = {"ending": ending, "types": {data.draw(st.sampled_from("fg")): {}}}
    content, calls, complete = parse(name, text, **options)
    assert parse(name, *chunked(data, text), **options) == (content, calls, complete)
    assert calls or content == text or name == "harmony"
    assert not complete or all(isinstance(json.loads(arguments), dict) for _, arguments in calls)

    # The output processor finds the calls without repairs, and must find the same.
    bare, full = (ToolParser(repairs=each, types={"f": {"a": 1, "c": 64}}) for each in (False, True))
    assert [bare.covers(form, char) for char in text] == [full.covers(form, char) for char in text]


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_is_whole_only_once_its_arguments_are(name):
    arguments = {"a": "b c", "n": 12, "d": {"e": [True]}}
    text = FORMATS[name].write([("f", arguments)])
    for end in range(len(text)):
        _, calls, complete = parse(name, text[:end], ending="cut")
        assert not complete or json.loads(calls[0][1]) == arguments
        assert complete or not calls or not calls[0][1].endswith("}}")


@pytest.mark.parametrize("name", FORMATS)
def test_strings_and_lists_are_sent_as_they_come(name):
    form, schema = FORMATS[name], {"properties": {"a": {"type": ["string", "null"]}, "b": {"type": "array"}}}
    parser = ToolParser(repairs=True, types={"f": form.types({"parameters": schema})})
    text, sent = form.write([("f", {"a": "now here", "b": ["and there", 1]})]), ""
    for at, char in enumerate(text, 1):
        sent += "".join(call.arguments for call in parser.feed(form, char).calls)
        for words in ("now h", "and t"):
            assert (words in sent) == (words in text[:at])


def test_without_repairs_each_character_is_sent_at_once():
    parser, form, arguments = ToolParser(), FORMATS["hermes"], '{"q": [1, "a\\n"], "r": {}}'
    assert parser.feed(form, '<tool_call>{"name": "f"').calls[0].name == "f"
    parser.feed(form, ', "arguments": ')
    assert [parser.feed(form, char).calls[0].arguments for char in arguments] == list(arguments)


@pytest.mark.parametrize("name", JSON_FORMATS)
@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ('{"a": "one\ntwo\tthree\n"}', {"a": "one\ntwo\tthree\n"}),
        (r'{"a": "\d+ it\'s C:\users"}', {"a": r"\d+ it's C:\users"}),
        ('{"a": [1, 2,], "b": {"c": "d",},}', {"a": [1, 2], "b": {"c": "d"}}),
        ("""{'a': 'say "}"', 'b': 'it\\'s\\n'}""", {"a": 'say "}"', "b": "it's\n"}),
        ('{"a": True, "b": [None, False]}', {"a": True, "b": [None, False]}),
        ('{a: 1.50 , "b": "x" "c": 2}', {"a": 1.5, "b": "x", "c": 2}),
        ('{"a": "he said "no" to me", "b": 1}', {"a": 'he said "no" to me', "b": 1}),
        ('{"a": {"b": [1, "c"]', {"a": {"b": [1, "c"]}}),
        # Left to itself, json-repair would change each of these strings.
        (
            r'{"k": None, "a": "x\n", "b": "```json\n{}\n```\/"}',
            {"k": None, "a": "x\n", "b": "```json\n{}\n```/"},
        ),
    ],
)
def test_slightly_wrong_json_is_repaired(name, text, meant):
    assert whole_calls(name, with_arguments(name, text)) == [("f", meant)]


@pytest.mark.parametrize("name", JSON_FORMATS)
@pytest.mark.parametrize(
    "text",
    [
        '{"a": }',
        '{"a": 2*3}',
        '{"a": 1, "b"}',
        '{"a": [1, 2, ...]}',
        "{what now}",
        '{1: "a"}',
        '{"a": "never closed',
        '{"a": None, "b": ' + "[" * MAX_REPAIR_MARKS + "]" * MAX_REPAIR_MARKS + "}",
        '{"a": [None' + ",1" * MAX_REPAIR_LENGTH + "]}",
        '{"a": None, "b": "' + "x" * MAX_HELD + '"}',
    ],
    ids=lambda text: text[:20],
)
def test_what_cannot_be_read_is_kept_and_is_no_whole_call(name, text):
    form = FORMATS[name]
    _, calls, complete = parse(name, with_arguments(name, text) + form.between + form.write([("g", {})]))
    assert calls[0][1].startswith(text) and not complete


@pytest.mark.parametrize("name", JSON_FORMATS)
def test_a_missing_bracket_does_not_swallow_the_next_call(name):
    form = FORMATS[name]
    text = form.write([("f", {"a": [1]}), ("g", {})]).replace("[1]}", "[1]", 1)
    if name == "mistral_list":  # The call's own brace closes the arguments, and nothing else ends a call.
        text = text.replace("}, {", "}}, {")
    assert whole_calls(name, text) == [("f", {"a": [1]}), ("g", {})]


@pytest.mark.parametrize(
    ("text", "content", "calls", "complete"),
    [
        ('Look.\n<tool_call>{"name":"f"}</tool_call>\nDone. ', "Look.\nDone. ", [("f", "{}")], True),
        ('<<tool_call>{"id":1,"name":"f","arguments":null}', "<", [("f", "{}")], True),
        ('<tool_call>{"name":"f","arguments":"{\\"a\\":1}"}', "", [("f", '{"a":1}')], True),
        ('<tool_call>{"name":"f","arguments":""}', "", [("f", "{}")], True),
        ('<tool_call>{"name":"f","arguments":{"a":1}</tool_call>', "", [("f", '{"a":1}')], True),
        ('<tool_call>{"name":"f","arguments":{"a":1}}}</tool_call>', "", [("f", '{"a":1}')], True),
        ('<tool_call>{"name":"f","arguments":{"a":[1}</tool_call>ok', "ok", [("f", '{"a":[1]}')], True),
        ("<tool_call>{'name': 'f', arguments: {'a': 1}}", "", [("f", '{"a":1}')], True),
        ('<tool_call>{"name":"f","arguments":{"a":"b', "", [("f", '{"a":"b')], False),
        ('<tool_call>{"name":"f","city":"Oslo"}</tool_call>', "", [("f", '"city": "Oslo"')], False),
        ('<tool_call>{"name":"f","arguments":[1]}', "", [("f", '"arguments": [1]')], False),
        ('<tool_call>{"name":"f"}\n</tool_', "", [("f", "{}")], True),
        ('<tool_call>{"name":"f"} <tool_call> no', " <tool_call> no", [("f", "{}")], True),
    ],
)
def test_sloppy_and_cut_calls(text, content, calls, complete):
    assert parse("hermes", *text) == (content, calls, complete)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=a>x</parameter><parameter=b>1</parameter></function>",
        ),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=a>\nx\n<parameter=b>\n1\n</function>\n</tool_call>",
        ),
        ("qwen3_coder", '<tool_call>\n<function=f>\n{"a": "x", "b": 1}\n</function>\n</tool_call>'),
        (
            "glm47",
            "<tool_call>f\n<arg_key>a</arg_key> <arg_value>x</arg_value>"
            "<arg_key>b</arg_key><arg_value>1</arg_value>",
        ),
        ("qwen3_coder", "<function=f>\n<parameter=a>x</parameter><parameter=b>1</parameter>\n</tool_call>"),
        ("gemma4", '<|tool_call>call:f{a: "x", b: 1,}<tool_call|>'),
        ("gemma4", '<|tool_call>call:f{<|"|>a<|"|>:x,b:1<tool_call|>'),
        ("mistral", '[TOOL_CALLS]f[CALL_ID]abcDEF123[ARGS]{"a": "x", "b": 1}'),
        ("mistral", '[TOOL_CALLS]f[ARGS]"{\\"a\\": \\"x\\", \\"b\\": 1}"'),
        ("mistral_list", '[TOOL_CALLS] [{"name": "f", "arguments": {"a": "x", "b": 1}, "id": "abcDEF123"}]'),
        ("harmony", ' to=functions.f<|channel|>commentary json<|message|>{"a": "x", "b": 1}'),
        ("harmony", '<|channel|>analysis to=functions.f<|channel|>commentary<|message|>{"a": "x", "b": 1}'),
    ],
)
def test_other_spellings_of_a_call(name, text):
    assert whole_calls(name, text) == [("f", {"a": "x", "b": 1})]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "glm47"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "123", "123"),
        ({"type": "string"}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string"}, "\n  null </parameter> </arg_value>\n", "\n  null </parameter> </arg_value>\n"),
        ({"type": "string"}, "", ""),
        ({"type": "integer"}, " 123 ", 123),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "-1.5e3", -1500.0),
        ({"type": "boolean"}, "True", True),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "7", 7),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "7.5", "7.5"),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[1] is first", "[1] is first"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": 1}, "1", 1),
        ({"$ref": "#/$defs/zip"}, "10115", "10115"),
        ({"allOf": [{"$ref": "#/$defs/zip"}]}, "10115", "10115"),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({}, "007", "007"),
        ({}, "7", 7),
        ({}, '{"a": false}', {"a": False}),
        ({}, '"quoted"', '"quoted"'),
    ],
)
def test_the_schema_gives_a_value_its_type(name, schema, text, value):
    defined = {"$defs": {"zip": {"type": "string"}}}
    for parameters in ({"properties": {"a": schema}}, {"additionalProperties": schema}):
        calls = whole_calls(name, FORMATS[name].write([("f", {"a": text})]), properties=parameters | defined)
        assert repr(calls) == repr([("f", {"a": value})])


def branch(kind, *required, **properties):
    return {"properties": {"v": {"type": kind}, **properties}, "required": list(required)}


BY_TAG = [branch("string", "k", k={"const": "a"}), branch("integer", "k", k={"enum": ["b", True]})]
BY_KEY = [branch("integer", "id", id={}), branch("string") | {"additionalProperties": False}]


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "glm47"])
@pytest.mark.parametrize(
    ("branches", "arguments"),
    [
        (BY_TAG, {"k": "a", "v": "12"}),
        (BY_TAG, {"k": "b", "v": 12}),
        (BY_TAG, {"v": "12", "other": ["x"], "k": "a", "last": "y"}),
        (BY_TAG, {"v": 12, "k": True}),
        (BY_KEY, {"v": 12, "id": "x"}),
        (BY_KEY, {"v": "12"}),
    ],
)
def test_the_other_arguments_choose_the_branch_that_types_a_value(name, branches, arguments):
    calls = whole_calls(name, FORMATS[name].write([("f", arguments)]), properties={"oneOf": branches})
    assert repr(calls) == repr([("f", arguments)])


def test_a_call_that_is_cut_keeps_a_value_that_waited_for_its_type():
    text = "<tool_call>f<arg_key>v</arg_key><arg_value>12</arg_value><arg_key>w</arg_key><arg_value>so"
    calls = parse("glm47", text, ending="cut", properties={"oneOf": BY_TAG})[1]
    assert calls == [("f", '{"v": 12, "w": "so')]


@pytest.mark.parametrize("key", ["x", "s", "before"])
def test_a_key_that_cannot_come_next_is_part_of_an_unclosed_string(key):
    schema = {"properties": {each: {"type": "string"} for each in ("before", "s", "after")}}
    arguments = {"before": "a", "s": f"Example:\n<parameter={key}>\n1\n</parameter>\nend", "after": "b"}
    text = FORMATS["qwen3_coder"].write([("f", arguments)])
    for each in (text, text.replace("end\n</parameter>", "end")):
        assert whole_calls("qwen3_coder", each, properties=schema) == [("f", arguments)]


@pytest.mark.parametrize(("name", "value"), [("qwen3_coder", None), ("glm47", "None")])
def test_none_is_null_in_a_nullable_string_only_where_templates_write_it_so(name, value):
    schema = {"properties": {"a": {"type": ["string", "null"]}}}
    assert (
        whole_calls(name, FORMATS[name].write([("f", {"a": "None"})]), properties=schema)[0][1]["a"] == value
    )


@pytest.mark.parametrize("text", ["[1, 2*3]", "[1] or so"])
def test_a_tagged_value_that_cannot_be_read_spoils_its_call(text):
    call = FORMATS["glm47"].write([("f", {"a": text})])
    assert parse("glm47", call, properties={"properties": {"a": {"type": "array"}}})[1:] == (
        [("f", '{"a": ' + text.replace("] ", "]"))],
        False,
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Use <tool_call> tags, then </tool_call>."),
        ("hermes", '<tool_call>{"name": 3, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "\\ud800"}'),
        ("hermes", '<tool_call>\n{"name": "fi'),
        ("llama3_json", '{"name": "Ada", "age": 36}'),
        ("llama3_json", '{"name": "Ada"}'),
        ("llama3_json", 'Write {"name": "f", "parameters": {}}'),
        ("llama3_json", "<|python_tag|>print(1)"),
        ("qwen3_coder", "Use <tool_call> and <function=f> tags."),
        ("glm47", "Calls go in <tool_call> and </tool_call>, as in <tool_call>this one</tool_call>."),
        ("mistral", "After [TOOL_CALLS] comes a name, and then [ARGS]."),
        ("gemma4", '<|tool_call>call me <|"|>'),
    ],
)
def test_what_is_not_a_call_is_content(name, text):
    assert parse(name, *text) == (text, [], False)


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("<|channel|>final<|message|>Set to=5 if a < b. ", "Set to=5 if a < b. "),
        ("<|channel|>final <|constrain|>json<|message|>{}<|end|>", "{}"),
        (
            "<|channel|>commentary<|message|>A.<|end|><|start|>assistant<|channel|>final<|message|> B.",
            "A.\n\n B.",
        ),
        ("<|channel|>final Hi.", " Hi."),
        ("<|channel|>commentary to=functions.f<|message|>{}", ""),
    ],
)
def test_no_header_is_content(text, content):
    assert parse("harmony", *text, finds_calls=False) == (content, [], False)
    for end in range(1, len(text)):
        assert content.startswith(parse("harmony", text[:end], ending="cut", finds_calls=False)[0])


QUOTABLE = [name for name in FORMATS if name != "harmony"]


def written(name, function):
    return ("<|python_tag|>" if name == "llama3_json" else "") + FORMATS[name].write(
        [(function, {"a": "`b"})]
    )


@pytest.mark.parametrize("name", QUOTABLE)
@pytest.mark.parametrize(
    ("text", "function"),
    [
        ("Write `CALL` to call it.", "f"),
        ("Write ``CALL``", "f"),
        ("So:\n```xml\nCALL\nCALL\n```", "f"),
        ("So:\n~~~\nCALL\n~~~\n", "f"),
        ("Write CALL to call it.", "g"),
    ],
)
def test_a_quoted_call_is_content(name, text, function):
    text = text.replace("CALL", written(name, function))
    assert parse(name, text, types={"f": {}}) == parse(name, *text, types={"f": {}}) == (text, [], False)
    content, calls, complete = parse(name, f"{text}\n{written(name, 'f')} Done.", types={"f": {}})
    assert (content, [call[0] for call in calls], complete) == (text.rstrip() + " Done.", ["f"], True)


@pytest.mark.parametrize("name", QUOTABLE)
def test_a_quotation_that_is_cut_short_is_content(name):
    text = "Write `" + written(name, "f").partition("`b")[0]
    assert parse(name, text, ending="cut") == (text, [], False)


@pytest.mark.parametrize("name", QUOTABLE)
@pytest.mark.parametrize(
    ("text", "function"), [("", "g"), ("Sure.", "g"), ("It`s so.", "f"), ("```\na", "f")]
)
def test_a_call_that_ends_the_turn_is_no_quotation(name, text, function):
    content, calls, complete = parse(name, *text, *written(name, function), types={"f": {}})
    assert (content, complete) == (text, True)
    assert [(called, json.loads(arguments)) for called, arguments in calls] == [(function, {"a": "`b"})]


@pytest.mark.parametrize("name", [*JSON_FORMATS, "gemma4"])
def test_a_brace_too_many_is_dropped(name):
    assert whole_calls(name, with_arguments(name, '{"s": "a"}}')) == [("f", {"s": "a"})]


@pytest.mark.parametrize("name", [*JSON_FORMATS, "gemma4"])
def test_arguments_that_go_on_after_their_brace_are_no_whole_call(name):
    content, [(_, arguments)], complete = parse(name, *with_arguments(name, '{"s": "a"}, "n": 2}'))
    assert (content, arguments.replace(" ", ""), complete) == ("", '{"s":"a"},"n":2}', False)


@pytest.mark.parametrize("name", ["mistral", "harmony", "deepseek_v31"])
def test_a_second_object_is_no_whole_call(name):
    text = '{"s": "a"}{"s": "b"}'
    assert parse(name, *with_arguments(name, text)) == ("", [("f", text)], False)


def test_arguments_wait_for_their_name_only_so_long():
    text = '<tool_call>{"arguments": {"a": "' + "x" * MAX_HELD
    assert ToolParser().feed(FORMATS["hermes"], text).content == text


def test_only_the_first_call_is_kept_when_calls_are_not_parallel():
    text = '{"name": "f", "parameters": {}}; {"name": "g", "parameters": {"a'
    assert parse("llama3_json", text, parallel=False) == ("", [("f", "{}")], True)


@pytest.mark.parametrize("name", ["mistral", "mistral_list"])
def test_mistrals_ids_are_nine_letters_and_digits(name):
    form = FORMATS[name]
    ids = [call.id for call in ToolParser(digest="f" * 22).feed(form, form.write([("f", {})] * 70)).calls]
    assert len(set(ids)) == 70 and all(len(each) == 9 and each.isalnum() for each in ids)
