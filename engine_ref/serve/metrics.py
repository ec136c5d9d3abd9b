"""The server's metrics, in Prometheus's text format. Requests' metrics are named as in vLLM."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from engine_ref.core.messages import Stats

PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
STATS = Stats.__struct_fields__
GAUGES = {*STATS[: STATS.index("steps")], "open_sequences", "profiling"}

TOKEN_BOUNDS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
SECOND_BOUNDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 1.5, 2, 3, 5, 7.5)]


class Histogram:
    """prometheus_client's takes locks, which is too slow for something done at every token."""

    __slots__ = ("_bounds", "_counts", "_sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def lines(self, name: str) -> Iterator[str]:
        yield f"# TYPE {name} histogram"
        total = 0
        for bound, count in zip([*self._bounds, math.inf], self._counts, strict=True):
            total += count
            label = "+Inf" if bound == math.inf else float(f"{bound:g}")
            yield f'{name}_bucket{{le="{label}"}} {total}'
        yield f"{name}_sum {self._sum}"
        yield f"{name}_count {total}"


class RequestMetrics:
    """What the HTTP process sees of each completion. Times start when its call arrives."""

    def __init__(self) -> None:
        self.prompt_tokens, self.generation_tokens = (Histogram(TOKEN_BOUNDS) for _ in range(2))
        self.queue_s, self.ttft_s, self.tpot_s, self.itl_s, self.e2e_s = (
            Histogram(SECOND_BOUNDS) for _ in range(5)
        )
        self.unfinished = 0  # Calls that failed, or whose clients left, before their last token.
        self._finished = Counter({"stop": 0, "length": 0})

    def finished(self, reason: str, prompt_tokens: int, tokens: int, e2e_s: float) -> None:
        self._finished[reason] += 1
        self.prompt_tokens.observe(prompt_tokens)
        self.generation_tokens.observe(tokens)
        self.e2e_s.observe(e2e_s)

    def lines(self) -> Iterator[str]:
        yield "# TYPE ref:request_success_total counter"
        for reason, count in self._finished.items():
            yield f'ref:request_success_total{{finished_reason="{reason}"}} {count}'
        yield "# TYPE ref:request_unfinished_total counter"
        yield f"ref:request_unfinished_total {self.unfinished}"
        yield from self.prompt_tokens.lines("ref:request_prompt_tokens")
        yield from self.generation_tokens.lines("ref:request_generation_tokens")
        yield from self.queue_s.lines("ref:request_queue_time_seconds")
        yield from self.ttft_s.lines("ref:time_to_first_token_seconds")
        yield from self.tpot_s.lines("ref:request_time_per_output_token_seconds")
        yield from self.itl_s.lines("ref:inter_token_latency_seconds")
        yield from self.e2e_s.lines("ref:e2e_request_latency_seconds")


def exposition(stats: Stats, requests: RequestMetrics, speculates: bool, **front_end: int) -> str:
    lines = []
    for field, value in (asdict(stats) | front_end).items():
        if field.startswith("spec_decode") and not speculates:
            continue
        gauge = field in GAUGES
        name, kind = (f"ref:{field}", "gauge") if gauge else (f"ref:{field}_total", "counter")
        lines += [f"# TYPE {name} {kind}", f"{name} {value:d}"]
    return "\n".join([*lines, *requests.lines(), ""])
