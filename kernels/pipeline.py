"""What the Gluon kernels share. In each, one warp copies tiles into a ring of buffers in shared memory, and
groups of four warps multiply them.

A turn counts uses of the ring: turn t has buffer t % stages. Each buffer has two barriers, which say that
its copies have arrived and that every group has read it.
"""

from typing import Any

import torch

from tokenbus.kernels.backend import GluonDescriptor, gl, gluon, hopper

# The second names are those of Triton 3.6.
_async_load = getattr(hopper.tma, "async_load", None) or hopper.tma.async_copy_global_to_shared
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


def describe_tiles(matrix: torch.Tensor, rows: int, columns: int, *, swizzled: bool = True) -> Any:
    """For copies of that many rows and columns. Scales need no swizzle, since no tensor core reads them."""
    layout = gl.NVMMASharedLayout(
        128 if swizzled and matrix.dtype != torch.float32 else 0, 8 * matrix.itemsize
    )
    return GluonDescriptor.from_tensor(matrix, [rows, columns], layout)


@gluon.jit
def buffers_for(tiles: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    shape: gl.constexpr = [COUNT, tiles.block_shape[0], tiles.block_shape[1]]
    return gl.allocate_shared_memory(tiles.dtype, shape, tiles.layout)


@gluon.jit
def new_ring(STAGES: gl.constexpr, GROUPS: gl.constexpr) -> gl.tensor:
    """The barriers: those for arrived copies, and those for finished reads."""
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        hopper.mbarrier.init(filled.index(stage), 1)
        hopper.mbarrier.init(emptied.index(stage), GROUPS)
    hopper.fence_async_shared()
    return filled, emptied


@gluon.jit
def _stage_of(ring: gl.tensor, turn: gl.tensor) -> gl.tensor:
    """The turn's buffer, and the parity of the times that the ring has gone round."""
    STAGES: gl.constexpr = ring[0].shape[0]
    count = gl.to_tensor(turn).to(gl.uint32)
    return (count % STAGES).to(gl.int32), (count // STAGES & 1).to(gl.int32)


@gluon.jit
def wait_until_free(ring: gl.tensor, turn: gl.tensor) -> gl.tensor:
    """Returns the index of the turn's buffer."""
    stage, parity = _stage_of(ring, turn)
    hopper.mbarrier.wait(ring[1].index(stage), parity ^ 1)
    return stage


@gluon.jit
def publish(ring: gl.tensor, stage: gl.tensor) -> None:
    """Hand a buffer that was filled by plain stores to the tensor cores."""
    hopper.fence_async_shared()
    barrier()
    hopper.mbarrier.arrive(ring[0].index(stage))


@gluon.jit
def claim(ring: gl.tensor, turn: gl.tensor, BYTES: gl.constexpr) -> gl.tensor:
    """`wait_until_free`, for copies of BYTES in all."""
    stage = wait_until_free(ring, turn)
    hopper.mbarrier.expect(ring[0].index(stage), BYTES)
    return stage


@gluon.jit
def copy_tile(ring: gl.tensor, stage: gl.tensor, tiles: gl.tensor, at: gl.tensor, buffer: gl.tensor) -> None:
    _async_load(tiles, at, ring[0].index(stage), buffer)


@gluon.jit
def receive(ring: gl.tensor, turn: gl.tensor) -> gl.tensor:
    """Wait for the turn's copies, and return their buffer's index."""
    stage, parity = _stage_of(ring, turn)
    hopper.mbarrier.wait(ring[0].index(stage), parity)
    return stage


@gluon.jit
def release(ring: gl.tensor, stage: gl.tensor) -> None:
    hopper.mbarrier.arrive(ring[1].index(stage))


@gluon.jit
def indices(M: gl.constexpr, N: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """A tile's rows, as a column, and its columns, as a row."""
    return gl.arange(0, M, gl.SliceLayout(1, layout))[:, None], gl.arange(0, N, gl.SliceLayout(0, layout))[
        None, :
    ]


@gluon.constexpr_function
def product_layout(columns: int, depth: int = 16) -> Any:
    """How a group holds a product of 64 rows. Each warp has 16 whole rows."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, depth])


@gluon.constexpr_function
def row_layout(columns: int) -> Any:
    """Eight adjacent columns a thread, for wide loads and stores."""
    across = min(columns // 8, 32)
    return gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [1, 0])
