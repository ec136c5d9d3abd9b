"""Measures the time and peak memory that tokendyno takes to read large files.

python -m benchmarks.large_files log [BODIES ...]       # a log of request bodies
python -m benchmarks.large_files azure [ROWS ...]       # an Azure request trace
python -m benchmarks.large_files profile [KERNELS ...]  # a profiler's trace
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from harness.mock.behaviour import Behaviour
from harness.mock.process import mock_server

SENT = 64
RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
ORDER = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
TOOL = {"type": "function", "function": {"name": "find_order", "parameters": ORDER}}
KERNEL = (
    '{"ph": "X", "cat": "kernel", "name": "nvjet_sm90_tst_%d", "pid": 0, "tid": 7, "ts": %.3f, '
    '"dur": 2.5, "args": {"device": 0, "stream": 7, "correlation": %d, "grid": [132, 1, 1], '
    '"block": [128, 1, 1], "registers per thread": 26}}'
)


def measure(path: Path, count: int, *words: object) -> bytes:
    """Run tokendyno, print a row with its time and its largest process, and return its output."""
    command, began = [sys.executable, "-m", "tokendyno", *map(str, words)], time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command} failed."
    times = f"{time.monotonic() - began:.1f} | {usage.ru_utime + usage.ru_stime:.1f}"
    file_mb, peak_mb = path.stat().st_size / 1e6, usage.ru_maxrss * RSS_UNIT_BYTES / 1e6
    print(f"| {words[0]} | {count:,} | {file_mb:.0f} | {times} | {peak_mb:.0f} |", flush=True)
    return output


def log(folder: Path, bodies: int) -> None:
    """Summarise a log whose bodies all differ, and then send a few of them to the mock."""
    path = folder / "log.jsonl"
    with path.open("w") as file:
        for number in range(bodies):
            messages = [{"role": "user", "content": f"Order {number} has not come. " * 8}]
            body = {"model": "m", "messages": messages, "tools": [TOOL], "max_tokens": 8}
            file.write(json.dumps({"timestamp": 1.7e9 + number / 50, "body": body}) + "\n")
    measure(path, bodies, "workload", path)
    load = "--requests", SENT, "--concurrency", 8, "--repeats", 1, "--out", folder / "run"
    with mock_server(Behaviour()) as mock:
        measure(path, bodies, "bench", "--engine", mock.url, "--workload", path, *load)


def azure(folder: Path, rows: int) -> None:
    """Summarise a trace in Azure's 2024 layout."""
    path, total = folder / "trace.csv", 0
    rng, moment = random.Random(0), datetime(2024, 5, 12, tzinfo=UTC)
    with path.open("w") as file:
        file.write("TIMESTAMP,ContextTokens,GeneratedTokens\n")
        for _ in range(rows):
            moment += timedelta(seconds=rng.expovariate(45))
            total += (input_tokens := rng.randint(1, 8000))
            file.write(f"{moment},{input_tokens},{rng.randint(1, 1000)}\n")
    assert json.loads(measure(path, rows, "workload", path, "--json"))["input_tokens"] == total


def profile(folder: Path, kernels: int) -> None:
    """Summarise the hardest kind of trace: only kernels, with short names."""
    path = folder / "profile.json"
    with path.open("w") as file:
        file.write('{"traceEvents": [')
        for number in range(kernels):
            file.write(("," if number else "") + KERNEL % (number % 50, 7e12 + 3 * number, number))
        file.write("]}")
    assert json.loads(measure(path, kernels, "trace", path, "--json"))["kernel_count"] == kernels


KINDS = {
    "log": (log, [100_000, 1_000_000]),
    "azure": (azure, [200_000, 2_000_000]),
    "profile": (profile, [4_000_000]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("counts", type=int, nargs="*", help="The records in each file.")
    given = parser.parse_args()
    benchmark, default_counts = KINDS[given.kind]
    print("| Command | Records | File, MB | Wall, s | CPU, s | Peak MB |")
    print("|---|--:|--:|--:|--:|--:|")
    for count in given.counts or default_counts:
        with tempfile.TemporaryDirectory() as folder:
            benchmark(Path(folder), count)


if __name__ == "__main__":
    main()
