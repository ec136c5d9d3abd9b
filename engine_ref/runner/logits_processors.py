"""Applies masks and penalties, and computes scores, after a step's graph has run."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_ref.core.messages import Scores
from engine_ref.core.plan import Capacity, Chunk, Masks, Plan, Sampling, mask_bytes
from engine_ref.kernels import plain_masks
from engine_ref.kernels.batch import Draws
from engine_ref.model.decoder import Decoder, Hidden
from engine_ref.runner.penalties import is_penalised, penalise
from engine_ref.runner.scoring import Wanted, score
from engine_ref.runner.state import DeviceState
from engine_ref.runner.transfer import upload

PROMPT_POSITIONS_AT_ONCE = 128  # Each takes a whole row of logits.


class Draw(NamedTuple):
    number: int  # Its index among the step's draws.
    row: int
    position: int
    slack: int  # Its true position may be later by this much.


class LogitsProcessors:
    def __init__(self, model: Decoder, state: DeviceState, capacity: Capacity) -> None:
        self._model, self._state = model, state
        # One is enough, since a step's masks are begun only after the step before it has ended.
        size = capacity.max_draws * mask_bytes(capacity.vocab_size)
        buffer = torch.empty(size, dtype=torch.uint8, pin_memory=state.device.type == "cuda")
        self.mask_buffer = buffer.numpy().data
        self._rows: set[int] = set()  # Rows whose latest owner wants penalties or scores.
        self._masked = plain_masks.masked
        if state.device.type == "cuda":
            from engine_ref.kernels import masks  # A CPU install has no Triton.

            self._masked = masks.masked

    def draws(self, plan: Plan) -> list[Draw]:
        """List the draws that may need penalties or scores. Call this once for each plan."""
        for update in plan.updates:
            if update.sampling and _wants_more(update.sampling):
                self._rows.add(update.row)
            elif update.sampling:
                self._rows.discard(update.row)
        if not self._rows:
            return []
        return [
            Draw(index, *draw) for index, draw in enumerate(_draws(plan)) if draw[0] in self._rows
        ]

    def resample(
        self, special: list[Draw], masks: Masks, logits: Tensor, draws: Draws, tokens: Tensor
    ) -> None:
        """Draw again, with the same noise, wherever masks or penalties change the logits."""
        state, sample = self._state, self._model.ops.sample
        if masks.draws:  # All are drawn again, since picking some would cost the host more.
            bits = np.frombuffer(masks.bits, np.int32).reshape(len(masks.draws), -1)
            own = np.full(len(tokens), -1, np.int32)
            own[masks.draws] = range(len(bits))
            logits = logits[: len(tokens)]
            logits = self._masked(logits, upload(bits, state.device), upload(own, state.device))
            tokens.copy_(sample(logits, draws, state.token_table))
        penalised = [
            draw for draw in special if is_penalised(state.sampling[draw.row], draw.position)
        ]
        if penalised:
            picked = upload([draw.number for draw in penalised], state.device)
            subset = Draws(*(column.index_select(0, picked) for column in draws))
            changed = self._penalise(penalised, logits[picked], subset.positions)
            tokens[picked] = sample(changed, subset, state.token_table)

    def _penalise(self, chosen: list[Draw], logits: Tensor, positions: Tensor) -> Tensor:
        state = self._state
        _, rows, planned, slack = map(list, zip(*chosen, strict=True))
        history = state.token_table[upload(rows, state.device), : max(planned) + max(slack)]
        return penalise(logits, [state.sampling[row] for row in rows], planned, positions, history)

    def score_draws(
        self, chosen: list[Draw], logits: Tensor, tokens: Tensor
    ) -> Callable[[], dict[int, Scores]]:
        """Score the draws that ask for it. The scores come by each draw's index."""
        indices, wanted = [], []
        for index, row, position, _ in chosen:
            sampling = self._state.sampling[row]
            if sampling.top is not None or sampling.params.sample_logits:
                indices.append(index)
                count = sampling.params.sample_logits
                wanted.append(Wanted(sampling.top or 0, count, sampling.seed, position))
        if not indices:
            return dict
        picked = upload(indices, self._state.device)
        scores = score(logits[picked], tokens[picked], wanted)
        return lambda: dict(zip(indices, scores(), strict=True))

    def scored_chunks(self, plan: Plan) -> list[tuple[int, Chunk]]:
        """List the chunks whose prompt is to be scored, each with its first token in the step."""
        token, found = plan.decode_tokens, []
        for chunk in plan.chunks:
            if self._state.sampling[chunk.row].params.scores_prompt:
                found.append((token, chunk))
            token += chunk.count
        return found

    def score_prompt(self, first: int, chunk: Chunk, hidden: Hidden) -> Callable[[], list[Scores]]:
        sampling = self._state.sampling[chunk.row]
        params, end = sampling.params, min(chunk.start + chunk.count + 1, sampling.prompt_len)
        top, draws = params.prompt_logprobs or 0, params.sample_logits * params.sample_prompt_logits
        parts = []
        for start in range(chunk.start + 1, end, PROMPT_POSITIONS_AT_ONCE):
            positions = range(start, min(start + PROMPT_POSITIONS_AT_ONCE, end))
            before = first + start - 1 - chunk.start  # A token is scored by its predecessor.
            logits = self._model.logits(hidden.select(slice(before, before + len(positions))))
            tokens = self._state.token_table[chunk.row, start : positions.stop]
            wanted = [Wanted(top, draws, sampling.seed, position) for position in positions]
            parts.append(score(logits, tokens, wanted))
        return lambda: [scores for part in parts for scores in part()]


def _draws(plan: Plan) -> Iterator[tuple[int, int, int]]:
    """Give the row, the position and the slack of each token that the step samples."""
    none = [0] * len(plan.decode_rows)
    decodes = plan.decode_rows, plan.decode_positions, plan.drafts or none, plan.slack or none
    for row, position, drafts, slack in zip(*decodes, strict=True):
        for place in range(1 + drafts):
            yield row, position + 1 + place, slack
    yield from ((chunk.row, chunk.start + chunk.count, 0) for chunk in plan.chunks if chunk.samples)


def _wants_more(sampling: Sampling) -> bool:
    scores = sampling.top is not None or sampling.params.sample_logits > 0
    return scores or is_penalised(sampling, sampling.prompt_len)
