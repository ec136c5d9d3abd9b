"""Runs a live gate on two mock servers whose speed swings by a quarter, as on a shared machine.

Run it as `python -m benchmarks.gate_swing [--slowdown SHARE]`. Other arguments go to the gate.
"""

import argparse
import math
import subprocess
import sys
import tempfile
import time

from harness.mock.behaviour import Behaviour
from harness.mock.process import mock_server

SWING = 0.25
PERIOD_S = 23.0
LOAD = ["--input-len", "32", "--output-len", "32", "--concurrency", "1,8", "--budget", "2m"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slowdown", type=float, default=0.0)
    given, others = parser.parse_known_args()
    with mock_server() as old, mock_server() as new, tempfile.TemporaryDirectory() as folder:
        sides = ["--baseline", old.url, "--candidate", new.url, "--out", f"{folder}/run"]
        gate = subprocess.Popen([sys.executable, "-m", "tokendyno", "gate", *sides, *LOAD, *others])
        while gate.poll() is None:
            speed = 1 + SWING * math.sin(2 * math.pi * time.monotonic() / PERIOD_S)
            for server, own in ((old, speed), (new, speed * (1 - given.slowdown))):
                server.behave(Behaviour(ttft_ms=50 / own, itl_ms=10 / own))
            time.sleep(0.2)
    sys.exit(gate.returncode)


if __name__ == "__main__":
    main()
