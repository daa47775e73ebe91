"""What all kernels share: the choice between a kernel and its reference, and facts about the GPU.

Every kernel is batch-invariant: a row's result has the same bits whatever else is in the batch. Its
reference is plain PyTorch with the same signature, and is the kernel's test oracle. It is also the CPU path,
except where `cpu/` has a kernel in C. Triton is imported only if there is a GPU or TRITON_INTERPRET is set.

This folder has no `__init__.py`: transformers would take it for Hugging Face's `kernels` package.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Generic, ParamSpec, TypeVar
from unittest.mock import MagicMock

import torch

TRITON_ERROR: str | None = None
"""Why no kernel can run, if Triton was not imported."""
try:
    if not torch.cuda.device_count() and "TRITON_INTERPRET" not in os.environ:
        raise ImportError("there is no GPU")  # Triton would only cost time and memory.
    import triton
    import triton.language as tl
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
    from triton.tools.tensor_descriptor import TensorDescriptor
except ImportError as error:  # Triton is built for Linux only. Elsewhere the references must still import.
    TRITON_ERROR = str(error).partition("\n")[0]
    triton = tl = TensorDescriptor = MagicMock()
    tl.constexpr = lambda value: SimpleNamespace(value=value)  # References share constants with kernels.

GLUON_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")
"""The releases of Triton whose Gluon compiles our kernels. Its interface still changes."""
PROVEN_RELEASES = ("3.6.",)
"""Those under which Gluon's kernels have passed their tests on a GPU. Compiling proves too little."""
HAS_GLUON = TRITON_ERROR is None and triton.__version__.startswith(GLUON_RELEASES)
if HAS_GLUON:
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia import hopper
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
else:
    gluon = gl = hopper = GluonDescriptor = MagicMock()

__all__ = [
    "HAS_GLUON",
    "INTERPRETED",
    "TRITON_ERROR",
    "GluonDescriptor",
    "Gpu",
    "TensorDescriptor",
    "admit_next",
    "follow_previous",
    "gl",
    "gluon",
    "gpu_of",
    "hopper",
    "tl",
    "triton",
    "with_reference",
]

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

P = ParamSpec("P")
R = TypeVar("R")


class Op(Generic[P, R]):
    """Runs the kernel when its first argument is on a GPU, and otherwise `cpu`."""

    def __init__(self, kernel: Callable[P, R], reference: Callable[P, R]) -> None:
        self.kernel, self.reference, self.cpu = kernel, reference, reference

    def on_cpu(self, faster: Callable[P, R]) -> Callable[P, R]:
        """A decorator for what a CPU runs in place of the reference."""
        self.cpu = faster
        return faster

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        return (self.kernel if first.is_cuda else self.cpu)(*args, **kwargs)


def with_reference(reference: Callable[P, R]) -> Callable[[Callable[P, R]], Op[P, R]]:
    return lambda kernel: Op(kernel, reference)


@dataclass(frozen=True)
class Gpu:
    multiprocessors: int
    shared_memory: int
    chains_launches: bool
    runs_gluon: bool = False
    """Whether the kernels in Gluon, which are written for Hopper's instructions, can run."""

    @property
    def chained(self) -> dict[str, bool]:
        """Launch options for a kernel that begins with `follow_previous(CHAINED)`."""
        return {"CHAINED": True, "launch_pdl": True} if self.chains_launches else {"CHAINED": False}

    def stages(self, wanted: int, stage_bytes: int, other_bytes: int = 0) -> int:
        """The deepest pipeline up to `wanted` that fits in shared memory."""
        return max(1, min(wanted, (self.shared_memory - other_bytes - 2048) // stage_bytes))


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter
        return Gpu(multiprocessors=4, shared_memory=227 * 1024, chains_launches=False)
    card: Any = torch.cuda.get_device_properties(device)
    runs_gluon = card.major == 9 and triton.__version__.startswith(PROVEN_RELEASES)
    return Gpu(card.multi_processor_count, card.shared_memory_per_block_optin, card.major >= 9, runs_gluon)


@triton.jit
def follow_previous(CHAINED: tl.constexpr) -> None:
    """Wait for the previous kernel, and let the next one be scheduled while this one runs.

    A decode step is hundreds of kernels of a few microseconds, so the gaps between them count. Before
    this call, a kernel may only read, and only what the previous one does not write.
    """
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def admit_next(CHAINED: tl.constexpr) -> None:
    """Let the next kernel be scheduled even before the previous one has ended.

    Until its `follow_previous`, that kernel may then read only what no kernel writes, such as weights.
    """
    if CHAINED:
        gdc_launch_dependents()
