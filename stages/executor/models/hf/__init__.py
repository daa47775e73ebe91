"""Decoders that we do not define, run from their transformers definition on our paged attention.

A step's rows go through the network as one long sequence with explicit positions, and with no cache or mask.
That is right only if attention is all that mixes rows, so a model must pass three tests before it serves:
its config (`loader`), what its layers ask of attention (`introspection`), and its logits (`self_check`).
"""
