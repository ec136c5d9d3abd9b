"""Applies grammars' masks in one pass over the logits. `plain_masks.py` has the twin."""

import triton.language as tl
from torch import Tensor

from engine_ref.kernels.launch import Pointer, jit

BLOCK = 4096


def masked(logits: Tensor, draws: Tensor, bits: Tensor, masks: Tensor) -> Tensor:
    vocab_size = logits.shape[1]
    out = logits.new_empty(len(draws), vocab_size)
    mask_logits_kernel[(-(-vocab_size // BLOCK), len(draws))](
        out, logits, draws, bits, masks, vocab_size, bits.shape[1], BLOCK
    )
    return out


@jit
def mask_logits_kernel(
    out: Pointer,
    logits: Pointer,
    draws: Pointer,
    bits: Pointer,
    masks: Pointer,
    VOCAB: tl.constexpr,
    WORDS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    ids, row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1).to(tl.int64)
    draw, mask = tl.load(draws + row).to(tl.int64), tl.load(masks + row).to(tl.int64)
    words = tl.load(bits + mask * WORDS + ids // 32, (ids < VOCAB) & (mask >= 0), -1)
    values = tl.load(logits + draw * VOCAB + ids, ids < VOCAB).to(tl.float32)
    values = tl.where((words >> (ids % 32)) & 1 != 0, values, float("-inf"))
    tl.store(out + row * VOCAB + ids, values, ids < VOCAB)
