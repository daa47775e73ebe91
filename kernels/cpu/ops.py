"""Gives operations their kernels in C. Importing this module is what switches them on.

A reference is a dozen PyTorch calls, whose number is what a small model's step costs. A kernel is one call.
It takes the common case, and leaves the rest to the reference, such as an FP8 cache or float64.
"""

import ctypes
from dataclasses import replace

import torch

from tokenbus.kernels.attention.paged import attention
from tokenbus.kernels.attention.rope import HeadNorm, rope_and_store
from tokenbus.kernels.cpu.library import address, library_of, start_build
from tokenbus.kernels.gemm.cpu import Dense, Finish, Panels, cpu_has_bfloat16
from tokenbus.kernels.gemm.matmul import Epilogue, matmul
from tokenbus.kernels.layout import KVCache, Layout, SampleRows
from tokenbus.kernels.norm import rms_norm
from tokenbus.kernels.sampling.gumbel import sample

_FINISHES = {Epilogue.STORE: Finish.STORE, Epilogue.ADD: Finish.ADD}
"""An activation is a call of its own, so that a row has the same bits beside an adapter's rows."""


def prepare_cpu_kernels() -> None:
    """Start the builds that this processor is likely to need. Logits are float32 in any model."""
    start_build(torch.float32)
    if cpu_has_bfloat16():
        start_build(torch.bfloat16)


@matmul.on_cpu
def _matmul(
    x: torch.Tensor, weight: Dense, out: torch.Tensor, bias: torch.Tensor | None, epilogue: Epilogue
) -> None:
    if isinstance(weight, Panels) and out.dtype == x.dtype and epilogue in _FINISHES:
        weight.multiply(x, out, bias, _FINISHES[epilogue])
    elif isinstance(weight, Panels) and out.dtype == torch.float32 and epilogue is Epilogue.STORE:
        weight.multiply(x, out, bias, Finish.STORE_FLOAT32)
    else:
        matmul.reference(x, weight, out, bias, epilogue)


@rms_norm.on_cpu
def _rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    if not (library := library_of(x, weight)):
        return rms_norm.reference(x, weight, eps)
    out, width = torch.empty_like(x), x.shape[-1]
    tensors = x.data_ptr(), weight.data_ptr(), out.data_ptr()
    library.rms_norm(*tensors, x.numel() // width, width, eps, torch.get_num_threads())
    return out


def _paged(cache: KVCache, layout: Layout) -> ctypes.Array[ctypes.c_int64]:
    """A `struct paged`."""
    pointers = [tensor.data_ptr() for tensor in (*cache, layout.slots, layout.positions)]
    return (ctypes.c_int64 * 9)(*pointers, cache.block_table.stride(0), *cache.keys.shape[1:])


@rope_and_store.on_cpu
def _rope_and_store(
    qkv: torch.Tensor,
    cache: KVCache,
    layout: Layout,
    angles: torch.Tensor | None,
    norm: HeadNorm | None,
    projected: torch.Tensor | None = None,
) -> None:
    library = library_of(qkv, cache.keys, cache.values, *(norm[:2] if norm else ()))
    (rows, width), (_, kv_heads, _, size) = qkv.shape, cache.keys.shape
    turns_whole_heads = angles is None or (angles.shape[1] == size and angles.dtype == torch.float32)
    if not library or projected is not None or not turns_whole_heads or (norm and norm.values):
        rope_and_store.reference(qkv, cache, layout, angles, norm, projected)
        return
    query_norm, key_norm, eps = norm[:3] if norm else (None, None, 0.0)
    library.rope_and_store(
        qkv.data_ptr(),
        _paged(cache, layout),
        address(angles),
        address(query_norm),
        address(key_norm),
        rows,
        width // size - 2 * kv_heads,
        eps,
        torch.get_num_threads(),
    )


def _decode_rows(layout: Layout) -> int:
    return int(layout.sizes[0])


@attention.on_cpu
def _attention(
    qkv: torch.Tensor, cache: KVCache, layout: Layout, window: int, sinks: torch.Tensor | None = None
) -> torch.Tensor:
    """Prefill chunks are left to PyTorch, which attends by matrix products."""
    (rows, width), (_, kv_heads, _, size) = qkv.shape, cache.keys.shape
    library = library_of(qkv, cache.keys, cache.values, *(() if sinks is None else (sinks,)))
    decodes = layout.once(_decode_rows)
    if not library or not decodes or size % library.lanes:
        return attention.reference(qkv, cache, layout, window, sinks)
    heads = width // size - 2 * kv_heads
    if decodes == rows:
        out = qkv.new_empty(rows, heads * size)
    else:
        out = attention.reference(qkv, cache, layout.once(_without_decodes), window, sinks)
    paged, threads = _paged(cache, layout), torch.get_num_threads()
    library.attend(qkv.data_ptr(), paged, address(sinks), out.data_ptr(), decodes, heads, window, threads)
    return out


def _without_decodes(layout: Layout) -> Layout:
    """The same step, with padding in place of the rows that decode."""
    slots = layout.slots.clone()
    slots[: _decode_rows(layout)] = -1
    return replace(layout, slots=slots, sizes=torch.zeros_like(layout.sizes), _derived={})


@sample.on_cpu
def _sample(
    logits: torch.Tensor,
    rows: SampleRows,
    temperatures: torch.Tensor,
    seeds: torch.Tensor,
    cutoffs: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    if not (library := library_of(logits, temperatures, *(() if cutoffs is None else (cutoffs,)))):
        sample.reference(logits, rows, temperatures, seeds, cutoffs, out)
        return
    tensors = logits, rows.slots, rows.positions, temperatures, seeds, cutoffs, out
    library.sample(*map(address, tensors), *logits.shape, torch.get_num_threads())
