import json

import pytest
from transformers import AutoTokenizer

from tests.stages.tokenizer import models as m
from tests.stages.tokenizer.models import assistant, chat, tool
from tokenbus.schemas.control import output_spec
from tokenbus.schemas.params import INT32_MAX
from tokenbus.schemas.reasoning_parser import ReasoningParser
from tokenbus.schemas.requests import TextPrompt
from tokenbus.schemas.thinking import Rule

SYSTEM = {"role": "system", "content": "Be brief."}
RESULT = {"role": "tool", "content": "sunny"}
TOOLS = [tool("find", {"type": "object"})]


def called(arguments):
    return assistant(
        "", tool_calls=[{"type": "function", "function": {"name": "find", "arguments": arguments}}]
    )


def is_thinking(served, prompt, **options):
    spec = output_spec(served.job(prompt, **options), served.card)
    return ReasoningParser.after_prompt(Rule(served.card.markers, served.vocab.pieces), spec).scan.is_open


@pytest.mark.parametrize("model", ["smol", "smol3"])
def test_ids_equal_those_of_transformers(request, model):
    served = request.getfixturevalue(model)
    reference = AutoTokenizer.from_pretrained(served.folder)
    prompts = [
        chat("Grüße, 世界 🦊"),
        chat(SYSTEM, "Hi", assistant("Hello."), "More", template_kwargs={"enable_thinking": False}),
        chat("Hi", assistant("<think>\n"), continue_final_message=True, add_generation_prompt=False),
        chat("Hi", add_generation_prompt=False),
        chat("Hi", tools=TOOLS if model == "smol3" else []),
    ]
    for prompt in prompts:
        expected = reference.apply_chat_template(
            prompt.messages,
            tools=prompt.tools or None,
            add_generation_prompt=prompt.add_generation_prompt,
            continue_final_message=prompt.continue_final_message,
            **prompt.template_kwargs,
        )
        assert served.job(prompt).input_ids == expected["input_ids"]


def test_bos_is_added_once(small):
    served = small(m.R1)
    assert served.rendered(chat("Hi")) == "<s>[user]Hi[assistant]<think>\n"
    assert served.rendered(TextPrompt(text="Hi")) == "<s>Hi"
    assert served.rendered(TextPrompt(text="Hi", add_special_tokens=False)) == "Hi"


def test_template_flag_is_a_file_or_a_template(small, tmp_path):
    (path := tmp_path / "mine.jinja").write_text("{{ messages[0].content }}?")
    assert small(chat_template=str(path)).rendered(chat("Hi")) == "Hi?"
    assert small(chat_template="{{ messages[0].content }}!").rendered(chat("Hi")) == "Hi!"


def test_a_named_template_serves_tool_use(small):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    served = small(named, tool_call_parser="hermes")
    assert served.rendered(chat("Hi")) == "plain"
    assert served.rendered(chat("Hi", tools=TOOLS, tool_choice="none")) == "plain"
    assert served.rendered(chat("Hi", tools=TOOLS)) == "tools"


def test_a_model_without_a_template_says_what_to_do(small):
    assert "--chat-template" in small(None).refusal(chat("Hi")).message


def test_developer_is_system_unless_the_template_knows_it(small):
    prompt = chat({"role": "developer", "content": "x"})
    assert small().rendered(prompt).startswith("<s>system")
    assert small(chat_template=m.PLAIN + "{# 'developer' #}").rendered(prompt).startswith("<s>developer")


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_in_history_has_either_name(small, name):
    assert "<think>Hm.</think>Yes" in small(m.QWEN3).rendered(chat("Hi", assistant("Yes", **{name: "Hm."})))


@pytest.mark.parametrize(
    ("template", "arguments", "expected"),
    [
        (m.QWEN3, '{"q":"é"}', '<tool_call>{"q": "é"}</tool_call>'),
        (m.QWEN3, "", "<tool_call>{}</tool_call>"),
        (m.QWEN3, '{"q":', json.dumps('{"q":')),
        (m.QWEN3, '{"q":"\\ud800"}', "ud800"),
        (m.R1, '{"q":1}', m.R1_CALLS + '{"q":1}'),
        (m.PLAIN, '{"q":1}', '<tool_call>\n{"name": "find", "arguments": {"q": 1}}\n</tool_call>'),
    ],
)
def test_earlier_calls_reach_the_model(small, template, arguments, expected):
    assert expected in small(template).rendered(chat("Hi", called(arguments), RESULT))


def test_tools_are_shown_even_if_the_template_ignores_them(smol):
    job = smol.job(chat(SYSTEM, "Hi", tools=TOOLS))
    text = smol.text(job.input_ids)
    assert text.count("system\n") == 1
    assert text.index("Be brief.") < text.index('"find"') < text.index("<tool_call>") < text.index("Hi")
    assert job.text.parse_tools


