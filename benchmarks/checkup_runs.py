"""Counts how often `bench URL` names the fault that was planted in a real server, and no other.

Each server is started here, and the checkup is given only its URL.

python -m benchmarks.checkup_runs
python -m benchmarks.checkup_runs --server ollama --budget 90s
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL, Popen, run
from typing import NamedTuple

import tokendyno
from harness.budget import parse_budget
from harness.engines.client import Client
from harness.engines.limits import Limits
from harness.engines.process import HOST, free_port
from harness.engines.spec import adapter_for, parse_spec
from harness.plan.defaults import MODEL

START_S = 300
SERVE = (sys.executable, "-m", "tokendyno", "serve")
REF = (*SERVE, "{model}", "--port", "{port}", "--dtype", "float32")
LLAMA = ("llama-server", "--model", "{gguf}", "--host", HOST, "--port", "{port}")
KV_BYTES_PER_TOKEN = 46_080  # Of the default model, in float32.


class Case(NamedTuple):
    command: tuple[str, ...]
    bound: str | None = None  # None: it is healthy.
    flag: str = ""  # What the advice must name.


CASES = {
    "llama-one-slot": Case((*LLAMA, "--parallel", "1"), "batch_limit", "--parallel"),
    "ollama": Case(("ollama", "serve"), "batch_limit", "OLLAMA_NUM_PARALLEL"),
    "ref-tiny-kv": Case(
        (*REF, "--kv-cache-bytes", str(1024 * KV_BYTES_PER_TOKEN)),
        "kv_capacity",
        "--kv-cache-bytes",
    ),
    "ref-no-prefix-cache": Case((*REF, "--no-prefix-cache"), "prefix_cache", "--prefix-cache"),
    "ref-unchunked": Case((*REF, "--no-chunked-prefill"), "long_prompts", "--chunked-prefill"),
    "ref": Case(REF),
    "llama": Case((*LLAMA, "--parallel", "16", "--ctx-size", "16384", "--metrics")),
}


def gguf_of(model: str) -> Path:
    return adapter_for(parse_spec("llamacpp"), Limits(model=model, context=256, slots=1)).weights()


@contextmanager
def started(case: Case, model: str, threads: int | None, scratch: Path) -> Iterator[str]:
    """Start a case's server, and give its URL once it answers."""
    port, program = free_port(), case.command[0]
    gguf = gguf_of(model) if program != sys.executable else ""
    command = [word.format(model=model, gguf=gguf, port=port) for word in case.command]
    env = os.environ | {"OLLAMA_HOST": f"{HOST}:{port}", "OLLAMA_NO_CLOUD": "1"}
    env["OLLAMA_MODELS"] = str(scratch / "ollama")
    if threads:
        env |= dict.fromkeys(("OMP_NUM_THREADS", "LLAMA_ARG_THREADS"), str(threads))
    url, route = f"http://{HOST}:{port}", "/api/version" if program == "ollama" else "/health"
    with Popen(command, env=env, stdout=DEVNULL, stderr=DEVNULL) as process:
        try:
            deadline = time.monotonic() + START_S
            while not asyncio.run(Client(url=url).get(route)).ok:
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"This did not start: {' '.join(command)}")
                time.sleep(0.2)
            if program == "ollama":
                own = f"PARAMETER num_thread {threads}\n" if threads else ""
                (scratch / "Modelfile").write_text(f"FROM {gguf}\n{own}")
                create = ["ollama", "create", "model", "-f", str(scratch / "Modelfile")]
                run(create, env=env, check=True, capture_output=True)
            yield url
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", action="append", choices=CASES, help="Default: all.")
    parser.add_argument("--budget", default="5m")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--threads", type=int, help="Of each server. Use 1 on a busy machine.")
    parser.add_argument("--out", type=Path, help="Keep the run folders here.")
    asked = parser.parse_args()
    right, names = 0, asked.server or list(CASES)
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            case = CASES[name]
            with started(case, MODEL, asked.threads, Path(scratch)) as url:
                for number in range(1, asked.runs + 1):
                    folder = (asked.out or Path(scratch)) / f"{name}-{number}"
                    right += is_right(name, case, url, asked.budget, folder)
    print(f"{right} of {len(names) * asked.runs} checkups were right, and within their budget.")
    sys.exit(right < len(names) * asked.runs)


def is_right(name: str, case: Case, url: str, budget: str, folder: Path) -> bool:
    began = time.monotonic()
    checkup = tokendyno.run(url, budget=budget, out=folder).results.checkup
    took_s = time.monotonic() - began
    assert checkup
    found = [(each.bound, case.flag in each.advice) for each in checkup.diagnosis]
    right = found == ([(case.bound, True)] if case.bound else []) and bool(checkup.peak_streams)
    right = right and took_s <= parse_budget(budget)
    said = " ".join(f"{each.message} {each.advice}" for each in checkup.diagnosis) or "No fault."
    unchecked = f" Unchecked: {', '.join(checkup.unchecked)}." if checkup.unchecked else ""
    print(
        f"{name}: {'right' if right else 'WRONG'}, in {took_s:.0f} s. {said}{unchecked}", flush=True
    )
    return right


if __name__ == "__main__":
    main()
