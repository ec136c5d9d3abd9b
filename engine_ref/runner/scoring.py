"""Computes logprobs and sampled logits from the model's own distribution, on the device."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_ref.core.messages import Scores
from engine_ref.runner.transfer import download, upload


class Wanted(NamedTuple):
    """The scores to report for one row of logits."""

    top: int
    draws: int
    seed: int
    position: int


def score(logits: Tensor, tokens: Tensor, wanted: list[Wanted]) -> Callable[[], list[Scores]]:
    logprobs = logits.float().log_softmax(-1)
    top = logprobs.topk(min(logits.shape[1], max(want.top for want in wanted)))
    drawn = _draw(logprobs, wanted)
    chosen = logprobs.gather(1, tokens.long()[:, None])[:, 0]
    wait = download(chosen, top.indices, top.values, drawn, logprobs.gather(1, drawn))
    return lambda: [_scores(*row) for row in zip(wanted, *wait(), strict=True)]


def _draw(logprobs: Tensor, wanted: list[Wanted]) -> Tensor:
    """Draw tokens with replacement, by inverting the distribution function.

    The random numbers have nothing to do with the sampler's noise, which would bias the counts.
    """
    most = max(want.draws for want in wanted)
    if not most:
        return logprobs.new_empty((len(wanted), 0), dtype=torch.int64)
    uniform = [np.random.default_rng((want.seed, want.position)).random(most) for want in wanted]
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
    levels = upload(uniform, logprobs.device, np.float64) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, levels, right=True).clamp_(max=logprobs.shape[1] - 1)


def _scores(
    want: Wanted,
    logprob: float,
    top_ids: list[int],
    top_logprobs: list[float],
    drawn: list[int],
    drawn_logprobs: list[float],
) -> Scores:
    logprob_of = dict(zip(drawn, drawn_logprobs, strict=True))
    counts = Counter(drawn[: want.draws]).most_common()
    top = list(zip(top_ids, top_logprobs, strict=True))[: want.top]
    return Scores(logprob, top, [(token, count, logprob_of[token]) for token, count in counts])
