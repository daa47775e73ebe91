"""The grammars of calls in every family, as the tokenizer builds them."""

import json
import random
from functools import cache

import jsonschema_rs
import numpy as np
import pytest

from tests.stages.formats.families import TEMPLATES, serve
from tests.stages.formats.test_tool_parser import parse, whole_calls
from tests.stages.tokenizer.models import chat, tool
from tests.stages.tokenizer.test_structured_output import FLAG, matching, output
from tests.support.servers import THOROUGH
from tokenbus.stages.formats import FORMATS
from tokenbus.stages.structured_output.guidance import check as check_matcher
from tokenbus.stages.structured_output.guidance import grammar_tokenizer, start_matcher

FINAL = "<|channel|>final<|message|>"
CHECK, PING = ("check", {"ok": True}), ("ping", {})
TOOLS = [tool("check", FLAG), tool("ping")]
RICH = {
    "properties": {
        "text": {"type": "string", "maxLength": 12},
        "count": {"type": "integer", "minimum": 0, "maximum": 99},
        "maybe": {"type": ["string", "null"], "maxLength": 5},
        "level": {"enum": ["one", "true", 2]},
        "x:y": {"type": "boolean"},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}, "maxItems": 2},
    },
    "required": ["text"],
    "additionalProperties": False,
    "$defs": {
        "row": {"properties": {"a[0]": {"type": "string"}}, "additionalProperties": {"type": "integer"}}
    },
}


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return cache(lambda name, special=True: serve(tmp_path_factory.mktemp(name), TEMPLATES[name], special))


every_family = pytest.mark.parametrize("name", FORMATS)
either_tags = pytest.mark.parametrize("special", [True, False], ids=["special", "added"])


def written(name, *calls):
    return FORMATS[name].write(calls)


@every_family
@either_tags
def test_a_forced_call_must_fit_its_function(family, name, special):
    check, ping, both = written(name, CHECK), written(name, PING), written(name, CHECK, PING)
    wrong = [("check", {}), ("check", {"ok": 1}), ("ping", {"ok": True}), ("other", {})]
    texts = [check, ping, both, "Hello", check + "Hello", *(written(name, call) for call in wrong)]

    def allowed(**fields):
        return matching(
            family(name, special), texts, chat("Hi", tools=TOOLS, tool_choice="required", **fields)
        )

    assert allowed() == [check, ping, both]
    assert allowed(parallel_tool_calls=False) == [check, ping]
    assert allowed(tool_name="ping") == [ping]


def closed(**properties):
    return {"properties": properties, "required": list(properties), "additionalProperties": False}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
ODD_KEYS = dict.fromkeys(["my key", "og:title", "filter[name]", "Doe, Jo", "it's", "a" * 100], "x")
TAGGED = {"oneOf": [closed(k={"const": "a"}, v=STRING), closed(k={"const": "b"}, v=INTEGER)]}
CORRECT_CALLS = [
    (closed(x=STRING), {"x": "a <parameter=b> c"}),
    (closed(x=STRING | {"minLength": 1, "maxLength": 100_000}), {"x": "a < b\né"}),
    (closed(x=STRING | {"format": "uri", "maxLength": 2083}), {"x": "https://a.b/c"}),
    (closed(x=STRING | {"pattern": "^([0-9a-f]{2})+$", "maxLength": 5}), {"x": "c0de"}),
    (closed(x={"enum": ["a", "abc"], "maxLength": 2}), {"x": "a"}),
    (closed(x={"enum": ["1", 2]}), {"x": "1"}),
    (closed(x={"additionalProperties": INTEGER}), {"x": dict.fromkeys(ODD_KEYS, 1)}),
    ({"additionalProperties": STRING}, ODD_KEYS),
    ({"patternProperties": {"^x-": STRING, "_id$": INTEGER}}, {"x-a": "b", "c_id": 1}),
    (TAGGED, {"k": "a", "v": "12"}),
    (TAGGED, {"k": "b", "v": 12}),
]


@every_family
@either_tags
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_every_mask_on_the_way_allows_a_correct_call(family, name, special, choice):
    """Only computing a mask forces tokens and spends the lexer's fuel. To consume a token does neither."""
    served = family(name, special)
    tokenizer = grammar_tokenizer(served.vocab, served.card)
    for schema, arguments in CORRECT_CALLS:
        job = served.job(chat("Hi", tools=[tool("f", schema, strict=True)], tool_choice=choice))
        text = written(name, ("f", arguments))
        assert whole_calls(name, text, types=job.text.tool_types) == [("f", arguments)]
        if job.sampling.grammar is not None:
            matcher = start_matcher(tokenizer, job.sampling.grammar)
            for token in [*served.ids(text), served.card.eos_token_ids[0]]:
                mask = matcher.compute_bitmask()
                check_matcher(matcher)
                assert mask[token // 8] >> token % 8 & 1 and matcher.consume_token(token), text


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "glm47"])
def test_a_unions_tag_comes_before_the_values_that_it_gives_a_type(family, name):
    texts = [written(name, ("f", each)) for each in ({"k": "b", "v": 12}, {"v": 12, "k": "a"})]
    prompt = chat("Hi", tools=[tool("f", TAGGED)], tool_choice="required")
    assert matching(family(name), texts, prompt) == texts[:1]


@every_family
def test_optional_arguments_may_come_in_any_order(family, name):
    schema = {"properties": {"end": {"type": "string"}, "start": {"type": "string"}}}
    orders = [{"start": "May", "end": "June"}, {"end": "June", "start": "May"}]
    texts = [written(name, ("trip", arguments)) for arguments in orders]
    assert (
        matching(family(name), texts, chat("Hi", tools=[tool("trip", schema)], tool_choice="required"))
        == texts
    )


