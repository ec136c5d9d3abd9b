"""Applies grammars' masks in plain torch: the oracle of `masks.py`, and the CPU's path."""

import torch
from torch import Tensor


def masked(logits: Tensor, bits: Tensor, masks: Tensor) -> Tensor:
    """Copy the logits, with minus infinity for each token that is forbidden.

    `bits` is [mask, token // 32], with a set bit for each allowed token. `masks` has each draw's
    index in it, or -1 where the draw has no mask.
    """
    places = torch.arange(32, dtype=torch.int32, device=bits.device)
    allowed = (bits[masks, :, None] >> places & 1).flatten(1)[:, : logits.shape[1]]
    return logits.masked_fill((allowed == 0) & (masks >= 0)[:, None], -torch.inf)
