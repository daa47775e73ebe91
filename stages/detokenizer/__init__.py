"""The stage that turns the output processor's tokens into reasoning, answer and tool calls."""
