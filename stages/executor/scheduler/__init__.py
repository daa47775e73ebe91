"""Decides what runs in each step. Nothing here imports torch."""
