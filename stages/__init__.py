"""The stages behind the gateway, and the model, text and marker logic that they share.

A stage's logic takes messages and returns messages. No stage imports another.
"""
