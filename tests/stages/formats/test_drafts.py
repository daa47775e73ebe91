"""In each family, a call inside thinking holds off the budget for as long as it reads as a call."""

from functools import cache

import pytest

from tests.stages.formats.families import TEMPLATES, serve
from tokenbus.schemas.thinking import Phase, Rule, State
from tokenbus.stages.formats.deepseek import CALL, CALL_END, CALLS, SEP

TEXT = 'He said \\"go to the door\\" in 中文. \\\\'
JSON = f'{{"say it aloud": "{TEXT}", "flags": [true, false, null], "more": "and so on"}}'
UNCLOSED = {
    "hermes": f'<tool_call>\n{{"name": "f", "arguments": {JSON}}}\n',
    "qwen3_coder": f'<tool_call>\n<function=f>\n<parameter=say it aloud>\n{TEXT} "\n</parameter>\n',
    "glm47": f'<tool_call>f<arg_key>say it aloud</arg_key><arg_value>{TEXT} "</arg_value>',
    "deepseek_v31": f"{CALLS}{CALL}f{SEP}{JSON}{CALL_END}",
    "mistral": f"[TOOL_CALLS]f[ARGS]{JSON}[TOOL_CALLS]g[ARGS]{JSON}",
    "gemma4": f'<|tool_call>call:f{{say:<|"|>{TEXT} " and so on<|"|>,flag:true}}',
}
MENTIONS = [
    ("glm47", "The <tool_call>s"),
    ("glm47", "No <tool_call>\nis"),
    ("qwen3_coder", "The <tool_call><name>"),
    ("qwen3_coder", "<tool_call>\n<function=f>..."),
    ("mistral", "No [TOOL_CALLS]is"),
]


@pytest.fixture(scope="module")
def may_force(tmp_path_factory):
    family = cache(lambda name: serve(tmp_path_factory.mktemp(name), TEMPLATES[name]))

    def after_each_token(name, thought):
        served = family(name)
        rule, state = Rule(served.card.markers, served.vocab.pieces), State(True, "force", Phase.THINKING)
        return [bool(rule.forced(state := rule.step(state, token).state)) for token in served.ids(thought)]

    return after_each_token


@pytest.mark.parametrize(("name", "call"), UNCLOSED.items())
def test_nothing_is_forced_whatever_the_values_hold(may_force, name, call):
    assert not any(may_force(name, call))


@pytest.mark.parametrize("prose", [" No, that is wrong.", "\n\nÇà été déjà là", "不对"])
@pytest.mark.parametrize(("name", "draft"), [*UNCLOSED.items(), *MENTIONS])
def test_the_budget_holds_again_once_prose_follows(may_force, name, draft, prose):
    assert not may_force(name, draft)[-1]
    assert may_force(name, draft + prose)[-1]
