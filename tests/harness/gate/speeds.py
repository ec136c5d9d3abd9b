"""Made-up cells for the gate to judge."""

from harness.gate.decision import Side
from harness.results.findings import Verdict
from harness.results.metrics import Distribution
from harness.results.run import Cell, Environment, Results

STEADY = [100, 101, 99, 100.5, 99.5]
NOISY = [100, 120, 85, 110, 90]


def cells(speeds, scale=1.0, engine="e", concurrency=8, **fields):
    common = {"engine": engine, "workload": "w", "concurrency": concurrency, "rate": None}
    times = {"ttft_ms": Distribution(mean=50), "tpot_ms": Distribution(mean=10)}
    fields = {"verdict": Verdict.VALID, "workload_hash": "h"} | times | fields
    return [
        Cell(repeat=repeat, output_tokens_per_s=speed * scale, **common, **fields)
        for repeat, speed in enumerate(speeds)
    ]


def side(cells, **environment):
    return Side(
        Results(environment=Environment(started="", **environment), cells=tuple(cells)), "e"
    )
