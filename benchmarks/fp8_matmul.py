"""Times each matmul of Qwen3-8B in FP8 and in bfloat16 on a GPU, and with --sweep, other FP8 tiles too.

    python benchmarks/fp8_matmul.py [--sweep] [ROWS ...]

Weights rotate through copies, so that none is read from L2.
"""

import argparse
import contextlib
import itertools

import triton
from matmul_tiles import SHAPES, operands
from timing import microseconds

from tokenbus.kernels.backend import gpu_of
from tokenbus.kernels.gemm.fp8 import Fp8
from tokenbus.kernels.gemm.fp8_matmul import choose_tiles, launch_fp8_matmul
from tokenbus.kernels.gemm.matmul import Tiles, matmul
from tokenbus.stages.executor.layers.quantization import quantize


def candidates(rows):
    """All have 16 rows of the weight a warp, and at least 64, as equal bits need."""
    heights = [max(rows, 16)] if rows <= 64 else [64, 128, 256]
    for m, n, k in itertools.product(heights, [64, 128], [128, 256, 512] if rows <= 64 else [64, 128]):
        for stages in {min(room * 1024 // ((2 * m + n) * k), 10) for room in (72, 220)} - {0, 1, 2}:
            yield Tiles(m, n, k, n // 16, stages)


def compare(rows, columns, depth, epilogue, sweep):
    copies = max(2, 2**28 // (columns * depth)) if rows < 2048 else 2
    x, weights, out = operands(rows, columns, depth, epilogue, copies)
    rounded = [Fp8.of(*quantize(weight), x.dtype) for weight in weights]

    def time_of(multiply, matrices, *more):
        return microseconds(
            lambda: [multiply(x, one, out, None, epilogue, *more) for one in matrices], copies
        )

    chosen, times = choose_tiles(rows, columns, x.itemsize, gpu_of(x.device)), {}
    for tiles in {chosen, *(candidates(rows) if sweep else ())}:
        with contextlib.suppress(triton.OutOfResources):
            times[tiles] = time_of(launch_fp8_matmul, rounded, tiles)
    best = "  ".join(f"{t.m}x{t.n}x{t.k}/{t.stages} {times[t]:.1f}" for t in sorted(times, key=times.get)[:4])
    print(
        f"{rows} x {columns} x {depth}: bfloat16 {time_of(matmul, weights):.1f} us, "
        f"FP8 {times[chosen]:.1f} us ({columns * depth / times[chosen] / 1e6:.2f} TB/s) | {best}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", type=int, default=[16, 64, 256, 8192])
    parser.add_argument("--sweep", action="store_true")
    arguments = parser.parse_args()
    for rows, shape in itertools.product(arguments.rows, SHAPES[:4]):
        compare(rows, *shape, arguments.sweep)
