"""Serves a mock with 500 settings and a known best one, for `benchmarks.tuning`.

Four flags decide the time between its tokens. Some settings run out of
memory, and some hang as they start. `--landscape` moves the best setting and the failures about.
"""

import argparse
import itertools
import math
import os
import random
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

GRID: dict[str, list[Any]] = {
    "batch": [4, 8, 16, 32, 64],
    "chunk": [128, 256, 512, 1024, 2048],
    "threads": [1, 2, 4, 8, 16],
    "kernel": ["a", "b", "c", "d"],
}
DEFAULTS = {"batch": "4", "chunk": "128", "threads": "1", "kernel": "a"}
BEST_ITL_MS = 6.0
LOADING_S = 1.0  # A start costs more than a load, as a real engine's does.
Flags = Mapping[str, str]


@dataclass(frozen=True)
class Landscape:
    seed: int

    def fault(self, flags: Flags) -> str | None:
        batch, chunk, threads, kernel = _indices(flags)
        if batch + chunk >= 7:
            return "out of memory"
        return "hangs" if (threads, kernel) == (4, 1 + self.seed % 3) else None

    def speed(self, flags: Flags) -> float:
        """Return a setting's speed as a share of the best. The best chunk depends on the batch."""
        return self._height(flags) / self._peak

    def _height(self, flags: Flags) -> float:
        chance = random.Random(self.seed)
        best = chance.randint(2, 3), chance.randint(1, 3), chance.randint(1, 3)
        kernels = [0.75, *chance.sample([0.6, 0.85, 1.0], 3)]
        *sizes, kernel = _indices(flags)
        batch, chunk, threads = (index - peak for index, peak in zip(sizes, best, strict=True))
        misses = (1.3 * batch, chunk + batch / 2, threads)
        return kernels[kernel] * math.prod(1 / (1 + 0.13 * abs(miss) ** 1.3) for miss in misses)

    @cached_property
    def _peak(self) -> float:
        return max(self._height(flags) for flags in every_setting() if not self.fault(flags))


def every_setting() -> list[Flags]:
    combinations = itertools.product(*GRID.values())
    return [dict(zip(GRID, map(str, values), strict=True)) for values in combinations]


def _indices(flags: Flags) -> list[int]:
    given = DEFAULTS | dict(flags)
    return [list(map(str, values)).index(given[name]) for name, values in GRID.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", required=True)
    parser.add_argument("--landscape", type=int, default=0)
    for name, default in DEFAULTS.items():
        parser.add_argument(f"--{name}", default=default)
    given = parser.parse_args()
    landscape = Landscape(given.landscape)
    fault = landscape.fault(vars(given))
    if fault == "hangs":
        time.sleep(600)
    if fault:
        sys.exit(fault)
    time.sleep(LOADING_S)
    itl_ms = BEST_ITL_MS / landscape.speed(vars(given))
    timing = ["--ttft-ms", str(itl_ms), "--itl-ms", str(itl_ms)]
    os.execv(sys.executable, [sys.executable, "-m", "harness.mock", "--port", given.port, *timing])


if __name__ == "__main__":
    main()
