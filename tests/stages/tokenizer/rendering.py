"""Checks of how a chat template renders, which take the template's text and raise AssertionError.

`check_rendering` runs them all. The oracle is transformers' `apply_chat_template`.
"""

import copy
import functools
import json
import re

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from tokenbus.schemas.requests import ChatPrompt
from tokenbus.stages.formats import FORMATS, detect
from tokenbus.stages.tokenizer.chat_template import ChatRenderer

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
WORD = re.compile(r"zq[a-z]+")
"""The words that a prompt must have. Reasoning has none, since templates drop it by design."""


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def function(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


def call(name, arguments, number):
    return function(name, arguments=arguments) | {"id": f"call{number:05}"}


def result(content, number):
    return says("tool", content, tool_call_id=f"call{number:05}")


def schema(**properties):
    described = {name: {"type": kind, "description": "Any."} for name, kind in properties.items()}
    return {"type": "object", "properties": described, "required": list(properties)}


TOOLS = [
    function("zqweather", description="Tells the zqforecast.", parameters=schema(city="string")),
    function("zqclock", description="Tells the zqhour.", parameters=schema(offset="integer", zone="string")),
]
SYSTEM, USER, AGAIN = (
    says("system", "Be zqbrief."),
    says("user", "A zqquestion?"),
    says("user", "And zqthen?"),
)
ANSWER = says("assistant", "The zqanswer.", reasoning_content="Both are in.")
WEATHER = call("zqweather", '{"city": "zqoslo é"}', 1)
CLOCK = call("zqclock", '{"offset": 2, "zone": "zqzone"}', 2)
SUNNY, NOON = result("zqsunny", 1), result("zqnoon", 2)
THOUGHT = "I should look it up."
ONE = says("assistant", None, reasoning_content=THOUGHT, tool_calls=[WEATHER])
BOTH = ONE | {"tool_calls": [WEATHER, CLOCK]}

USUAL = {
    "a question": [USER],
    "two turns": [SYSTEM, USER, ANSWER, AGAIN],
    "one call": [SYSTEM, USER, ONE, SUNNY],
    "two calls": [SYSTEM, USER, BOTH, SUNNY, NOON],
    "two calls and more turns": [SYSTEM, USER, BOTH, SUNNY, NOON, ANSWER, AGAIN],
    "calls in turn": [USER, ONE, SUNNY, ONE | {"tool_calls": [CLOCK]}, NOON],
    "text beside a call": [USER, says("assistant", "I zqlook.", tool_calls=[WEATHER]), SUNNY],
    "two user messages": [USER, AGAIN],
    "a late system message": [SYSTEM, USER, ANSWER, says("system", "Be zqkind."), AGAIN],
}
ODD = {
    "a greeting": [SYSTEM, ANSWER, USER],
    "text and reasoning beside calls": [USER, BOTH | {"content": "I zqlook."}, SUNNY, NOON],
    "several system messages": [SYSTEM, says("developer", "Be zqkind."), says("system", "zqLast"), USER],
    "a late developer message": [USER, ANSWER, says("developer", "Be zqkind."), AGAIN],
    "a system message last": [USER, BOTH, SUNNY, NOON, SYSTEM],
    "a system message alone": [SYSTEM],
    "two assistant messages": [USER, ANSWER, says("assistant", "zqmore"), AGAIN],
    "an empty answer": [USER, says("assistant", None), AGAIN],
    "the user after results": [USER, BOTH, SUNNY, NOON, AGAIN],
    "the user between results": [USER, BOTH, SUNNY, AGAIN, NOON],
    "a call with no result": [USER, BOTH, NOON, AGAIN],
    "a result with no call": [USER, ANSWER, SUNNY, AGAIN],
    "a history cut at a result": [SYSTEM, SUNNY, ANSWER, USER],
    "a history cut at a call": [SYSTEM, ONE, SUNNY],
    "cut-off arguments": [USER, ONE | {"tool_calls": [call("zqweather", '{"city": "zqosl', 1)]}, SUNNY],
    "arguments in a list": [USER, ONE | {"tool_calls": [call("zqweather", '["zqoslo"]', 1)]}, SUNNY],
    "long ids": [
        USER,
        ONE | {"tool_calls": [WEATHER | {"id": "call_0123456789abcdef"}]},
        SUNNY | {"tool_call_id": "call_0123456789abcdef"},
    ],
    "no ids": [USER, ONE | {"tool_calls": [function("zqclock", arguments="")]}, says("tool", "zqnoon")],
    "the function role": [USER, ANSWER, says("function", "zqsunny", name="weather")],
}
ODD_TOOLS = [
    [function("zqbare")],
    [function("zqnull", description=None, parameters=None)],
    [function("zqnamed", parameters={"properties": {"type": {"type": "string", "description": "zqkind"}}})],
    [function("zqenum", parameters={"properties": {"zqlevel": {"enum": [1, 2], "default": 1}}})],
]


@functools.cache
def _served(template):
    return ChatRenderer({"default": template}, TOKENS, FORMATS.get(detect(template)), None)


def render(template, messages, tools=(), **fields):
    return _served(template).render(ChatPrompt(messages=messages, tools=list(tools), **fields))


def reference(template, messages, tools=()):
    """What transformers renders, or None if the template fails."""
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **TOKENS)
    messages = copy.deepcopy(messages)
    for message in messages:
        message["content"] = message["content"] or ""
        if reasoning := message.get("reasoning_content"):
            message |= {"reasoning": reasoning, "thinking": reasoning}
            if "block['thinking']" in template:  # Mistral's
                text = {"type": "text", "text": message["content"]}
                message["content"] = [{"type": "thinking", "thinking": reasoning}, text]
        for one in message.get("tool_calls", ()):
            one["function"]["arguments"] = json.loads(one["function"]["arguments"])
    try:
        return tokenizer.apply_chat_template(
            messages, list(tools) or None, chat_template=template, add_generation_prompt=True, tokenize=False
        )
    except Exception:
        return None


