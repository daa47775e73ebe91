"""Small templates of our own, each with the limits of a published family."""

import pytest

from tests.stages.tokenizer import models as m
from tests.stages.tokenizer import rendering as r
from tokenbus.stages.model.files import model_templates

TOOLS = "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
CALLS = (
    "{% for c in m.tool_calls %}[call {{ c.function.name }}]{{ c.function.arguments | tojson }}{% endfor %}"
)
TURN = "[{{ m.role }}]{{ m.content }}"


def template(body, head=TOOLS):
    return (
        head + "{% for m in messages %}" + body + "{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('No.') }}{% endif %}"


def only(condition, body):
    return "{% if " + condition + " %}" + body + "{% endif %}"


TEMPLATES = {
    "whole": template(TURN + "{{ m.reasoning_content }}" + CALLS),
    "three roles": template(only("m.role in ['system', 'user', 'assistant']", TURN), head=""),
    "alternating, with no system": template(
        refuse("m.role != loop.cycle('user', 'assistant')") + TURN, head=""
    ),
    "one system message": template(refuse("m.role == 'system' and not loop.first") + TURN + CALLS),
    "drops late system messages": template(only("m.role != 'system' or loop.first", TURN + CALLS)),
    "needs a user": template(
        TURN + CALLS, TOOLS + refuse("not messages | selectattr('role', 'eq', 'user') | list")
    ),
    "calls need null content": template(TURN + only("m.content is none", CALLS)),
    "refuses two calls": template(
        refuse("m.tool_calls | length > 1") + only("not m.tool_calls", TURN) + CALLS
    ),
    "drops later calls": template(
        refuse("m.tool_calls and m.content and m.thinking")
        + refuse("m.role == 'tool' and (loop.first or not loop.previtem.tool_calls)")
        + TURN
        + only("m.tool_calls", "{{ m.thinking }}[call]{{ m.tool_calls[0].function | tojson }}")
    ),
    "joins arguments": template(
        TURN + "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    ),
    "walks arguments": template(
        TURN
        + "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments.items() }}{% endfor %}"
    ),
    "walks tools": template(
        TURN + CALLS,
        "{% for t in tools %}{{ t.function.name + t.function.description }}"
        "{% for name, p in t.function.parameters.properties.items() if name != 'type' %}"
        "{{ name + p.description + p.get('default', '') }}{% endfor %}{% endfor %}",
    ),
    "short ids": template(
        "{% for c in m.tool_calls %}"
        + refuse("c.id | length != 9")
        + "{% endfor %}"
        + refuse("m.role == 'tool' and m.tool_call_id | length != 9")
        + TURN
        + CALLS
    ),
    "named results": template(only("m.role == 'tool'", "{{ 'from ' + m.name }}") + TURN + CALLS),
    "splits at the end marker": template("[{{ m.role }}]{{ m.content.split('</think>')[-1] }}" + CALLS),
    "text after results": template(
        only(
            "m.role != 'tool'",
            only(
                "loop.first or m.role != 'assistant' or loop.previtem.role not in ('assistant', 'tool')",
                "[{{ m.role }}]",
            )
            + "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
            + "{% set rest = namespace(open=true) %}{% for next in messages[loop.index:] %}"
            + "{% set rest.open = rest.open and next.role == 'tool' %}"
            + only("rest.open", "[result]{{ next.content }}")
            + "{% endfor %}"
            + only("m.content", "{{ m.content }}[end]"),
        )
    ),
    "turns end with text": template(
        only(
            "m.role == 'user' or (m.role == 'assistant' and not m.tool_calls)",
            refuse("not m.content and m.role == 'assistant'")
            + refuse("(m.role == 'user') == open.turn")
            + "{% set open.turn = not open.turn %}",
        )
        + "[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}{% for block in m.content %}"
        + "{{ block.text or block['thinking'] }}{% endfor %}{% endif %}"
        + CALLS,
        TOOLS + "{% set open = namespace(turn=false) %}",
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_model_sees_everything(name):
    r.check_rendering(TEMPLATES[name])


@pytest.mark.parametrize("model", [m.SMOLLM2, m.SMOLLM3])
def test_published_templates(model):
    source = model_templates(m.hub_folder(model))["default"]
    r.check_rendering(source)
    assert r.check_equals_transformers(source) > 0


def test_a_template_that_shows_everything_gets_requests_as_they_are():
    assert r.check_equals_transformers(TEMPLATES["whole"]) == 2 * len(r.USUAL)


@pytest.mark.parametrize("name", ["whole", "drops later calls", "turns end with text"])
def test_reasoning_reaches_the_field_that_the_template_reads(name):
    messages = [r.USER, r.BOTH | {"content": "I look."}, r.SUNNY, r.NOON]
    assert r.render(TEMPLATES[name], messages, r.TOOLS).count(r.THOUGHT) == 1


def test_each_call_is_followed_by_its_own_result():
    text = r.render(TEMPLATES["refuses two calls"], [r.USER, r.BOTH, r.NOON, r.SUNNY])
    assert text == (
        '[user]A zqquestion?[call zqweather]{"city": "zqoslo é"}[tool]zqsunny'
        '[call zqclock]{"offset": 2, "zone": "zqzone"}[tool]zqnoon[assistant]'
    )


def test_text_that_a_template_would_put_after_the_results_goes_before_its_call():
    later = r.says("assistant", "Next.", tool_calls=[r.call("g", "{}", 2)])
    first = r.says("assistant", None, tool_calls=[r.call("f", "{}", 1)])
    messages = [r.USER, r.says("assistant", "Sure."), first, r.SUNNY, later, r.NOON]
    assert r.render(TEMPLATES["text after results"], messages) == (
        "[user]A zqquestion?[end][assistant]"
        'Sure.<tool_call>{"name": "f", "arguments": {}}</tool_call>[result]zqsunny'
        'Next.<tool_call>{"name": "g", "arguments": {}}</tool_call>[result]zqnoon[assistant]'
    )


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ("<think>Hm. </think>Fig.", "Fig."),
        ("Hm.\n</think>Fig.", "Fig."),
        ("<think>Hm.</think>End with </think>.", "End with </think>."),
        ("As in <think>a</think>b.", "As in <think>a</think>b."),
    ],
)
def test_only_thinking_that_begins_an_answer_is_left_to_the_template(content, shown):
    text = r.render(TEMPLATES["splits at the end marker"], [r.USER, r.says("assistant", content), r.AGAIN])
    assert f"[assistant]{shown}[user]" in text


def test_results_become_one_user_message():
    text = r.render(TEMPLATES["three roles"], [r.USER, r.BOTH, r.SUNNY, r.NOON])
    assert text.endswith(
        "</tool_call>[user]<tool_response>\nzqsunny\n</tool_response>\n"
        "<tool_response>\nzqnoon\n</tool_response>[assistant]"
    )


def test_a_late_system_message_keeps_its_place():
    messages = [r.says("system", "a"), r.says("developer", "b"), r.says("user", "c"), r.says("system", "d")]
    assert r.render(TEMPLATES["one system message"], messages) == "[system]a\n\nb[user]c[user]d[assistant]"


def test_a_bare_tool_stays_in_the_template_s_own_listing():
    assert r.render(TEMPLATES["walks tools"], [r.USER], [r.function("bare")]).startswith("bare[user]")


def test_arguments_that_a_template_joins_are_the_client_s_own():
    message = r.ONE | {"tool_calls": [r.call("f", '{"a":1}', 1)]}
    assert 'f{"a":1}[tool]' in r.render(TEMPLATES["joins arguments"], [r.USER, message, r.SUNNY])
