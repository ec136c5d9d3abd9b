"""Works out how many drafts pay, from what a step costs and how many drafts were accepted."""

from bisect import bisect_left
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from msgspec import Struct

LEAST_GAIN = 1.04  # A smaller predicted gain is within the error of the timings.
DECAY = 0.95  # The share of the evidence about acceptance that each step keeps.
PRIOR_WEIGHT = 0.25  # The number of observed drafts that a guess counts for.
PROBE_SHARE = 0.01  # The share of plain steps' time that is spent on trying drafts again.
LEAST_PROBE_COST = 0.1  # A probe is charged at least this share of a plain step.


class StepCost(Struct, frozen=True):
    """The time of a model's step, as measured at start-up."""

    tokens: list[int]  # In ascending order, from 1.
    times_ms: list[float]
    position_ms: float  # For each cached position that attention reads.

    def step_ms(self, tokens: int, positions: float = 0) -> float:
        """Interpolate between the measured sizes. Past the largest, time grows in proportion."""
        index = bisect_left(self.tokens, tokens)
        if index == len(self.tokens):
            time_ms = self.times_ms[-1] * tokens / self.tokens[-1]
        elif index == 0:
            time_ms = self.times_ms[0]
        else:
            low, high = self.tokens[index - 1 : index + 1]
            low_ms, high_ms = self.times_ms[index - 1 : index + 1]
            time_ms = low_ms + (high_ms - low_ms) * (tokens - low) / (high - low)
        return time_ms + positions * self.position_ms


class Load(NamedTuple):
    """The decodes of one step."""

    streams: int
    positions: float  # The sum of their lengths. A step with drafts reads every position.
    distinct_positions: float  # The same with each shared block once, as a plain step reads them.


class Acceptance:
    """Estimates how often each draft of a run is accepted, given that those before it were."""

    def __init__(self, max_drafts: int) -> None:
        # It starts hopeful, so that the first steps gather evidence.
        self._tried, self._kept = [2.0] * max_drafts, [1.5] * max_drafts

    def observe(self, drafts: list[int], accepted: list[int]) -> None:
        """Record one step. A step without drafts only makes the evidence older."""
        self._tried = [count * DECAY for count in self._tried]
        self._kept = [count * DECAY for count in self._kept]
        for count, kept in zip(drafts, accepted, strict=True):
            for place in range(min(count, kept + 1)):
                self._tried[place] += 1
                self._kept[place] += place < kept

    def expected(self) -> list[float]:
        """Give the mean number accepted of 0, 1, 2 and more drafts."""
        rates, rate = [], 0.0
        for tried, kept in zip(self._tried, self._kept, strict=True):
            # Without evidence of its own, a place is assumed to do as well as the one before it.
            rate = (kept + PRIOR_WEIGHT * rate) / (tried + PRIOR_WEIGHT)
            rates.append(rate)
        return list(accumulate(accumulate(rates, mul), initial=0.0))


class Payoff:
    def __init__(self, target: StepCost, draft: StepCost | None, counts: range) -> None:
        self.acceptance = Acceptance(counts[-1])
        self._target, self._draft = target, draft
        self._counts = counts  # The numbers of drafts to choose from, beside none.
        self._probe_credit_ms = 0.0

    def best(self, load: Load, rows: int, room: int) -> tuple[int, float]:
        """Give the best number of drafts for each of `rows`, and the time that it saves per token.

        The step has room for `room` drafts in all.
        """
        plain_ms = self._plain_ms(load) / load.streams
        expected = self.acceptance.expected()
        token_ms = {
            count: self._speculative_ms(load, rows, count) / (load.streams + rows * expected[count])
            for count in self._counts
            if rows * count <= room
        }
        count = min(token_ms, key=token_ms.__getitem__, default=0)
        if not count or token_ms[count] * LEAST_GAIN > plain_ms:
            return 0, 0.0
        return count, plain_ms - token_ms[count]

    def probe(self, load: Load, catch_up_tokens: int) -> int:
        """Give the number of drafts for one row to try, once plain steps have paid for that."""
        count, plain_ms = self._counts[0], self._plain_ms(load)
        self._probe_credit_ms += PROBE_SHARE * plain_ms
        # The next step costs more too, since the host does not yet know where that row stands.
        cost_ms = self._speculative_ms(load, 1, count) + self._speculative_ms(load, 0, 0)
        cost_ms += self.catch_up_ms(catch_up_tokens) - 2 * plain_ms
        # Both steps read every row's KV with the kernel for drafts, which is the slower one.
        slower_ms = load.positions * self._target.position_ms
        if self._probe_credit_ms < max(cost_ms, LEAST_PROBE_COST * plain_ms) + slower_ms:
            return 0
        self._probe_credit_ms = 0.0
        return count

    def catch_up_ms(self, tokens: int) -> float:
        """Give the time that the draft model takes to read tokens that it has not seen."""
        return self._draft.step_ms(tokens) if self._draft and tokens else 0.0

    def _plain_ms(self, load: Load) -> float:
        return self._target.step_ms(load.streams, load.distinct_positions)

    def _speculative_ms(self, load: Load, rows: int, count: int) -> float:
        time_ms = self._target.step_ms(load.streams + rows * count, load.positions)
        if self._draft and count:  # Its first pass takes two tokens of each row.
            positions = load.positions * rows / load.streams
            time_ms += self._draft.step_ms(2 * rows, positions)
            time_ms += (count - 1) * self._draft.step_ms(rows, positions)
        return time_ms
