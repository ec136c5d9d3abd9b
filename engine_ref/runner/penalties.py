"""Applies penalties and bias after the graph has run, to the rows that ask for them."""

import numpy as np
import torch
from torch import Tensor

from engine_ref.core.plan import Sampling
from engine_ref.runner.transfer import upload


def is_penalised(sampling: Sampling, position: int) -> bool:
    params = sampling.params
    return bool(params.penalises or params.logit_bias or _banned(sampling, position))


def penalise(
    logits: Tensor,
    samplings: list[Sampling],
    planned: list[int],  # The positions as the host knows them, which may be too early.
    positions: Tensor,
    history: Tensor,  # [row, position]
) -> Tensor:
    """Apply the bias and then the penalties, in vLLM's order."""
    logits = logits.float()
    _add_bias(logits, samplings)
    _ban_early_stops(logits, samplings, planned, positions)
    if any(sampling.params.penalises for sampling in samplings):
        logits = _discourage_repeats(logits, samplings, positions, history)
    return logits


def _banned(sampling: Sampling, position: int) -> frozenset[int]:
    too_soon = position - sampling.prompt_len < sampling.params.min_tokens
    return sampling.stop_ids if too_soon else frozenset()


def _ban_early_stops(
    logits: Tensor, samplings: list[Sampling], planned: list[int], positions: Tensor
) -> None:
    bans = [
        (row, token, sampling.prompt_len + sampling.params.min_tokens)
        for row, (sampling, position) in enumerate(zip(samplings, planned, strict=True))
        for token in _banned(sampling, position)
    ]
    if bans:
        rows, tokens, until = upload(bans, logits.device, np.int64).unbind(1)
        logits[rows, tokens] += torch.where(positions[rows] < until, -torch.inf, 0)


def _add_bias(logits: Tensor, samplings: list[Sampling]) -> None:
    places, biases = [], []
    for row, sampling in enumerate(samplings):
        for token, bias in (sampling.params.logit_bias or {}).items():
            places.append((row, token))
            biases.append(bias)
    if places:
        rows, tokens = upload(places, logits.device, np.int64).unbind(1)
        logits[rows, tokens] += upload(biases, logits.device, np.float32)


def _columns(rows: list[tuple[float, ...]], device: torch.device) -> tuple[Tensor, ...]:
    """Upload each setting as a tensor of [row, 1]."""
    return upload(rows, device, np.float32)[:, :, None].unbind(1)


def _discourage_repeats(
    logits: Tensor, samplings: list[Sampling], positions: Tensor, history: Tensor
) -> Tensor:
    settings: list[tuple[float, ...]] = [
        (each.prompt_len, p.repetition_penalty, p.frequency_penalty, p.presence_penalty)
        for each in samplings
        for p in [each.params]
    ]
    prompt_len, repetition, frequency, presence = _columns(settings, logits.device)
    span, ids = torch.arange(history.shape[1], device=logits.device), history.long()
    written = span < positions[:, None]
    seen = torch.zeros_like(logits).scatter_add_(1, ids, written.float()) > 0
    generated = torch.zeros_like(logits).scatter_add_(
        1, ids, (written & (span >= prompt_len)).float()
    )
    discouraged = torch.where(logits > 0, logits / repetition, logits * repetition)
    return (
        torch.where(seen, discouraged, logits) - frequency * generated - presence * (generated > 0)
    )
