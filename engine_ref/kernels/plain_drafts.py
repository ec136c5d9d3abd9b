"""The bookkeeping of speculation in plain torch: the oracle of `drafts.py`, and the CPU's path.

Each function works on the step's first `decodes` sequences. `heads` holds, for each row, the
position of its newest token after its last step that speculated.
"""

import torch
from torch import Tensor

from engine_ref.kernels.batch import Batch

LONGEST_MATCH = 6  # Tokens.


def place(
    batch: Batch, decodes: int, draw_positions: Tensor, slack: Tensor, heads: Tensor, offset: int
) -> None:
    """Move each decode that has slack to its row's head, plus `offset`."""
    firsts, counts = batch.query_starts[:decodes], batch.query_starts[: decodes + 1].diff()
    shifts = (heads[batch.rows[firsts]] + offset - batch.positions[firsts]) * (slack[:decodes] > 0)
    shifts = shifts.repeat_interleave(counts)
    batch.positions[: len(shifts)] += shifts
    draw_positions[: len(shifts)] += shifts


def look_up(batch: Batch, decodes: int) -> None:
    """Draft what followed the latest of the longest earlier matches of each row's last tokens.

    A match near the end repeats with its own period. Without a match, the last token repeats.
    """
    runs = _Runs(batch, decodes)
    history = batch.token_table[runs.rows, : int(runs.positions.max()) + 1]
    ends, newest = torch.arange(history.shape[1], device=history.device), runs.positions[:, None]
    matching, lengths = ends < newest, torch.zeros_like(history)
    for back in range(LONGEST_MATCH):
        wanted = history.gather(1, (newest - back).clamp(min=0))
        matching = matching & (ends >= back) & (history.roll(back, 1) == wanted)
        lengths += matching
    end = torch.where(ends < newest, lengths * len(ends) + ends, -1).argmax(1, keepdim=True)
    end = torch.minimum(end, newest - 1)
    drafts = history.gather(1, end + 1 + runs.places % (newest - end))
    runs.write(drafts, runs.places < runs.drafts[:, None])


def accept(batch: Batch, decodes: int, tokens: Tensor, heads: Tensor, pinned: int) -> Tensor:
    """Count each decode's leading drafts that equal the sampled `tokens`, and move its head.

    If `pinned` is not negative, that many drafts are accepted whatever their values.
    """
    runs = _Runs(batch, decodes)
    places = torch.minimum(runs.places, runs.drafts[:, None])
    sampled = tokens[runs.firsts[:, None] + places]
    drafted = batch.token_table[runs.rows[:, None], runs.positions[:, None] + 1 + places]
    right = runs.places < pinned if pinned >= 0 else sampled == drafted
    accepted = (right & (runs.places < runs.drafts[:, None])).cumprod(1).sum(1)
    runs.write(sampled, runs.places <= accepted[:, None])
    heads[runs.rows] = (runs.positions + accepted + 1).int()
    return accepted.int()


class _Runs:
    """Each decode's first token in the step, its row, its position and its number of drafts."""

    def __init__(self, batch: Batch, decodes: int) -> None:
        self._table = batch.token_table
        self.firsts = batch.query_starts[:decodes].long()
        self.rows, self.positions = batch.rows[self.firsts], batch.positions[self.firsts].long()
        self.drafts = batch.query_starts[: decodes + 1].diff() - 1
        self.places = torch.arange(batch.width, device=self.firsts.device)

    def write(self, tokens: Tensor, wanted: Tensor) -> None:
        """Put tokens [decode, place] after each decode's own."""
        decodes, places = wanted.nonzero().unbind(1)
        self._table[self.rows[decodes], self.positions[decodes] + 1 + places] = tokens[wanted]
