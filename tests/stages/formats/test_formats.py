import json
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from tests.properties import tried
from tests.stages.text.harness import EOS, encode, join_calls, smollm
from tokenbus.stages.formats import FORMATS, detect
from tokenbus.stages.formats.parser import MAX_HELD, CallParser


def parse(name, *chunks, parallel=True):
    parser, content, calls = CallParser(id_prefix="call_", parallel=parallel), "", []
    for index, chunk in enumerate(chunks, 1):
        parsed = parser.feed(FORMATS[name], chunk, last=index == len(chunks))
        content += parsed.content
        join_calls(calls, parsed.calls)
    assert len({call[0] for call in calls}) == len(calls)
    return content, [(name, arguments) for _, name, arguments in calls], parser.complete


def chunked(data, text):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    return [text[start:stop] for start, stop in pairwise([0, *cuts, len(text)])]


awkward = st.lists(st.sampled_from([*'{}[]"\\,:é\n', "</tool_call>", "<tool_call>", "name"])).map("".join)
values = st.recursive(
    st.none() | st.integers(-9, 9) | awkward,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(awkward, inner, max_size=2),
    max_leaves=4,
)


@pytest.mark.parametrize("name", FORMATS)
@tried(60)
@given(data=st.data(), indent=st.sampled_from([None, 1]))
def test_calls_are_read_back_in_either_key_order_and_any_chunks(name, data, indent):
    form, objects = FORMATS[name], []
    calls = data.draw(
        st.lists(st.tuples(st.sampled_from(["f", "a.b"]), st.dictionaries(awkward, values)), max_size=3)
    )
    for function, arguments in calls:
        members = data.draw(st.permutations([("name", function), (form.arguments_key, arguments)]))
        opener = data.draw(st.sampled_from([form.opener, ""])) if form.opener_optional else form.opener
        objects.append(f"{opener}\n{json.dumps(dict(members), indent=indent)}\n{form.closer}")
    content, found, complete = parse(name, *chunked(data, f"{form.separator}\n".join(objects)))
    assert (content, complete) == ("", bool(calls))
    assert [(function, json.loads(arguments)) for function, arguments in found] == calls


@pytest.mark.parametrize("name", FORMATS)
@tried(120)
@given(data=st.data())
def test_any_text_parses_alike_in_any_chunks_and_is_kept_if_it_has_no_call(name, data):
    form = FORMATS[name]
    heads = [form.opener + "{", form.opener + '{"name": "f"', '{"name": "f", "arguments": {']
    scraps = [*'{}[]":,; \n<1x\\', '"name"', '"f"', '"arguments":', form.opener, form.closer, *heads]
    text = "".join(data.draw(st.lists(st.sampled_from(scraps), max_size=25)))
    whole = parse(name, text)
    assert parse(name, *chunked(data, text)) == whole
    assert whole[1] or whole[0] == text


@pytest.mark.parametrize(
    ("text", "content", "calls", "complete"),
    [
        ('Look.\n<tool_call>{"name":"f"}</tool_call>\nDone. ', "Look.\nDone. ", [("f", "{}")], True),
        ('<<tool_call>{"id":1,"name":"f","arguments":null}', "<", [("f", "{}")], True),
        ('<tool_call>{"name":"f","arguments":"{\\"a\\":1}"}', "", [("f", '{"a":1}')], True),
        ('<tool_call>{"name":"f","arguments":{"a":1}</tool_call>', "", [("f", '{"a":1}')], True),
        ('<tool_call>{"name":"f","arguments":{"a":[1}</tool_call>ok', "ok", [("f", '{"a":[1}')], False),
        ('<tool_call>{"name":"f","arguments":{"a":"b', "", [("f", '{"a":"b')], False),
        ('<tool_call>{"name":"f"}\n</tool_', "", [("f", "{}")], True),
        ('<tool_call>{"name":"f"} <tool_call> no', " <tool_call> no", [("f", "{}")], True),
    ],
)
def test_sloppy_and_cut_calls(text, content, calls, complete):
    assert parse("hermes", *text) == (content, calls, complete)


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
    ],
)
def test_what_is_not_a_call_is_content(name, text):
    assert parse(name, *text) == (text, [], False)


def test_arguments_wait_for_their_name_only_so_long():
    text = '<tool_call>{"arguments": {"a": "' + "x" * MAX_HELD
    assert CallParser(id_prefix="call_").feed(FORMATS["hermes"], text).content == text


def test_arguments_are_sent_as_they_come():
    parser, form = CallParser(id_prefix="call_"), FORMATS["hermes"]
    chunks = ['<tool_call>{"name": "f"', ', "arguments": {"q', '": 1', "}}"]
    assert [parser.feed(form, chunk).calls[0].arguments for chunk in chunks] == ["", '{"q', '": 1', "}"]


def test_only_the_first_call_is_kept_when_calls_are_not_parallel():
    text = '{"name": "f", "parameters": {}}; {"name": "g", "parameters": {"a'
    assert parse("llama3_json", text, parallel=False) == ("", [("f", "{}")], True)


@cache
def grammar_tokenizer():
    return LLTokenizer(smollm().tokenizer.to_str(), eos_token=EOS)


@pytest.mark.parametrize(
    ("name", "template", "between"),
    [
        ("hermes", '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>', "\n"),
        ("llama3_json", '{{"name": "{}", "parameters": {}}}', "; "),
    ],
)
def test_a_forced_call_must_fit_its_function(name, template, between):
    schema = {
        "properties": {"q": {"$ref": "#/$defs/q"}},
        "required": ["q"],
        "$defs": {"q": {"type": "string"}},
    }
    functions = [{"name": "find", "parameters": schema}, {"name": "finish"}]

    def allows(text, parallel=False):
        grammar = LLMatcher.grammar_from_lark(FORMATS[name].grammar(functions, parallel, json.dumps))
        matcher = LLMatcher(grammar_tokenizer(), grammar, log_level=0)
        return matcher.consume_tokens(encode(text)) and matcher.is_accepting()

    find, finish = template.format("find", '{"q": "x"}'), template.format("finish", "{}")
    assert allows(find) and allows("\n\n" + finish) and allows(find + between + finish, parallel=True)
    wrong = [("find", "{}"), ("find", '{"q": 1}'), ("finish", '{"q": "x"}'), ("other", "{}")]
    assert not any(
        map(allows, ["Hello", find + between + finish, *(template.format(*call) for call in wrong)])
    )


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ('<tool_call>\n{"name": {{ call.name }}', "hermes"),
        ("<|start_header_id|>assistant {{ '\"parameters\": ' }}", "llama3_json"),
        ("<tool_call>\n<function={{ call.name }}>", None),
        ("<|start_header_id|>{{ message.role }}", None),
    ],
)
def test_the_template_shows_the_format(template, name):
    assert detect(template) == name
