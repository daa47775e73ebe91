"""Describes a loaded network without its tensors, so that another process can have it over the same memory.

Pickling the network as it is, after any packing, is what lets every family and format be shared without
code of its own. A pickle passes only from one executor to the next, through their supervisor.
"""

import io
import pickle
import pkgutil
from collections.abc import Mapping
from typing import Any

import torch

from tokenbus.kernels.backend import Op
from tokenbus.kernels.cpu.library import library_for
from tokenbus.kernels.gemm.cpu import Halves, Panels
from tokenbus.stages.executor.worker.device import is_scratch


class Description(pickle.Pickler):
    """`pickled` refers to `tensors` by index, and to the `known` objects by name."""

    def __init__(self, value: object, device: torch.device, known: Mapping[str, object]) -> None:
        super().__init__(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self._device, self._references = device, {id(one): name for name, one in known.items()}
        self._indices: dict[int, int] = {}
        self.tensors: list[torch.Tensor] = []
        self.opaque_bytes = 0
        """Of weights that oneDNN or FBGEMM keeps in memory of its own. With any, `pickled` is of no use."""
        self.dump(value)
        self.pickled = file.getvalue()

    def persistent_id(self, value: Any) -> int | str | None:
        if isinstance(value, Halves) or (isinstance(value, torch.Tensor) and value.is_mkldnn):
            self.opaque_bytes += 2 * value.shape.numel()
            return "opaque"
        if not isinstance(value, torch.Tensor):
            return self._references.get(id(value))
        if value.device != self._device or not value.numel() or is_scratch(value):
            return None  # It is copied.
        if id(value) not in self._indices:
            self._indices[id(value)] = len(self.tensors)
            self.tensors.append(value)
        return self._indices[id(value)]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Op):
            return pkgutil.resolve_name, (f"{value.kernel.__module__}:{value.kernel.__name__}",)
        if isinstance(value, Panels):
            return _panels, (value.packed, value.shape, value.dtype)
        return NotImplemented


def _panels(packed: torch.Tensor, shape: torch.Size, dtype: torch.dtype) -> Panels:
    if (library := library_for(dtype)) is None:
        raise OSError("the CPU's kernels cannot be built")
    return Panels(packed, shape, dtype, library)


def restore(pickled: bytes, tensors: list[torch.Tensor], known: Mapping[str, object]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: int | str) -> object:
            return tensors[reference] if isinstance(reference, int) else known[reference]

    return Unpickler(io.BytesIO(pickled)).load()
