"""What request fields become on the bus."""

import pytest

from tests.gateway.calls import USER
from tokenbus.gateway.api.common.messages import Conversation
from tokenbus.gateway.api.openai.chat import ChatBody
from tokenbus.gateway.http.json_body import parse

TOOLS = [{"type": "function", "function": {"name": name}} for name in "abc"]


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrows_the_tools(mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}
    prompt = parse({"messages": [USER], "tools": TOOLS, "tool_choice": choice}, Conversation).prompt()
    assert (prompt.tools, prompt.tool_choice, prompt.tool_name) == (TOOLS[1:], mode, None)


def test_a_budget_keeps_its_spelling():
    options = parse({"thinking": {"budget_tokens": 4}}, ChatBody).thinking_options()
    assert (options.thinking_budget, options.thinking_budget_param) == (4, "thinking.budget_tokens")
