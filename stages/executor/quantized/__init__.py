"""Quantized checkpoints: which can be served, and how their tensors are read."""
