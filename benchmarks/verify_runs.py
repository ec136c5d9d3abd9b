"""Counts how often `verify` passes sound engines. It times nothing, so a busy machine will do.

python -m benchmarks.verify_runs --runs 10
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import tokendyno
from harness.plan.defaults import MODEL

ENGINES = {
    "ref": "ref",
    "llamacpp": "llamacpp --threads 1",
    "llamacpp-q4": "llamacpp --threads 1 --quantization Q4_K_M",
    "ollama": "ollama --threads 1",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", action="append", choices=ENGINES, help="Default: all.")
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--probes", type=int, default=32, help="32 is one round, the least.")
    parser.add_argument("--input-len", default="8-16")
    parser.add_argument("--out", type=Path, help="Keep the run folders here.")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in asked.engine or ENGINES:
            outcomes, probes = Counter[str](), 0
            for number in range(1, asked.runs + 1):
                run = tokendyno.verify(
                    model=MODEL,
                    engines=[ENGINES[name]],
                    input_len=asked.input_len,
                    output_len="2-30",
                    concurrency=[8],
                    probes=asked.probes,
                    budget="2h",
                    out=(asked.out or Path(scratch)) / f"{name}-{number}",
                )
                (found,) = run.results.verification
                outcomes[found.outcome] += 1
                probes += found.probes
                print(f"{name}, run {number}: {found.outcome}. {found.reason}", flush=True)
            print(
                f"{name}: {outcomes['pass']} of {asked.runs} passed, with {probes} probes in all."
            )


if __name__ == "__main__":
    main()
