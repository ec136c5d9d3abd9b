"""Passes buffers in shared memory between warps that fill them and warps that read them.

A ring is a tuple: its buffers, a barrier for each that says "filled", and one that says "free".
Both sides count their turns, and turn `n` uses buffer `n` modulo the ring's size.
"""

import triton.experimental.gluon.language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from engine_ref.kernels.hopper.layouts import jit


@jit
def make_ring(
    buffers: gl.shared_memory_descriptor, WRITERS: gl.constexpr, READERS: gl.constexpr
) -> gl.tuple:
    """Give each buffer its barriers, which wait for these numbers of arrivals."""
    STAGES: gl.constexpr = buffers.shape[0]
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=WRITERS)
        mbarrier.init(free.index(stage), count=READERS)
    return buffers, filled, free


@jit
def to_fill(ring: gl.tuple, turn: int) -> gl.tuple:
    """Wait until the ring's next buffer is free. Gives it, and the barrier to tell when filled."""
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[2].index(turn % STAGES), (turn // STAGES + 1) % 2)
    return ring[0].index(turn % STAGES), ring[1].index(turn % STAGES)


@jit
def to_read(ring: gl.tuple, turn: int) -> gl.shared_memory_descriptor:
    """Wait until the ring's next buffer is filled, and give it."""
    STAGES: gl.constexpr = ring[0].shape[0]
    mbarrier.wait(ring[1].index(turn % STAGES), turn // STAGES % 2)
    return ring[0].index(turn % STAGES)


@jit
def release(ring: gl.tuple, turn: int, wanted: gl.tensor = True) -> None:
    """Tell the writers that this reader is done with a buffer."""
    mbarrier.arrive(ring[2].index(turn % ring[0].shape[0]), pred=wanted)
