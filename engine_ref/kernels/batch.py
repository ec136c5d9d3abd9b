"""One step's tokens as the kernels see them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from engine_ref.kernels.fp8 import Scaled

Activations = Tensor | Scaled  # [token, width], in FP8 if that is what the next product takes.


@dataclass(frozen=True)
class Batch:
    """Sequences of any length lie end to end, decodes first. All tensors are int32.

    A CUDA graph has fixed sizes, so every list may end in padding. Padding tokens belong to a
    spare row whose block table names a spare block: they need no masks, and harm nobody.
    """

    token_table: Tensor  # [row, position]
    block_table: Tensor  # [row, position // block size]

    rows: Tensor  # [token]
    positions: Tensor  # [token]
    totals: Tensor  # [2]: the numbers of real tokens and of decodes

    # Attention's work lists. Padding begins with -1.
    prefill_items: Tensor  # [item, 2]: first token, number of tokens
    prefix_items: Tensor  # [item, 5]: first sharer, number of sharers, part, start, end
    sharers: Tensor  # [sequence]: decodes' tokens, those with one prefix side by side
    # [item, 6]: token, start, end, the token's first item, its items, parts of prefix to merge
    decode_items: Tensor

    query_starts: Tensor  # [sequence + 1]: each sequence's first token
    is_short: bool  # It has only a few decodes, each of whose items is a single tile.
    # The most tokens that a decode may have, drafts included. Above 1, `decode_items` name each
    # decode by its index in `query_starts`, and may reach past its true position.
    width: int = 1


class LayerCache(NamedTuple):
    """In the model's dtype or in FP8, which needs no scales for numbers of this size."""

    keys: Tensor  # [block, position in the block, KV head, head dim]
    values: Tensor


class Linear(NamedTuple):
    """Its precision is data: the model makes the same calls for every kind."""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None
    scales: Tensor | None = None  # Of FP8 weights, as in `Scaled`.
    fp8_inputs: bool = False  # Each token's input is scaled to FP8 too.


class Norm(NamedTuple):
    weight: Tensor
    eps: float


class Rotary(NamedTuple):
    table: Tensor  # [position, head dim] in float32: the cosines, then the sines
    query_norm: Norm | None
    key_norm: Norm | None


class Experts(NamedTuple):
    gate_up: Tensor  # [expert, 2 × expert size, hidden]
    down: Tensor  # [expert, hidden, expert size]
    per_token: int
    renormalise: bool
    gate_up_scales: Tensor | None = None  # Of FP8 weights. The inputs stay as they are.
    down_scales: Tensor | None = None


class Draws(NamedTuple):
    """What to sample from each row of logits. The noise depends on nothing else."""

    rows: Tensor  # Where in the token table each token goes.
    positions: Tensor
    seeds: Tensor
    temperatures: Tensor  # float32. 0 is greedy, and padding is negative.
    top_ks: Tensor  # 0 keeps every token.
    top_ps: Tensor  # float32
    min_ps: Tensor  # float32


# (merged QKV [token, width], rotary, cache) -> queries. It puts the keys and values in the cache.
Rotate = Callable[[Tensor, Rotary, LayerCache], Tensor]
# (queries [token, head, dim], cache, window) -> [token, head, dim]. A window of 0 sees everything.
Attend = Callable[[Tensor, LayerCache, int], Tensor]
# Both at once: (merged QKV, rotary, cache, window) -> [token, head, dim].
RotateAttend = Callable[[Tensor, Rotary, LayerCache, int], Tensor]
