"""Runs `make gate` many times, on this tree's engine as it is and with an injected slowdown.

Run it as `python -m benchmarks.gate_runs [--runs N] [--slowdown SHARE]` on a quiet machine, with
the engine's changes committed. Other arguments go to the gate.
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parent.parent
OUTCOMES = {"Gate: pass", "Gate: fail", "Gate: inconclusive", "Gate: not comparable"}
# Appended to a copy of the engine's loop. It spins, since a short sleep lasts longer than asked.
SLOWER = """

def _slowed(step):
    from time import perf_counter

    def slower(self):
        began = perf_counter()
        outputs = step(self)
        until = began + (perf_counter() - began) / (1 - {share})
        while perf_counter() < until:
            pass
        return outputs

    return slower


Engine.step = _slowed(Engine.step)
"""


def slowed_command(folder: Path, share: float) -> str:
    """Return a command that starts a copy of the engine whose throughput is `share` lower."""
    shutil.copytree(ROOT / "engine_ref", folder / "engine_ref")
    with (folder / "engine_ref/core/loop.py").open("a") as loop:
        loop.write(SLOWER.format(share=share))
    path = f"PYTHONPATH={folder}:{ROOT}"
    return shlex.join(["env", path, sys.executable, "-P", "-m", "tokendyno"])


def one_gate(arguments: list[str]) -> str:
    began = time.monotonic()
    variables = [f"BIN={Path(sys.executable).parent}", f"ARGS={shlex.join(arguments)}"]
    command = ["make", "--silent", "--old-file=install", "gate", *variables]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    outcome = next((line for line in ended.stdout.splitlines() if line in OUTCOMES), None)
    if outcome is None:
        sys.exit(ended.stderr)
    last = [line for line in ended.stderr.splitlines() if "slowdown" in line][-1:]
    print(f"{outcome} in {time.monotonic() - began:.0f} s.", *last, flush=True)
    return outcome.removeprefix("Gate: ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10, help="Of each kind.")
    parser.add_argument("--slowdown", type=float, default=0.15)
    given, others = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        slowed = ["--candidate-command", slowed_command(Path(folder), given.slowdown)]
        kinds = {"unchanged": [], f"{given.slowdown:.0%} slower": slowed}
        counts: dict[str, Counter[str]] = {kind: Counter() for kind in kinds}
        for run in range(given.runs):
            for number, (kind, arguments) in enumerate(kinds.items()):
                print(f"{kind}: ", end="")
                out = ["--out", f"{folder}/run-{run}-{number}"]
                counts[kind][one_gate([*arguments, *out, *others])] += 1
    for kind, outcomes in counts.items():
        print(f"{kind}: " + ", ".join(f"{count} {name}" for name, count in outcomes.items()))


if __name__ == "__main__":
    main()
