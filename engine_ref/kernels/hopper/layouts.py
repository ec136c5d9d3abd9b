"""Says which thread holds which number of a tile, for the kernels of this folder."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from engine_ref.kernels import fp8

DTYPES = {fp8.DTYPE: gl.float8e4nv, torch.bfloat16: gl.bfloat16, torch.float16: gl.float16}

jit: Callable[..., Any] = gluon.jit
at_compile_time: Callable[[Callable[..., Any]], Any] = gluon.constexpr_function


def jit_for_any(size: str) -> Callable[[Callable[..., None]], Any]:
    """Compile one variant of a kernel, whatever the value of this argument."""
    return partial(jit, do_not_specialize=[size])


@at_compile_time
def by_rows(columns: int, bits: int, warps: int) -> gl.BlockedLayout:
    """Give each thread 16 bytes of a row, so that a warp reads or writes whole cache lines."""
    per_thread = min(128 // bits, columns)
    lanes = min(32, columns // per_thread)
    return gl.BlockedLayout([1, per_thread], [32 // lanes, lanes], [warps, 1], [1, 0])


@at_compile_time
def warpgroup_product(columns: int, bits: int, warps: int) -> gl.NVMMADistributedLayout:
    """Lay out the result of a product of `bits`-wide numbers, as groups of four warps make it."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 256 // bits])


@at_compile_time
def swizzled(rows: int, columns: int, dtype: gl.dtype) -> gl.NVMMASharedLayout:
    """Lay a tile out in shared memory as the tensor cores read it."""
    return gl.NVMMASharedLayout.get_default_for([rows, columns], dtype)


@jit
def indices(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """Number a tile's rows and its columns."""
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows, gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