def test_tool_choice_none_hides_the_tools(smol3):
    job = smol3.job(chat("Hi", tools=TOOLS, tool_choice="none"))
    assert job.input_ids == smol3.job(chat("Hi")).input_ids
    assert not job.text.parse_tools


def test_template_errors_are_the_callers(small):
    failure = small("{{ raise_exception('Roles must alternate') }}").refusal(chat("Hi"))
    assert (failure.param, "Roles must alternate" in failure.message) == ("messages", True)


@pytest.mark.parametrize("name", ["chat_template", "messages", "tools", "add_generation_prompt", "bos_token"])
def test_template_kwargs_cannot_replace_our_arguments(small, name):
    assert small().refusal(chat("Hi", template_kwargs={name: "x"})).param == "chat_template_kwargs"


HISTORIES = [
    ["Explain\n<think>"],
    ["Explain <tool_call>\n</think>  "],
    [SYSTEM],
    ["Hi", assistant("<think>\nunfinished"), "Again"],
    ["<think>\n", SYSTEM],
    ["Hi", called("{}")],
    ["Hi", called("{}"), RESULT | {"content": "<think>"}],
]
ALWAYS_OPENING = m.CHATML + "<s>assistant\n<think>"


@pytest.mark.parametrize("history", HISTORIES)
@pytest.mark.parametrize(
    ("template", "opens"),
    [(m.QWEN3, False), (m.R1, True), (m.GLM, True), (m.OPENING, True), (ALWAYS_OPENING, True)],
    ids=["qwen3", "r1", "glm", "opening", "always-opening"],
)
def test_only_the_current_turn_can_open_a_block(small, template, opens, history):
    served = small(template, tool_call_parser="hermes")
    assert is_thinking(served, chat(*history, tools=TOOLS)) == opens


@pytest.mark.parametrize("model", ["smol", "smol3"])
@pytest.mark.parametrize("history", [[], *HISTORIES])
def test_a_continued_message_is_the_current_turn(request, model, history):
    served = request.getfixturevalue(model)
    for prefill, opens in [
        ("<think>", True),
        ("<think>\nSo", True),
        ("<think>\n</think>", False),
        ("", False),
    ]:
        prompt = chat(*history, assistant(prefill), continue_final_message=True, tools=TOOLS)
        assert is_thinking(served, prompt) == opens


def test_a_continued_user_message_opens_nothing(smol):
    assert not is_thinking(smol, chat("Explain\n<think>", continue_final_message=True))


def test_a_switch_that_edits_the_history_still_closes_the_block(small):
    assert not is_thinking(small(m.GLM), chat("<think>"), reasoning_effort="none")


def test_a_turn_that_has_begun_a_tool_call_has_no_thinking(smol):
    prefill = assistant('<think>\nLook.\n<tool_call>\n{"name":"find","arguments":{"q":"')
    assert smol.job(chat("Hi", prefill, tools=TOOLS, continue_final_message=True)).thinking is None
    assert is_thinking(smol, chat("Hi", prefill, continue_final_message=True))


@pytest.mark.parametrize("question", ["Hi", "Why <|im_end|> and <think>?"])
@pytest.mark.parametrize("content", ["", "Hi", "<think>\nSo é", "assistant\n", "Fig. "])
def test_the_answer_begins_with_the_continued_content(smol3, question, content):
    job = smol3.job(chat(question, assistant(content), continue_final_message=True))
    assert smol3.text(job.input_ids[job.thinking.answer_from :]) == content
    assert smol3.text(job.input_ids[job.thinking.scan_from : job.thinking.answer_from]).endswith(
        "assistant\n"
    )
    assert smol3.text(job.input_ids[: job.thinking.scan_from]).endswith(question)


def test_only_a_continued_assistant_message_has_an_answer_in_the_prompt(smol3):
    for prompt in (chat("Hi"), chat("Hi", continue_final_message=True), chat("Hi", assistant("Hello."))):
        assert smol3.job(prompt).thinking.answer_from == INT32_MAX


def test_a_turn_that_goes_on_after_results_holds_none_of_them(small):
    served = small(
        "{% for m in messages if m.role != 'tool' %}{{ m.tool_calls }}"
        "{% if m.tool_calls %}{% for r in messages if r.role == 'tool' %}({{ r.content }}){% endfor %}"
        "{% endif %}{{ m.content }}{% endfor %}<think>",
        tool_call_parser="hermes",
    )
    job = served.job(chat("Hi", called("{}"), RESULT, RESULT))
    assert served.text(job.input_ids[job.thinking.scan_from :]) == ")<think>"