def missing(text, messages, tools):
    return {word for word in WORD.findall(json.dumps([messages, tools])) if word not in text}


def check_equals_transformers(template):
    """Wherever the template shows a whole conversation by itself. Returns how many of them it does."""
    compared = 0
    for name, messages in USUAL.items():
        for tools in (TOOLS, []):
            expected = reference(template, messages, tools)
            if expected is not None and not missing(expected, messages, tools):
                if "zqlook" in expected.partition("zqsunny")[2]:  # It shows the text after the call's result.
                    continue
                compared += 1
                ours = render(template, messages, tools)
                assert ours == expected, f"{name}: {ours!r} is not {expected!r}"
    return compared


def check_nothing_is_missing(template):
    cases = [(name, messages, tools) for name, messages in (USUAL | ODD).items() for tools in (TOOLS, [])]
    for name, messages, tools in cases + [("odd tools", [USER], tools) for tools in ODD_TOOLS]:
        before = copy.deepcopy([messages, tools])
        try:
            text = render(template, messages, tools)
        except Exception as error:
            raise AssertionError(f"{name}: {error!r}") from error
        assert not (lost := missing(text, messages, tools)), f"{name}: {lost} not in {text!r}"
        assert [messages, tools] == before, f"{name}: the request was changed"


def check_results_follow_their_calls(template):
    text = render(template, [USER, BOTH, NOON, SUNNY], TOOLS)
    assert text.index("zqoslo") < text.index("zqsunny") < text.index("zqnoon"), text
    assert text.index("zqzone") < text.index("zqnoon"), text


def check_text_beside_calls_changes_nothing_after_them(template):
    """So the model's turn is as open after the results as it is without the text."""
    bare = ONE | {"reasoning_content": None}
    ending = render(template, [USER, bare, SUNNY], TOOLS).partition("zqsunny")[2]
    for spoken in ([bare | {"content": "I zqlook."}], [says("assistant", "I zqlook."), bare]):
        before, _, after = render(template, [USER, *spoken, SUNNY], TOOLS).partition("zqsunny")
        assert "zqlook" in before and after == ending, before + after


def check_mentions_of_markers_are_kept(template):
    start, end, channels = FORMATS[detect(template) or "hermes"].thinking
    for text in () if channels else (f"Use {start} then {end} to close.", f"Close with `{end}`."):
        assert text in (rendered := render(template, [USER, says("assistant", text), AGAIN])), rendered


def check_the_turn_holds_no_history(template):
    """And that it holds all of the generation prompt."""
    for name, messages in (USUAL | ODD).items():
        chat = ChatPrompt(messages=messages, tools=TOOLS)
        text = render(template, messages, TOOLS)
        start = _served(template).turn_start(chat, text)
        assert not WORD.search(text[start:]), f"{name}: {text[start:]!r}"
        history = render(template, messages, TOOLS, add_generation_prompt=False)
        if messages[-1]["role"] in ("user", "tool") and text.startswith(history):
            assert start <= len(history), f"{name}: {text[start:]!r}"


def check_rendering(template):
    check_equals_transformers(template)
    check_nothing_is_missing(template)
    check_results_follow_their_calls(template)
    check_text_beside_calls_changes_nothing_after_them(template)
    check_mentions_of_markers_are_kept(template)
    check_the_turn_holds_no_history(template)
