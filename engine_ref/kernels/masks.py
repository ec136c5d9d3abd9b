"""Applies grammars' masks in one pass over the logits. `plain_masks.py` has the twin."""

import triton.language as tl
from torch import Tensor

from engine_ref.kernels.launch import Pointer, jit

BLOCK = 4096


def masked(logits: Tensor, bits: Tensor, masks: Tensor) -> Tensor:
    count, vocab_size = logits.shape
    out = logits.new_empty(count, vocab_size)
    mask_logits_kernel[(-(-vocab_size // BLOCK), count)](
        out, logits, bits, masks, vocab_size, bits.shape[1], BLOCK
    )
    return out


@jit
def mask_logits_kernel(
    out: Pointer,
    logits: Pointer,
    bits: Pointer,
    masks: Pointer,
    VOCAB: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    ids, row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    mask = tl.load(masks + row).to(tl.int64)
    words = tl.load(bits + mask * WORDS + ids // 32, (ids < VOCAB) & (mask >= 0), -1)
    values = tl.load(logits + row * VOCAB + ids, ids < VOCAB).to(tl.float32)
    values = tl.where((words >> (ids % 32)) & 1 != 0, values, float("-inf"))
    tl.store(out + row * VOCAB + ids, values, ids < VOCAB)
