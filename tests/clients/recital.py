"""The reciter's tools and replies, in chat's terms."""

import json

from tests.gateway.api.recital import CITY, UTC

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    for name, schema in (("sky", CITY), ("os__time", UTC))
]
CALLS = [("sky", {"city": "Köln"}), ("os__time", {"utc": True})]


def user(text):
    return [{"role": "user", "content": text}]


def calls_in(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]


def results_of(message):
    return [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in message.tool_calls]
