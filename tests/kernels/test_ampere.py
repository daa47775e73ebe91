"""The products as they compile for a GPU before Hopper, with the least shared memory that any has."""

import os
import subprocess
import sys
from unittest import mock

import torch

from tokenbus.kernels import backend

RTX_3090 = backend.Gpu(multiprocessors=82, shared_memory=99 * 1024, chains_launches=False)


def test_products_copy_their_tiles_16_bytes_at_a_time_and_fit_in_shared_memory():
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, "-m", __name__], env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == ["_matmul", "_widening_matmul"]


if __name__ == "__main__":
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    def only_compile(kernel, *arguments, run=JITFunction.run, **options):
        compiled = run(kernel, *arguments, **options | {"warmup": True})
        assert compiled.metadata.shared <= RTX_3090.shared_memory, compiled.name
        assert "cp.async.cg" in compiled.asm["ptx"], compiled.name
        print(compiled.name)

    driver.set_active(mock.Mock(get_current_target=lambda: GPUTarget("cuda", 86, 32)))
    JITFunction.run, backend.gpu_of = only_compile, lambda _: RTX_3090
    from tests.kernels.test_four_bit import random_four_bit
    from tokenbus.kernels.gemm.int4_matmul import int4_matmul
    from tokenbus.kernels.gemm.matmul import Epilogue, matmul

    x = torch.empty(16, 1024, dtype=torch.bfloat16)
    weight, values = random_four_bit("in small groups", 1024, 1024, "cpu", x.dtype)
    matmul.kernel(x, values.to(x.dtype), x, None, Epilogue.ADD)
    int4_matmul.kernel(x, weight, x, None, Epilogue.ADD)
