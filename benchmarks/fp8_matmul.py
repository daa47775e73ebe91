"""Times each matmul of two FP8 models on a GPU: in bfloat16, with widened weights and, on Hopper, FP8 by FP8.

    python benchmarks/fp8_matmul.py [--sweep] [ROWS ...]

--sweep adds the best of other tiles. Weights rotate through copies, so that none is read from L2.
"""

import argparse
import contextlib
import itertools

import triton
from matmul_tiles import ADD, SHAPES, STORE, SWIGLU, operands
from timing import microseconds

from tokenbus.kernels.backend import gpu_of
from tokenbus.kernels.gemm import scaled_matmul, widening_matmul
from tokenbus.kernels.gemm.fp8 import Fp8
from tokenbus.kernels.gemm.matmul import Tiles, matmul
from tokenbus.kernels.gemm.rounding import round_rows
from tokenbus.stages.executor.quantized.formats import Float8

QWEN3_5_27B = [(16384, 5120, STORE), (5120, 6144, ADD), (34816, 5120, SWIGLU), (5120, 17408, ADD)]


def widening_tiles(rows):
    """All have 16 rows of the weight a warp, and at least 64, as equal bits need."""
    heights = [max(rows, 16)] if rows <= 64 else [64, 128, 256]
    for m, n, k in itertools.product(heights, [64, 128], [128, 256, 512] if rows <= 64 else [64, 128]):
        for stages in {min(room * 1024 // ((2 * m + n) * k), 10) for room in (72, 220)} - {0, 1, 2}:
            yield Tiles(m, n, k, n // 16, stages)


def scaled_tiles(rows):
    shapes = [(16, 64), (32, 64)] if rows <= 32 else itertools.product([64, 128], [64, 128])
    for (m, n), blocks in itertools.product(shapes, [2, 4] if rows <= 32 else [1, 2]):
        yield scaled_matmul.Tiles(m, n, blocks, min(1600 // ((m + n) * blocks), 10))


def compare(rows, columns, depth, epilogue, sweep):
    copies = max(2, 2**28 // (columns * depth)) if rows < 2048 else 2
    x, weights, out = operands(rows, columns, depth, epilogue, copies)
    gpu, parts = gpu_of(x.device), [Float8().round(weight) for weight in weights]

    def time_of(multiply, x, matrices, *more):
        return microseconds(
            lambda: [multiply(x, one, out, None, epilogue, *more) for one in matrices], copies
        )

    def report(name, launch, x, matrices, chosen, others):
        times = {}
        for tiles in {chosen, *(others if sweep else ())}:
            with contextlib.suppress(triton.OutOfResources):
                times[tiles] = time_of(launch, x, matrices, tiles)
        rate = columns * depth / times[chosen] / 1e6
        best = "".join(f"  {t[:3]} {times[t]:.1f}" for t in sorted(times, key=times.get)[: 4 * sweep])
        print(
            f"  {name}: {times[chosen]:.1f} us, {rate:.2f} TB/s, {2 * rows * rate:.0f} TFLOP/s{best}",
            flush=True,
        )

    print(f"{rows} x {columns} x {depth}: bfloat16 {time_of(matmul, x, weights):.1f} us")
    matrices, chosen = (
        [Fp8.of(*one, x.dtype) for one in parts],
        widening_matmul.choose_tiles(rows, columns, x.itemsize, gpu),
    )
    report("widened", widening_matmul.launch_widening_matmul, x, matrices, chosen, widening_tiles(rows))
    if gpu.runs_gluon:
        matrices, chosen = (
            [scaled_matmul.BlockFp8.of(*one) for one in parts],
            scaled_matmul.choose_tiles(rows, columns, gpu),
        )
        report(
            "FP8 by FP8",
            scaled_matmul.launch_scaled_matmul,
            round_rows(x),
            matrices,
            chosen,
            scaled_tiles(rows),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", type=int, default=[16, 64, 256, 8192])
    parser.add_argument("--sweep", action="store_true")
    arguments = parser.parse_args()
    for rows, shape in itertools.product(arguments.rows, SHAPES[:4] + QWEN3_5_27B):
        compare(rows, *shape, arguments.sweep)
