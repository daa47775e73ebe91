"""Paged attention, and the RoPE and cache write before it."""
