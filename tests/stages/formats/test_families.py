"""Each family from its template to its reply: detection, and both output stages."""

import json
from functools import cache

import pytest

from tests.check_templates import CALLS, TOOLS, check_parsing, reply_to
from tests.stages.formats.families import TEMPLATES, serve
from tests.stages.formats.test_tool_parser import whole_calls
from tests.stages.tokenizer.models import PLAIN, chat
from tests.stages.tokenizer.rendering import check_rendering
from tests.stages.tokenizer.test_structured_output import output
from tokenbus.stages.formats import FORMATS, choose
from tokenbus.stages.formats.deepseek import CALLS as DEEPSEEK_CALLS
from tokenbus.stages.formats.deepseek import SEP

ANALYSIS, NEXT = FORMATS["harmony"].thinking[:2]
FINAL = "<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def says(tmp_path_factory):
    family = cache(lambda name: serve(tmp_path_factory.mktemp(name), TEMPLATES[name]))

    def reply(name, text, tools=(), **options):
        """`text` may be a list, whose later items are spelled with ordinary tokens."""
        served, (first, *spelled) = family(name), [text] if isinstance(text, str) else text
        ids = served.ids(first) + [token for char in "".join(spelled) for token in served.ids(char)]
        job = served.job(chat("Hi", tools=list(tools)), **options)
        return reply_to(served, job, [*ids, served.card.eos_token_ids[0]])

    return reply


@pytest.mark.parametrize("name", FORMATS)
def test_a_turn_as_its_template_writes_it_is_parsed_back(tmp_path, name):
    assert choose(None, TEMPLATES[name]) == name
    thinks = name not in ("llama3_json", "mistral_list")
    assert (thinks, True, 2) in check_parsing(TEMPLATES[name], tmp_path, divisions=2)
    check_rendering(TEMPLATES[name])


@pytest.mark.parametrize(
    ("template", "name"),
    [
        (PLAIN, "hermes"),
        ("Put calls within <tool_call></tool_call> tags.", "hermes"),
        ("{{ '<tool_call>\\n' }}{{ call.function | tojson }}</tool_call>", "hermes"),
        ('{{- "<tool_call>\\n{\\"name\\": " }}</tool_call>', "hermes"),
        ('{{ tools | tojson }}<tool_call><invoke name="{{ c.name }}"></invoke></tool_call>', None),
        ("<tool_call>{{ c.name }}\n```json\n{{ c.arguments | tojson }}\n```</tool_call>", None),
        ("<tool_call>\n<function={{ c.name }}>{{ c.arguments | tojson }}</function></tool_call>", None),
        ("<tool_calls><tool_call>{{ c.name }}<tool_sep><arg_key>k</arg_key></tool_call></tool_calls>", None),
        ("<seed:tool_call><function=f><parameter=k>v</parameter></function></seed:tool_call>", None),
        (f"{{# no longer {DEEPSEEK_CALLS}{SEP} #}}<\uff5cDSML\uff5cfunction_calls>", None),
        ("{{ tools }}<|start_header_id|>{{ message.role }}", None),
    ],
)
def test_a_format_is_not_taken_for_one_that_looks_like_it(template, name):
    assert choose(None, template) == name


@pytest.mark.parametrize(
    ("flag", "template", "name"),
    [
        ("qwen25", "gemma4", "hermes"),
        ("llama3", "hermes", "llama3_json"),
        ("qwen3_xml", "hermes", "qwen3_coder"),
        ("deepseekv3", "hermes", "deepseek_v3"),
        ("deepseekv31", "hermes", "deepseek_v31"),
        ("openai", "hermes", "harmony"),
        ("gpt-oss", "hermes", "harmony"),
        ("glm47", "hermes", "glm47"),
        ("glm45", "glm47", "glm47"),
        ("glm", "glm45", "glm45"),
        ("mistral", "hermes", "mistral"),
        ("mistral", "mistral_list", "mistral_list"),
    ],
)
def test_other_servers_names_are_accepted(flag, template, name):
    assert choose(flag, TEMPLATES[template]) == name


@pytest.mark.parametrize(("name", "model_type"), [("qwen3_coder", "qwen3_5"), ("gemma4", "gemma4")])
def test_transformers_reads_the_same_calls(name, model_type):
    parsing = pytest.importorskip("transformers.utils.chat_parsing")
    known = getattr(pytest.importorskip("transformers.cli.serving.utils"), "_RESPONSE_TEMPLATE_FALLBACKS", {})
    if not (templates := [template for types, template in known.items() if model_type in types]):
        pytest.skip("this version of transformers has no response template for the family")
    text = FORMATS[name].write(CALLS[:1])
    theirs = parsing.parse_response(text, templates[0], prefix="", tools=TOOLS)["tool_calls"][0]["function"]
    types = {CALLS[0][0]: FORMATS[name].types(TOOLS[0]["function"])}
    assert whole_calls(name, text, types=types) == [(theirs["name"], theirs["arguments"])]


@pytest.mark.parametrize("name", FORMATS)
def test_only_a_format_without_types_sends_them_with_its_jobs(tmp_path, name):
    types = serve(tmp_path, TEMPLATES[name]).job(chat("Hi", tools=TOOLS)).text.tool_types
    assert any(types.values()) == (name in ("qwen3_coder", "glm45", "glm47")) and len(json.dumps(types)) < 200


@pytest.mark.parametrize(
    ("prompt", "kind", "drops"),
    [(chat("Hi"), None, True), (chat("Hi"), "json_object", True), (chat("Hi"), "regex", False)],
)
def test_layout_is_kept_where_a_format_may_dictate_it(tmp_path, prompt, kind, drops):
    job = serve(tmp_path, TEMPLATES["hermes"]).job(prompt, output_format=kind and output(kind, "a"))
    assert job.text.drops_layout == drops


