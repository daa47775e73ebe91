"""Times one layer's attention on a GPU: prefill beside cuDNN, and decode beside the bytes that it reads.

python benchmarks/attention.py [--kv-cache-dtype fp8]
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import torch
from timing import microseconds
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.kernels.test_attention import Rig
from tokenbus.kernels.attention.paged import attention

SHAPES = {"qwen3-8b": (32, 8, 128), "qwen3.5-27b": (24, 4, 256)}
PAGE, PROMPT, DTYPE = 64, 8192, torch.bfloat16
DECODES = [(1, 400, 0), (64, 1150, 0), (256, 768, 0), (24, 12500, 0), (32, 6800, 4096)]
"""Sequences, their length, and how much of that they share."""


def prefill(shape, cache_dtype):
    rig, (heads, _, size) = Rig(*shape, PAGE, "cuda", DTYPE, cache_dtype, 1, PROMPT), shape
    layout, qkv = rig.layout(chunks=[(0, 0, PROMPT)]), rig.qkv(PROMPT)
    layout = replace(layout, tiles=layout.tiles[:-1].flip(0))  # the longest first, as the executor has them
    ours = microseconds(lambda: attention(qkv, rig.cache, layout, 0))
    dense = torch.randn(3, 1, heads, PROMPT, size, device="cuda", dtype=DTYPE)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        theirs = microseconds(lambda: scaled_dot_product_attention(*dense, is_causal=True))
    work = 2e-6 * heads * size * PROMPT**2
    print(f"  prefill of {PROMPT}: {work / ours:.0f} TFLOP/s, cuDNN {work / theirs:.0f}")


def decode(shape, cache_dtype, count, length, shared):
    rig = Rig(*shape, PAGE, "cuda", DTYPE, cache_dtype, count, (length // PAGE + 2) * PAGE)
    rig.table[1:, : shared // PAGE] = rig.table[0, : shared // PAGE]
    layout, qkv = rig.layout([(slot, length + slot % PAGE) for slot in range(count)]), rig.qkv(count)
    time = microseconds(lambda: [attention(qkv, rig.cache, layout, 0) for _ in range(8)], 8)
    attended = 2 * int(layout.positions.sum()) * shape[1] * shape[2] * rig.cache.keys.itemsize
    print(f"  decode of {count} x {length}, {shared} shared: {time:.1f} us, {attended / time / 1e6:.2f} TB/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    cache_dtype = torch.float8_e4m3fn if parser.parse_args().kv_cache_dtype == "fp8" else DTYPE
    for name, shape in SHAPES.items():
        print(name)
        prefill(shape, cache_dtype)
        for case in DECODES:
            decode(shape, cache_dtype, *case)
