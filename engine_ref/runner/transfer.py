"""Copies between host and device without making the host wait.

Pinned memory comes from torch's caching allocator, which hands a buffer out again only after the
copies that use it have ended. So each step in flight has staging buffers of its own.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def staged(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    """Put the values in pinned memory. If they are there already, the caller must leave them."""
    array = np.require(values, dtype, ["WRITEABLE"])
    tensor = torch.from_numpy(array)
    if device.type != "cuda" or tensor.is_pinned():
        return tensor
    # numpy copies on this thread. For a large array, torch would wake a thread on every core.
    pinned = torch.empty_like(tensor, pin_memory=True)
    pinned.numpy()[...] = array
    return pinned


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    return staged(values, device, dtype).to(device, non_blocking=True)


def download(first: Tensor, *others: Tensor | None) -> Callable[[], list[Any]]:
    """Start copying now. The function that is returned waits, and gives each tensor as a list."""
    copies = [
        None if tensor is None else tensor.to("cpu", non_blocking=True, copy=True)
        for tensor in (first, *others)
    ]
    done = torch.cuda.current_stream().record_event() if first.is_cuda else None

    def wait() -> list[Any]:
        if done:
            done.synchronize()
        return [None if copy is None else copy.tolist() for copy in copies]

    return wait