@pytest.mark.parametrize("tools", [(), TOOLS], ids=["plain", "tools"])
@pytest.mark.parametrize("stop", ["final", "<", "|>", " ", "assistant", "to", ">Fig", ".<"])
def test_no_stop_string_matches_a_header(says, stop, tools):
    preamble = f"<|channel|>commentary<|message|>Fig.{NEXT}"
    text = f"{ANALYSIS}Hm.{NEXT}{preamble}<|channel|>final <|constrain|>json<|message|>Fig,{stop}!"
    reply = says("harmony", text, tools, stop=[stop])
    assert (reply.reasoning, reply.text, reply.finish.matched) == ("Hm.", "Fig.\n\nFig,", stop)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("stop", [" ", "days", '"'])
def test_no_stop_string_matches_inside_a_call(says, name, stop):
    opener = "<|python_tag|>" if name == "llama3_json" else ""
    reply = says(name, opener + FORMATS[name].write(CALLS), TOOLS, stop=[stop])
    assert [(function, json.loads(arguments)) for _, function, arguments in reply.calls] == CALLS


def test_harmony_may_think_again_after_a_preamble(says):
    call = ' to=functions.get_weather<|channel|>commentary json<|message|>{"days": 1}<|call|>'
    text = f"{ANALYSIS}A.{NEXT}<|channel|>commentary<|message|>Wait.{NEXT}{ANALYSIS}B.{NEXT}{call}"
    reply = says("harmony", text, TOOLS, stop=["to"])
    assert (reply.reasoning, reply.text, reply.finish.reason) == ("A.B.", "Wait.", "tool_calls")
    assert reply.calls[0][1:] == ["get_weather", '{"days": 1}']


@pytest.mark.parametrize(
    ("name", "tag"), [("gemma4", '<|"|>'), ("mistral", "[ARGS]"), ("glm47", "<arg_key>")]
)
def test_a_special_tag_outside_a_call_is_hidden_but_its_spelling_is_text(says, name, tag):
    assert says(name, [f"a{tag}b ", tag], TOOLS).text == f"ab {tag}"


@pytest.mark.parametrize("name", ["gemma4", "qwen3_coder", "mistral", "deepseek_v31"])
def test_a_call_that_ends_the_thinking_counts(says, name):
    reply = says(name, f"{FORMATS[name].thinking.start}Hm.{FORMATS[name].write(CALLS)}", TOOLS)
    assert (reply.reasoning, reply.text, reply.finish.reason) == ("Hm.", "", "tool_calls")
    assert [(function, json.loads(arguments)) for _, function, arguments in reply.calls] == CALLS


@pytest.mark.parametrize("name", ["gemma4", "mistral", "glm47", "deepseek_v31"])
@pytest.mark.parametrize("tools", [(), TOOLS], ids=["plain", "tools"])
def test_special_markers_in_an_answer_are_text(says, name, tools):
    form = FORMATS[name]
    start, end, _ = form.thinking
    text = f"Strip `{start}`, `{end}` and `{form.opener}` first."
    assert says(name, f"{start}Hm.{end}{text}", tools).text == text
    if tools:
        reply = says(name, f"{start}Hm.{end}{form.write([('get_weather', {'city': text})])}", tools)
        assert json.loads(reply.calls[0][2]) == {"city": text}


@pytest.mark.parametrize("name", ["gemma4", "mistral", "hermes"])
@pytest.mark.parametrize(("rest", "text"), [(" \nEND\nFig.", "Fig."), ("\n  Fig.", "  Fig."), (" ", " ")])
def test_white_space_before_a_second_end_marker_is_dropped(says, name, rest, text):
    start, end, _ = FORMATS[name].thinking
    assert says(name, f"{start}Hm.{end}{rest.replace('END', end)}").text == text


def test_a_function_that_was_not_offered_is_called_only_at_the_end_of_a_turn(says):
    call = FORMATS["mistral"].write([("g", {})])
    assert says("mistral", call, TOOLS).calls[0][1:] == ["g", "{}"]
    reply = says("mistral", f"Write {call} for that.", TOOLS)
    assert (reply.text, reply.calls, reply.finish.reason) == (f"Write {call} for that.", [], "stop")


@pytest.mark.parametrize(
    ("header", "tools"),
    [
        ("analysis to=python code", ()),
        ("analysis to=browser.search code", TOOLS),
        ("commentary to=functions.get_weather <|constrain|>json", ()),
    ],
)
def test_a_message_to_a_tool_that_cannot_be_called_is_reasoning(says, header, tools):
    text = f"{ANALYSIS}Hm.{NEXT}<|channel|>{header}<|message|>f(1){NEXT}{FINAL}Fig."
    reply = says("harmony", text, tools, stop=["1"])
    assert (reply.reasoning, reply.text, reply.calls) == ("Hm.\n\nf(1)", "Fig.", [])


def test_a_missing_brace_is_supplied_only_if_the_model_ended_the_call(says):
    text, bang = '[TOOL_CALLS]get_weather[ARGS]{"days": 1', 0
    ended, stopped = says("mistral", text, TOOLS), says("mistral", text + "!0}", TOOLS, stop_token_ids=[bang])
    assert (ended.calls[0][2], ended.finish.reason) == ('{"days":1}', "tool_calls")
    assert (stopped.calls[0][2], stopped.finish.reason) == ('{"days": 1', "stop")
