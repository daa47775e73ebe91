"""Compiles `kernels.c` for this processor, keeps the result on disk, and loads it.

A build takes under a second, and runs while the model loads. Whatever needs it waits, so a process never
changes its arithmetic. Where it fails, as without a compiler, the PyTorch references serve instead.
"""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch

logger = logging.getLogger(__name__)

SOURCE = Path(__file__).with_name("kernels.c")
_FLAGS = (
    *("-O3", "-march=native", "-fopenmp-simd", "-pthread", "-fPIC", "-fno-strict-aliasing"),
    *("-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"),
    "--param=avoid-fma-max-bits=0",  # GCC would split a sum's FMAs on AMD processors,
    "-fno-schedule-insns",  # and spill a tile's sums on Arm.
)
_COMPILER_TIMEOUT = 60
_failures: list[Exception] = []
"""Of this process's builds, which run side by side. They fail alike, so only the first is logged."""

_POINTER, _INT, _FLOAT = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
_SIGNATURES = {
    "matmul": [_POINTER] * 4 + [_INT] * 5,
    "swiglu": [_POINTER] * 2 + [_INT] * 3,
    "rms_norm": [_POINTER] * 3 + [_INT, _INT, _FLOAT, _INT],
    "rope_and_store": [_POINTER] * 5 + [_INT, _INT, _FLOAT, _INT],
    "attend": [_POINTER] * 4 + [_INT] * 4,
    "sample": [_POINTER] * 7 + [_INT] * 3,
}


class Library(ctypes.CDLL):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path))
        for name, arguments in _SIGNATURES.items():
            function = getattr(self, name)
            function.argtypes, function.restype = arguments, None
        self.lanes = ctypes.c_int.in_dll(self, "lanes").value
        self.panel_columns = ctypes.c_int.in_dll(self, "panel_columns").value


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


@functools.cache
def start_build(dtype: torch.dtype) -> Future[Library | None]:
    return ThreadPoolExecutor(1, "compiler").submit(_build, dtype)


@functools.cache
def library_for(dtype: torch.dtype) -> Library | None:
    """The kernels for activations of this type, if there are any. It waits for their build."""
    return start_build(dtype).result() if dtype in (torch.float32, torch.bfloat16) else None


def library_of(first: torch.Tensor, *others: torch.Tensor) -> Library | None:
    """The kernels that can read these tensors as plain arrays of one type."""
    for tensor in (first, *others):
        if tensor.dtype != first.dtype or not tensor.is_contiguous():
            return None
    return library_for(first.dtype) if first.is_cpu else None


def _build(dtype: torch.dtype) -> Library | None:
    try:
        compiler = shlex.split(os.environ.get("CC") or "gcc")
        return _load([*compiler, *_FLAGS, f"-DBFLOAT16={int(dtype == torch.bfloat16)}"])
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        _failures.append(error)
        if _failures[0] is error:
            reason = str(getattr(error, "stderr", None) or error).strip().partition("\n")[0]
            logger.warning("Cannot build the CPU's kernels (%s). Install gcc for more speed.", reason)
        return None


def _load(command: list[str]) -> Library:
    # The macros name the compiler's version and the processor's instructions, so machines can share a cache.
    macros = _run([*command, "-dM", "-E", "-x", "c", os.devnull])
    sources = [path.read_text() for path in (SOURCE, SOURCE.with_name("threads.h"))]
    key = hashlib.sha256(repr((command, sorted(macros.splitlines()), sources)).encode())
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (it never raises)
    kept = Path(cache, "tokenbus", "kernels", f"{key.hexdigest()[:32]}.so")
    with suppress(OSError):
        return Library(kept)
    with suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=kept.parent if os.access(kept.parent, os.W_OK) else None) as folder:
        built = Path(folder, kept.name)
        _run([*command, "-shared", str(SOURCE), "-o", str(built), "-lm"])
        library = Library(built)
        with suppress(OSError), built.open("rb") as file:
            os.fsync(file.fileno())  # Loading a library that a power cut has truncated would crash.
            built.replace(kept)
        return library


def _run(command: list[str]) -> str:
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", check=True, timeout=_COMPILER_TIMEOUT
    ).stdout
