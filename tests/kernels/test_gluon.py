"""Gluon has no interpreter, so without a GPU its kernels are only compiled."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from tokenbus.kernels import backend

H100 = backend.Gpu(multiprocessors=132, shared_memory=227 * 1024, chains_launches=True, runs_gluon=True)


def test_the_kernels_compile_for_hopper_and_fit_in_its_shared_memory(device):
    if device.type == "cuda" or not backend.HAS_GLUON:
        pytest.skip("a GPU runs the kernels, and other releases of Triton never use them")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-m", __name__], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    sizes = dict(line.split() for line in done.stdout.splitlines())
    assert {"_hopper_matmul", "_scaled_matmul", "_int4_matmul"} <= set(sizes)
    assert {"_hopper_decode", "_hopper_prefill", "hopper_attend"} <= set(sizes)


def launch_each():
    from tests.kernels.test_attention import Rig
    from tests.kernels.test_four_bit import random_four_bit
    from tests.kernels.test_latent import LatentRig
    from tests.kernels.test_scaled_matmul import random_blocks
    from tokenbus.kernels.attention.paged import attention
    from tokenbus.kernels.gemm.int4_matmul import int4_matmul
    from tokenbus.kernels.gemm.matmul import Epilogue, matmul
    from tokenbus.kernels.gemm.rounding import Rounded
    from tokenbus.kernels.gemm.scaled_matmul import scaled_matmul

    for rows, epilogue in [(16, Epilogue.GEGLU), (8192, Epilogue.ADD)]:
        out = torch.empty(rows, 1024, dtype=torch.bfloat16)
        scaled_matmul.kernel(
            Rounded.empty(rows, 512, "cpu"), random_blocks(1024, 512, "cpu"), out, None, epilogue
        )
    for rows in (1, 256):
        x, weight, out = (
            torch.empty(size, dtype=torch.bfloat16) for size in [(rows, 512), (6144, 512), (rows, 3072)]
        )
        matmul.kernel(x, weight, out, None, Epilogue.SWIGLU)
    for rows, kind in [(1, "symmetric"), (64, "in small groups")]:
        x, weight = (
            torch.empty(rows, 512, dtype=torch.bfloat16),
            random_four_bit(kind, 512, 512, "cpu", torch.bfloat16)[0],
        )
        int4_matmul.kernel(x, weight, x, None, Epilogue.ADD)
    rig = Rig(4, 1, 64, 64, "cpu", torch.bfloat16)
    attention.kernel(rig.qkv(3), rig.cache, rig.layout([(0, 5)], [(1, 0, 2)]), 0)
    latents = LatentRig(20, 512, 64, 64, "cpu", torch.bfloat16, longest=64)
    latents.attend(latents.queries(3), latents.layout([(0, 5)], [(1, 0, 2)]))


if __name__ == "__main__":
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    def only_compile(kernel, *arguments, run=JITFunction.run, **options):
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        assert compiled.metadata.shared <= H100.shared_memory, compiled.name
        print(compiled.name, compiled.metadata.shared)

    driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
    JITFunction.run, backend.gpu_of = only_compile, lambda _: H100
    launch_each()
