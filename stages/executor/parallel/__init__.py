"""Tensor parallelism: several processes, called ranks, that are one executor."""
