"""Measures this machine's noise over short slices, and how much two starts of an engine differ.

Run it as `python -m benchmarks.machine_noise ENGINE [--model M] [--starts N] [--repeats R]`.
It starts the same engine several times side by side, and gives each the same short cell in turn.
"""

import argparse
import math
import tempfile
import time

import numpy as np
from numpy.typing import NDArray

import tokendyno

Floats = NDArray[np.float64]
LAGS = (1, 2, 4, 8, 16, 32)


def between_starts(logs: Floats) -> tuple[float, float]:
    """Return the standard deviation between starts, and the one that noise alone would give.

    `logs` has a row for each sweep over the starts, and a column for each start. Two sweeps go
    there and back, so their mean holds no steady drift.
    """
    rounds = logs[: len(logs) // 2 * 2].reshape(-1, 2, logs.shape[1]).mean(axis=1)
    gaps = rounds - rounds.mean(axis=1, keepdims=True)
    count, starts = gaps.shape
    chance = float(gaps.var(axis=0, ddof=1).sum()) / (starts - 1) / count
    spread = float(gaps.mean(axis=0).var(ddof=1))
    return math.sqrt(max(spread - chance, 0.0)), math.sqrt(chance)


def correlation(series: Floats, lag: int) -> float:
    centred = series - series.mean()
    return float(centred[lag:] @ centred[:-lag] / (centred @ centred))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", help="Such as ref or llamacpp.")
    parser.add_argument("--model", default="synthetic:tiny")
    parser.add_argument("--starts", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=50)
    parser.add_argument("--output-len", type=int, default=32)
    given = parser.parse_args()

    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        cells = tokendyno.run(
            out=f"{folder}/run",
            engines=[f"start{count}={given.engine}" for count in range(given.starts)],
            model=given.model,
            input_len=16,
            output_len=given.output_len,
            concurrency=4,
            requests=8,
            repeats=given.repeats,
            agreement=False,
            telemetry=False,
        ).results.cells
    by_start = sorted(cells, key=lambda cell: (cell.repeat, cell.engine))
    in_order, table = (
        np.log([cell.output_tokens_per_s or math.nan for cell in each])
        for each in (cells, by_start)
    )
    slice_s = np.median([cell.duration_s or math.nan for cell in cells])
    found, chance = between_starts(table.reshape(given.repeats, given.starts))
    print(f"{len(cells)} slices of {slice_s:.2f} s, in {time.monotonic() - began:.0f} s in all")
    print(f"Noise of a slice: {in_order.std():.1%}")
    lags = (f"{lag}: {correlation(in_order, lag):.2f}" for lag in LAGS if lag < len(cells))
    print(f"Correlation, by slices apart: {', '.join(lags)}")
    print(f"Between starts: {found:.1%}, which this run resolves to about {chance:.1%}")


if __name__ == "__main__":
    main()
