"""Shares a machine among its executors: a GPU each or, on the CPU, a part of the cores."""

import os

import torch

from tokenbus.infra.errors import StartupError


def choose_device(name: str) -> torch.device:
    kind, _, index = name.partition(":")
    gpus = torch.cuda.device_count() if kind != "cpu" and torch.cuda.is_available() else 0
    if name == "cpu" or (name == "auto" and not gpus):
        return torch.device("cpu")
    if kind not in ("auto", "cuda") or not (index or "0").isdecimal():
        raise StartupError(f"--device {name} is not known. Pass auto, cpu, cuda or cuda:N.")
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
            f"--replicas executor={count} needs {count} GPUs from cuda:{start} on, and torch sees {gpus} "
            "in all. Give fewer replicas, or --device cpu."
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
