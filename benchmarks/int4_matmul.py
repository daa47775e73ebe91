"""Times the matmuls of Qwen3-8B in 4-bit integers, and a layer of gpt-oss-20b's experts in MXFP4, on a GPU.

    python benchmarks/int4_matmul.py [--zero-points] [--dtype float16] [ROWS ...]

Weights rotate through copies, so that none is read from L2.
"""

import argparse

import torch
from matmul_tiles import SHAPES
from timing import microseconds

from tokenbus.kernels.gemm.epilogue import Epilogue
from tokenbus.kernels.gemm.int4_matmul import int4_matmul
from tokenbus.kernels.moe.grouped_matmul import grouped_matmul
from tokenbus.kernels.moe.routing import group, route
from tokenbus.stages.executor.quantized.formats import Int4, Mxfp4
from tokenbus.stages.executor.quantized.parts import fuse

EXPERTS, PICKS, WIDTH = 32, 4, 2880


def copies_of(part, dtype, count):
    matrix = part.matrix(dtype)
    return [matrix._replace(words=matrix.words.clone(), scales=matrix.scales.clone()) for _ in range(count)]


def report(name, time, size, operations):
    print(
        f"{name}: {time:.1f} us, {size / time / 1e6:.2f} TB/s, {operations / time / 1e6:.0f} TFLOP/s",
        flush=True,
    )


def time_product(rows, columns, depth, epilogue, stored, dtype):
    part = stored.round(torch.randn(columns, depth, device="cuda") / depth**0.5)
    weights = copies_of(part, dtype, 2**28 // (columns * depth) if rows < 2048 else 2)
    x = torch.randn(rows, depth, device="cuda", dtype=dtype)
    out = x.new_zeros(rows, epilogue.columns(columns))
    time = microseconds(lambda: [int4_matmul(x, one, out, None, epilogue) for one in weights], len(weights))
    report(
        f"{rows} x {columns} x {depth}", time, columns * depth * stored.bits / 8, 2 * rows * columns * depth
    )


def time_experts(rows):
    def draw(columns):
        expert = Mxfp4().round(torch.randn(columns, WIDTH, device="cuda") / WIDTH**0.5)
        return copies_of(fuse([expert] * EXPERTS, torch.cat, x.dtype), x.dtype, 2)

    x = torch.randn(rows, WIDTH, device="cuda", dtype=torch.bfloat16)
    slots, counts = (x.new_zeros(size, dtype=torch.int32) for size in (rows, EXPERTS))
    groups = group(route(torch.randn(rows, EXPERTS, device="cuda"), slots, PICKS, True).experts, counts)
    layers = list(zip(draw(2 * WIDTH), draw(WIDTH), strict=True))

    def run():
        for gate_up, down in layers:
            grouped_matmul(
                grouped_matmul(x, gate_up, groups, Epilogue.CLAMPED_SWIGLU), down, groups, Epilogue.STORE
            )

    time, each = microseconds(run, len(layers)), 3 * WIDTH**2
    report(
        f"{rows} rows of experts",
        time,
        int((counts > 0).sum()) * each * Mxfp4.bits / 8,
        2 * rows * PICKS * each,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", type=int, default=[16, 64, 256, 8192])
    parser.add_argument("--zero-points", action="store_true")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    arguments = parser.parse_args()
    for rows in arguments.rows:
        for shape in SHAPES[:4]:
            time_product(rows, *shape, Int4(128, not arguments.zero_points), getattr(torch, arguments.dtype))
        time_experts(rows)
