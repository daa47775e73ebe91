"""Kernels in C for the operations that a step on a CPU spends its time in."""
