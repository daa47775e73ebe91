"""Device memory that a file descriptor stands for. It lasts while any process has that file open, or maps it.

On a CPU the file is a memfd. On a GPU it comes from CUDA's virtual memory API: memory that PyTorch shares
by its own IPC belongs to the process that allocated it, and that is the process whose death must not matter.
"""

import ctypes
import mmap
import os
import weakref
from contextlib import suppress
from typing import Any

import torch

PAGE = 2**21
"""A GPU's unit of mapping, and a CPU's huge page."""
_MAP_FIXED, _MAP_NORESERVE, _MADV_COLLAPSE = 0x10, 0x4000, 25
_gpu_mappings: "weakref.WeakSet[_GpuMapping]" = weakref.WeakSet()


class Segment:
    def __init__(
        self, size: int, device: torch.device, fd: int | None = None, *, writable: bool = True
    ) -> None:
        """Maps a file, which it owns from now on. Without one it makes one, whose bytes are not cleared.

        The mapping lasts as long as any view of `data`.
        """
        self.size = _whole_pages(size)
        self._mapping = (_GpuMapping if device.type == "cuda" else _CpuMapping)(
            self.size, device, fd, writable
        )
        self.fd, self.data = self._mapping.fd, self._mapping.tensor()
        weakref.finalize(self, os.close, self.fd)

    def shrink(self, size: int) -> None:
        """For a CPU's segment whose end has not been touched."""
        self.size = _whole_pages(size)
        self.data = self.data[: self.size]

    def clear(self) -> None:
        if isinstance(self._mapping, _CpuMapping):  # Its pages then take no memory until they are used.
            self._mapping.advise(mmap.MADV_REMOVE, 0, self.size)
        else:
            self.data.zero_()

    def use_huge_pages(self, start: int = 0, end: int | None = None) -> None:
        """For memory that is all in use. Linux gives shared memory none unless it is asked in this way."""
        if isinstance(self._mapping, _CpuMapping):
            start, end = start - start % PAGE, _whole_pages(end or self.size)
            self.data[start:end:PAGE].sum()  # A huge page replaces at least one small one.
            with suppress(OSError):
                self._mapping.advise(_MADV_COLLAPSE, start, end)


def mapped_gpu_bytes() -> int:
    """PyTorch does not count these among the bytes that it has reserved."""
    return sum(mapping.size for mapping in _gpu_mappings)


def _whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


class _CpuMapping:
    def __init__(self, size: int, _: torch.device, fd: int | None, writable: bool) -> None:
        if fd is None:
            os.ftruncate(fd := os.memfd_create("tokenbus-shared"), size)
        self.fd = fd
        # Huge pages need an aligned address, which Python's mmap cannot ask for. So it only reserves a range.
        self._range, self._size = mmap.mmap(-1, size + PAGE, mmap.MAP_PRIVATE | _MAP_NORESERVE), size
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._range))
        self._start, access = -first % PAGE, mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        map_at = ctypes.CDLL(None, use_errno=True).mmap
        map_at.restype, map_at.argtypes = ctypes.c_long, [ctypes.c_long] * 6
        if map_at(first + self._start, size, access, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) == -1:
            raise OSError(os.strerror(ctypes.get_errno()))

    def tensor(self) -> torch.Tensor:
        return torch.frombuffer(self._range, dtype=torch.uint8, count=self._size, offset=self._start)

    def advise(self, advice: int, start: int, end: int) -> None:
        self._range.madvise(advice, self._start + start, end - start)


class _GpuMapping:
    def __init__(self, size: int, device: torch.device, fd: int | None, writable: bool) -> None:
        cu, self.size, self._device = _driver(device), size, device
        as_file = cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
        if fd is None:
            wanted = cu.CUmemAllocationProp()
            wanted.type = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
            wanted.requestedHandleTypes = as_file
            _place(cu, wanted.location, device)
            handle = _call(cu.cuMemCreate, size, wanted, 0)
        else:
            handle = _call(cu.cuMemImportFromShareableHandle, fd, as_file)
        try:
            self._address = int(_call(cu.cuMemAddressReserve, size, PAGE, 0, 0))
            self.fd = int(_call(cu.cuMemExportToShareableHandle, handle, as_file, 0)) if fd is None else fd
            _call(cu.cuMemMap, self._address, size, 0, handle, 0)
        finally:
            cu.cuMemRelease(handle)
        weakref.finalize(self, _unmap, self._address, size, device).atexit = False
        _gpu_mappings.add(self)
        access, flags = cu.CUmemAccessDesc(), cu.CUmemAccess_flags
        _place(cu, access.location, device)
        access.flags = (
            flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE if writable else flags.CU_MEM_ACCESS_FLAGS_PROT_READ
        )
        _call(cu.cuMemSetAccess, self._address, size, [access], 1)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": (self.size,), "typestr": "|u1", "data": (self._address, False), "version": 2}

    def tensor(self) -> torch.Tensor:
        data = torch.as_tensor(self, device=self._device)  # which keeps this object alive
        if data.data_ptr() != self._address:
            raise OSError("PyTorch has copied the memory instead of using it")
        return data


def _driver(device: torch.device) -> Any:
    from cuda.bindings import driver  # It comes with PyTorch's builds for CUDA.

    torch.cuda.synchronize(device)  # which also gives this thread the device's context
    return driver


def _call(function: Any, *arguments: object) -> Any:
    status, *result = function(*arguments)
    if status.value:
        raise OSError(f"{function.__name__} gives {status.name}")
    return result[0] if result else None


def _place(cu: Any, location: Any, device: torch.device) -> None:
    location.type, location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index


def _unmap(address: int, size: int, device: torch.device) -> None:
    cu = _driver(device)
    cu.cuMemUnmap(address, size)
    cu.cuMemAddressFree(address, size)
