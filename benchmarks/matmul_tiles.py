"""Times candidate tiles for each matmul of Qwen3-8B and 0.6B on a GPU, beside the chosen ones and cuBLAS.

    python benchmarks/matmul_tiles.py [ROWS ...]

This is where `choose_tiles` comes from. Weights rotate through copies, so that none is read from L2.
"""

import contextlib
import itertools
import multiprocessing
import sys
from functools import partial

import torch
import triton
from timing import microseconds

from tokenbus.kernels.backend import gpu_of
from tokenbus.kernels.gemm.matmul import Epilogue, Tiles, choose_tiles, launch_matmul

STORE, ADD, SWIGLU = Epilogue.STORE, Epilogue.ADD, Epilogue.SWIGLU
SHAPES = [  # columns, depth, epilogue
    *[
        (6144, 4096, STORE),
        (4096, 4096, ADD),
        (24576, 4096, SWIGLU),
        (4096, 12288, ADD),
        (151936, 4096, STORE),
    ],
    *[(4096, 1024, STORE), (1024, 2048, ADD), (6144, 1024, SWIGLU), (1024, 3072, ADD), (151936, 1024, STORE)],
]
ROWS = [1, 32, 64, 128, 256, 512, 1024, 2048, 8192]


def candidates(rows):
    if rows <= 32:
        shapes = itertools.product([max(rows, 16)], [16, 32, 64, 128], [128, 256, 512])
    elif rows <= 512:
        shapes = itertools.product([64, 128][: rows // 64], [16, 32, 64, 128, 256], [64, 128, 256])
    else:
        shapes = [(64, 128, 64), (128, 64, 64), (128, 128, 64), (128, 256, 64), (256, 128, 64)]
    for m, n, k in shapes:
        stage, warps = (m + n) * k * 2, 8 if m * n >= 128 * 128 else 4
        for stages in {min(room * 1024 // stage, 8) for room in (110, 160, 224)} - {0, 1, 2}:
            yield Tiles(m, n, k, warps, stages)
            if rows >= 256 and m * n >= 128 * 128:
                yield Tiles(m, n, k, warps, stages, persistent=True)


def operands(rows, columns, depth, epilogue, copies=1):
    def random(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    out = random(rows, columns // (1 + (epilogue is SWIGLU)))
    return (
        random(rows, depth),
        random(copies, columns, depth) / depth**0.5,
        out.float() if columns > 1e5 else out,
    )


def compile_one(job):
    tiles, columns, epilogue = job
    x, [weight], out = operands(16, columns, 512, epilogue)
    with contextlib.suppress(triton.OutOfResources):
        launch_matmul(x, weight, out, None, epilogue, tiles)


def sweep(rows, columns, depth, epilogue):
    copies = max(2, 2**27 // (columns * depth)) if rows < 2048 else 2
    x, weights, out = operands(rows, columns, depth, epilogue, copies)

    def ours(tiles):
        for weight in weights:
            launch_matmul(x, weight, out, None, epilogue, tiles)

    chosen, times = choose_tiles(rows, columns, 2, out.itemsize, gpu_of(x.device)), {}
    for tiles in {chosen, *candidates(rows)}:
        with contextlib.suppress(triton.OutOfResources):
            times[tiles] = microseconds(partial(ours, tiles), copies, rounds=3)
    cublas = microseconds(lambda: [x @ weight.T for weight in weights], copies, rounds=3)
    best = sorted(times, key=times.get)[:5]
    listed = "  ".join(f"{t.m}x{t.n}x{t.k}/{t.stages}{'p' * t.persistent} {times[t]:.1f}" for t in best)
    print(
        f"{rows} x {columns} x {depth}: cuBLAS {cublas:.1f} chosen {times[chosen]:.1f} us | {listed}",
        flush=True,
    )


def main(all_rows):
    kinds = [(512, STORE), (512, ADD), (512, SWIGLU), (151936, STORE)]
    jobs = {(tiles, *kind) for rows in all_rows for tiles in candidates(rows) for kind in kinds}
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.map(compile_one, jobs, chunksize=1)
    for shape, rows in itertools.product(SHAPES, all_rows):
        if shape[0] < 1e5 or rows <= 256:
            sweep(rows, *shape)


if __name__ == "__main__":
    main([int(rows) for rows in sys.argv[1:]] or ROWS)
