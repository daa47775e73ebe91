"""What the tiny model of these tests says. A token is a byte or a marker, and a prompt is `<s>QUESTION:`."""

SKY = '<tool_call>\n{"name": "sky", "arguments": {"city": "Köln"}}\n</tool_call>'
TIME = '<tool_call>\n{"name": "os__time", "arguments": {"utc": true}}\n</tool_call>'
REPLIES = {
    "hi": "Grüß dich.",
    "json": '{"utc": false}',
    "think": "<think>Let me see.</think>Yes.",
    "act": f"<think>Ask.</think>Wait.{SKY}\n{TIME}",
    "rain": "Take a hat.",
}
CONTEXT = 1024
KEY = "secret"


def schema(**properties):
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


CITY, UTC = schema(city={"enum": ["Oslo", "Köln"]}), schema(utc={"type": "boolean"})
