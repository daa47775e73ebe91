"""Drafts: guesses at a sequence's next tokens, which one forward pass then checks.

A draft is accepted when it equals the token sampled at its position. Sampling is seeded by position, so the
output is the same whatever is proposed: a drafter changes only the speed.
"""
