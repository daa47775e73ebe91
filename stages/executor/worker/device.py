"""Choosing a device, and moving data to and from it without ever waiting for it.

Several executors or ranks on one machine get a GPU each or, on the CPU, a part of the cores.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from tokenbus.infra.errors import StartupError

Allocator = Callable[[Sequence[int], torch.dtype, torch.device], torch.Tensor]
"""Such as `zeros`."""


def choose_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    gpus = torch.cuda.device_count() if kind != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if int(index or 0) >= gpus:
        raise StartupError(f"--device {name} is not available: torch sees {gpus} GPUs. Pass --device auto.")
    device = torch.device("cuda", int(index or 0))
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise StartupError(f"{torch.cuda.get_device_name(device)} is older than Ampere. Pass --device cpu.")
    torch.cuda.set_device(device)
    return device


def device_of_replica(device: str, index: int, count: int, gpus: int) -> str:
    """With `cuda:N`, the replicas take the GPUs from N on."""
    kind, _, first = device.partition(":")
    on_gpu = kind == "cuda" or (kind == "auto" and gpus > 0)
    if count == 1 or not on_gpu or not (first or "0").isdecimal():
        return device
    start = int(first or 0)
    if start + count > gpus:
        raise StartupError(
            f"The executors and their ranks need {count} GPUs from cuda:{start} on, and torch sees {gpus} "
            "in all. Give fewer --replicas, a lower --tensor-parallel-size, or --device cpu."
        )
    return f"cuda:{start + index}"


def take_share(device: str, index: int, count: int) -> str:
    """Limit this process's threads, and return its device."""
    if count == 1:
        return device
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // count, 1))
    gpus = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
    return device_of_replica(device, index, count, gpus)


def upload_into(target: torch.Tensor, values: npt.NDArray[Any]) -> None:
    """The copy takes its place in the stream, and `values` may be changed at once."""
    source = torch.from_numpy(values)
    target.copy_(source.pin_memory() if target.is_cuda else source, non_blocking=True)


def upload(values: npt.ArrayLike, device: torch.device, dtype: npt.DTypeLike = np.int32) -> torch.Tensor:
    source = torch.from_numpy(np.array(values, dtype))
    return source.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else source


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A host copy, which is valid once a `Fence` made after it has passed."""
    return tensor.to("cpu", non_blocking=True, copy=True)


class Fence:
    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """On the CPU, pages take no memory until they are written."""
    if device.type != "cpu" or 0 in shape:
        return torch.zeros(*shape, dtype=dtype, device=device)
    return torch.from_numpy(np.zeros(int(np.prod(shape)) * dtype.itemsize, np.uint8)).view(dtype).view(*shape)


def scratch(tensor: torch.Tensor) -> torch.Tensor:
    """Marks a layer's tensor that steps write to. A standby has its own, where it shares all others."""
    vars(tensor)["is_scratch"] = True
    return tensor


def is_scratch(tensor: torch.Tensor) -> bool:
    return "is_scratch" in vars(tensor)


class SlotColumn:
    """A setting with one entry a slot. It is edited in `host`, and `push` brings it to the device."""

    def __init__(self, shape: int | tuple[int, ...], dtype: npt.DTypeLike, device: torch.device) -> None:
        self.host: npt.NDArray[Any] = np.zeros(shape, dtype)
        self.device = upload(self.host, device, dtype)

    def push(self) -> None:
        upload_into(self.device, self.host)
