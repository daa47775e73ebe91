"""Times device work as the executor runs it: inside a CUDA graph, so without the host's launch cost."""

import statistics
import time

import torch


def microseconds(work, calls=1, rounds=7):
    """The median time of one of the `calls` that `work()` makes. On the CPU it is simply called."""
    work()
    if not torch.cuda.is_available():
        return statistics.median(_on_host(work) for _ in range(rounds)) / calls
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        work()
        graph.capture_end()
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
