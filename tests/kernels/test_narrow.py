"""The product with a weight of few rows, side by side and in a loop."""

import torch

from tests.kernels.test_layers import assert_close
from tokenbus.kernels.gemm.narrow import FEW_ROWS, narrow_matmul, new_arrivals


def test_few_rows_and_many_match_the_reference_and_on_a_gpu_each_other(device):
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    x, weight = (torch.randn(rows, 1160, device=device, dtype=dtype) / 6 for rows in (FEW_ROWS + 9, 36))
    exact, arrivals = x.new_empty(len(x), 36).double(), new_arrivals(weight)
    narrow_matmul.reference(x.double(), weight.double(), exact, arrivals)
    outs = [torch.full((rows, 36), torch.nan, device=device) for rows in (len(x), 1, 19)]
    for out in outs:
        narrow_matmul.kernel(x[: len(out)], weight, out, arrivals)
        assert_close(out, exact[: len(out)])
        assert device.type == "cpu" or torch.equal(out, outs[0][: len(out)])
