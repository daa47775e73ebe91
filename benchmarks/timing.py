"""Times device work as the executor runs it: inside a CUDA graph, so without the host's launch cost."""

import statistics
import time

import torch

_IS_H200 = torch.cuda.is_available() and "H200" in torch.cuda.get_device_name()
FLOPS, BYTES_A_SECOND = 798e12, 4.25e12 if _IS_H200 else 3.11e12
"""What an H200, or else an H100, reaches in a large bfloat16 product and in reading its memory."""


def captured(work):
    work()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        work()
        graph.capture_end()
    return graph


def microseconds(work, calls=1, rounds=7):
    """The median time of one of the `calls` that `work()` makes. On the CPU it is simply called."""
    if not torch.cuda.is_available():
        work()
        return statistics.median(_on_host(work) for _ in range(rounds)) / calls
    graph = captured(work)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(1e3 * marks[i].elapsed_time(marks[i + 1]) for i in range(rounds)) / calls


def _on_host(work):
    start = time.perf_counter()
    work()
    return 1e6 * (time.perf_counter() - start)