@every_family
def test_a_pattern_that_cannot_be_enforced_is_skipped_unless_the_function_is_strict(family, name):
    schema = {"properties": {"to": {"type": "string", "pattern": r"^(?!\.)[a-z.]+@x$"}}, "required": ["to"]}
    good, bad = written(name, ("mail", {"to": "a@x"})), written(name, ("mail", {}))
    served = family(name)
    assert matching(
        served, [good, bad], chat("Hi", tools=[tool("mail", schema)], tool_choice="required")
    ) == [good]
    refusal = served.refusal(chat("Hi", tools=[tool("mail", schema, strict=True)], tool_choice="required"))
    assert refusal.param == "tools" and "`mail`" in refusal.message and "pattern" in refusal.message


@pytest.mark.parametrize("name", [name for name in FORMATS if name != "llama3_json"])
@either_tags
def test_a_strict_function_is_held_to_its_schema_amid_free_text(family, name, special):
    words, preamble = "So <b> 🦊\n", "So:\n"
    if name == "harmony":
        words, preamble = FINAL + words, "<|channel|>commentary<|message|>So:<|end|><|start|>assistant"
    good = [words, written(name, CHECK), preamble + written(name, CHECK, ("ping", {"a": 1}))]
    bad = [preamble + written(name, ("check", {"ok": 1})), written(name, PING, ("other", {}))]
    if name == "qwen3_coder":
        bad.append(bad[0].replace("<tool_call>", ""))
    prompt = chat("Hi", tools=[tool("check", FLAG, strict=True), tool("ping")])
    assert matching(family(name, special), good + bad, prompt) == good


@every_family
def test_auto_with_a_format_allows_either_and_names_the_tokens_that_begin_only_a_call(family, name):
    served, prompt, schema = family(name), chat("Hi", tools=TOOLS), output("json_schema", FLAG)
    call, answer = written(name, PING), '{"ok":true}'
    if name == "harmony":
        good, bad, starts = [call, FINAL + answer], [answer, FINAL + "Hi"], served.ids(" ")
    else:
        good, bad = [call, answer, f"\n{call}", f"\n\n{answer}"], ["Hi", f"\n\n\n{answer}", f"\n\n\n{call}"]
        starts = served.ids("\n" + FORMATS[name].opener)
    assert matching(served, good + bad, prompt, output_format=schema) == good
    assert served.job(prompt, output_format=schema).sampling.call_starts == starts


def test_a_format_is_the_text_of_harmonys_final_message(family):
    served, choice, texts = family("harmony"), output("choice", ["yes"]), ["yes", FINAL + "yes"]
    assert matching(served, texts, output_format=choice) == [FINAL + "yes"]
    begun = chat("Hi", {"role": "assistant", "content": "Well, "}, continue_final_message=True)
    assert matching(served, texts, begun, output_format=choice) == ["yes"]


@every_family
def test_a_name_that_the_format_cannot_spell_is_refused(family, name):
    prompt = chat("Hi", tools=[tool("get <it>")], tool_choice="required")
    if name in ("hermes", "llama3_json", "mistral_list"):
        assert matching(family(name), [written(name, ("get <it>", {}))], prompt)
    else:
        assert "get <it>" in family(name).refusal(prompt).message


@every_family
def test_an_agents_hundred_tools_fit_one_grammar(family, name):
    properties = {f"key_{index}": {"type": kind} for index, kind in enumerate(["string", "integer"] * 3)}
    tools = [tool(f"f{index}", {"properties": properties | {f"own_{index}": {}}}) for index in range(100)]
    texts = [written(name, ("f99", {"key_1": 1, "key_2": "a"}))]
    assert matching(family(name), texts, chat("Hi", tools=tools, tool_choice="required")) == texts


@every_family
@either_tags
def test_the_parser_reads_back_whatever_the_grammar_allows(family, name, special):
    """Random walks, which lean to punctuation and to the format's own tags."""
    served, form, rng = family(name, special), FORMATS[name], random.Random(0)
    schemas = {"f": RICH, "free": {"type": "object"}}
    job = served.job(chat("Hi", tools=[tool(*each) for each in schemas.items()], tool_choice="required"))
    start = start_matcher(grammar_tokenizer(served.vocab, served.card), job.sampling.grammar)
    scraps = [
        *form.tags,
        *"\"'\\{}[],:<>\n 1a",
        "null",
        "None",
        "</function>\n",
        "\n<parameter=a>",
        "\n</parameter>\n",
    ]
    scraps = [served.ids(scrap) for scrap in [*scraps, form.write([("f", {"text": "a"})])]]
    finished = 0
    for _ in range(15 * THOROUGH):
        matcher, tokens = start.deep_copy(), []
        while (
            len(tokens) < 600
            and not (matcher.is_accepting() and rng.random() < 0.7)
            and not matcher.is_stopped()
        ):
            if rng.random() < 0.2:
                mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
                allowed = set(np.flatnonzero(mask).tolist()) - set(served.card.eos_token_ids)
                step = rng.sample(sorted(allowed), min(1, len(allowed)))
            else:
                step = rng.choice(scraps)
            tokens += step[: matcher.try_consume_tokens(step)]
        assert not matcher.is_error(), (matcher.get_error(), served.text(tokens))
        if matcher.is_accepting():
            finished += 1
            content, calls, complete = parse(name, served.text(tokens), types=job.text.tool_types)
            assert (content, complete) == ("", True), served.text(tokens)
            for function, arguments in calls:
                assert jsonschema_rs.is_valid(schemas[function], json.loads(arguments)), served.text(tokens)
    assert finished >= 5
