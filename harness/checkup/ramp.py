"""Reads the ramp, in which the streams double from cell to cell. All of it is pure."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from harness.results.findings import Verdict
from harness.results.run import Cell

MOST_STREAMS = 4096
GROWTH = 1.1  # A level must beat every lower one by this much to count as growth.
FLAT_LEVELS = 2  # One flat level could be noise.
NEAR_PEAK = 0.95
TAKE_OFF = 1.5  # Times one user's latency. Below that, it has not taken off.
# Throughput is still growing at a limit if the last doubling gained this much, and if since one
# stream it has grown like the streams to this power. One noisy cell does not pass both tests.
WORTH_RAISING = 1.3
SCALING = 0.6


def streams_of(cell: Cell) -> int:
    return cell.concurrency or 1


def is_rate_limited(cell: Cell) -> bool:
    return any(failure.cause == "HTTP 429" for failure in cell.failures)


@dataclass(frozen=True)
class Ramp:
    cells: Sequence[Cell]  # In the order measured. An invalid level is measured once more.

    @property
    def levels(self) -> list[Cell]:
        """The usable cells, lightest load first."""
        usable = (cell for cell in self.cells if cell.verdict is not Verdict.INVALID)
        return [cell for cell in usable if cell.requests_per_s and not is_rate_limited(cell)]

    @property
    def rates(self) -> list[float]:
        """Each level's throughput: in tokens, or in requests if the server counts no tokens."""
        counted = any(cell.output_tokens_per_s for cell in self.levels)
        return [(c.output_tokens_per_s if counted else c.requests_per_s) or 0 for c in self.levels]

    @property
    def peak(self) -> Cell | None:
        """The lightest load that comes close to the most throughput."""
        pairs = zip(self.levels, self.rates, strict=True)
        return next((cell for cell, rate in pairs if rate >= NEAR_PEAK * max(self.rates)), None)

    @property
    def has_levelled_off(self) -> bool:
        """Whether the last levels added no throughput, or ran no more requests at once."""
        lower, last = self.rates[:-FLAT_LEVELS], self.rates[-FLAT_LEVELS:]
        limits = {cell.running_limit for cell in self.levels[-FLAT_LEVELS:]}
        held = len(limits) == 1 and None not in limits
        return bool(lower) and (held or max(last) < GROWTH * max(lower))

    @property
    def end(self) -> str | None:
        """Why the ramp is over, or None if it should go on."""
        if len(self.cells) > 1 and self.cells[-1].repeat and self.cells[-1] not in self.levels:
            return f"the cell at {streams_of(self.cells[-1]):,} streams was invalid twice"
        if self.has_levelled_off:
            return "throughput stopped growing"
        if self.levels and streams_of(self.levels[-1]) >= MOST_STREAMS:
            return f"a checkup sends {MOST_STREAMS:,} streams at most"
        return None

    @property
    def next_level(self) -> tuple[int, int]:
        """The streams and the repeat of the next cell."""
        if not self.cells:
            return 1, 0
        last = self.cells[-1]
        return (2 * streams_of(last), 0) if last in self.levels else (streams_of(last), 1)

    @property
    def take_off(self) -> Cell | None:
        """The first level past the best ratio of throughput to latency, where latency has grown.

        In a closed loop, latency is the streams over the throughput.
        """
        latencies = [streams_of(c) / rate for c, rate in zip(self.levels, self.rates, strict=True)]
        powers = [rate / latency for rate, latency in zip(self.rates, latencies, strict=True)]
        past = range(powers.index(max(powers)) + 1, len(powers)) if powers else ()
        slow = (self.levels[at] for at in past if latencies[at] >= TAKE_OFF * latencies[0])
        return next(slow, None)

    def was_growing_at(self, limit: int) -> bool:
        """Return whether running more than `limit` requests at once would add throughput."""
        by_streams = dict(zip(map(streams_of, self.levels), self.rates, strict=True))
        half = [rate for streams, rate in by_streams.items() if streams <= limit / 2]
        full = [rate for streams, rate in by_streams.items() if streams >= limit]
        if not half or not full:
            return False
        return median(full) >= max(WORTH_RAISING * max(half), limit**SCALING * half[0])
