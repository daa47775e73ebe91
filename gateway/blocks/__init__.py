"""What the agent dialects share: a turn is a list of blocks of reasoning, text and tool calls."""
