"""Structured output: from a JSON schema to a Lark grammar, and llguidance, which enforces it."""
