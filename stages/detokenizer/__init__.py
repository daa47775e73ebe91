"""The stage that turns judged tokens into reasoning, answer and tool calls."""
