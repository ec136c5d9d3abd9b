"""Measures the client's peak memory, over all its processes, under the `agent` preset.

python -m benchmarks.agent_memory [--streams 256] [--duration 300] [--workers N]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from harness.mock.behaviour import Behaviour
from harness.mock.process import mock_server
from harness.results.folder import load_results

POLL_S = 0.2


def peak_bytes(client: psutil.Popen) -> int:
    """Wait for the client, and return the largest sum of its processes' resident memory."""
    peak = 0
    while client.poll() is None:
        with suppress(psutil.Error):
            family = [client, *client.children(recursive=True)]
            peak = max(peak, sum(each.memory_info().rss for each in family))
        time.sleep(POLL_S)
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--duration", type=int, default=300, help="In seconds.")
    parser.add_argument("--workers", type=int, help="By default, tokendyno chooses.")
    parser.add_argument("--workload", default="agent output_cap=4")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, mock_server(Behaviour()) as mock:
        out = Path(folder, "run")
        words = ["bench", "--engine", mock.url, "--workload", given.workload, "--repeats", 1]
        words += ["--concurrency", given.streams, "--duration", given.duration, "--out", out]
        words += ["--workers", given.workers] if given.workers else []
        command = [sys.executable, "-m", "tokendyno", *map(str, words)]
        peak_mb = peak_bytes(psutil.Popen(command, stdout=subprocess.DEVNULL)) / 1e6
        (cell,) = load_results(out).cells
    print("| Streams | Requests | Failed | Mean input tokens | Peak MB |")
    print("|--:|--:|--:|--:|--:|")
    mean = (cell.input_tokens or 0) / max(cell.requests_ok, 1)
    figures = given.streams, cell.requests_ok, cell.requests_failed, mean, peak_mb
    print("| " + " | ".join(f"{figure:,.0f}" for figure in figures) + " |")
    print(f"Findings: {', '.join(finding.code for finding in cell.findings) or 'none'}")


if __name__ == "__main__":
    main()
