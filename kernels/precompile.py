"""Compiles the kernels of a forward pass side by side. Triton would compile each at its first launch."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch

from tokenbus.kernels.backend import triton


def precompile(passes: Iterable[Callable[[], None]], device: torch.device) -> None:
    """Call each pass with its launches turned into compilations. Only its PyTorch operations run.

    So a pass must not index by a temporary that a kernel would have written.
    """
    variants: dict[Hashable, Any] = {}

    def begin(kernel: Any, grid: Any, *args: Any, **options: Any) -> None:
        # Triton hashes a pending kernel anew at each launch, and a model's layers launch the same ones.
        if (key := (kernel, *map(_outline, args), *map(_outline, options.values()))) not in variants:
            variants[key] = kernel.warmup(*args, grid=grid, **options)

    with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(device,)) as pool:
        launches = patch.object(triton.JITFunction, "__getitem__", lambda *key: partial(begin, *key))
        with triton.AsyncCompileMode(pool), launches:
            for work in passes:
                work()
        compiled = {one.result() if hasattr(one, "result") else one for one in variants.values()}
        list(pool.map(attrgetter("run"), compiled))  # builds each one's launcher, with the C compiler


def _outline(argument: Any) -> Hashable:
    """Tells a kernel's variants apart. One that it misses is compiled at its first launch."""
    if isinstance(argument, torch.Tensor):
        return argument.dtype
    if isinstance(argument, tuple):
        return tuple(map(_outline, argument))
    if hasattr(argument, "block_shape"):
        return argument.base.dtype, *argument.block_shape
    return repr(argument)
