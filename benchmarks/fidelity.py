"""Compares tokendyno's fidelity with `llama-perplexity --kl-divergence`, which sees every logit.

Both compare the same GGUF files with the unquantised one, on the same text. The reference engine
shows how far apart two correct engines are. It needs llama.cpp on PATH.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

import tokendyno
from harness.engines.limits import Limits
from harness.engines.spec import adapter_for
from harness.plan.defaults import MODEL
from harness.plan.reading import make_plan
from harness.plan.schema import PlannedEngine
from harness.plan.tables import Table
from workloads.generate.corpus import SEPARATOR, passages

REFERENCE = "llamacpp"
OPENING_CHARACTERS = 400  # Per passage. The whole text would take three times as long on a CPU.
CHUNK_TOKENS = 128  # It scores the second half of each chunk.


def perplexity(engine: PlannedEngine, model: str, folder: Path, *more: str) -> str:
    """Run llama-perplexity with this engine's weights and KV cache types, and return its log."""
    adapter = adapter_for(engine, Limits(model=model))
    flags = adapter.flags()
    flags.take("--quantization")
    command = [
        *("llama-perplexity", "--model", str(adapter.weights()), *flags.words),
        *("--file", str(folder / "text.txt"), "--ctx-size", str(CHUNK_TOKENS), "--no-escape"),
        *("--kl-divergence-base", str(folder / "logits.bin"), *more),
    ]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    return done.stdout + done.stderr


def exact_figures(log: str) -> tuple[float, float]:
    """Read the mean KL, and the share of equal top tokens, from llama-perplexity's log."""
    kl, same = re.search(r"Mean +KLD: +(\S+)", log), re.search(r"Same top p: +(\S+)", log)
    if not kl or not same:
        raise SystemExit(f"llama-perplexity gave no figures:\n{log[-2000:]}")
    return float(kl[1]), float(same[1]) / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--quant", default="Q8_0,Q4_K_M,kv-q4_0")
    parser.add_argument("--out", type=Path, help="Keep the run here, or resume it.")
    arguments = parser.parse_args()
    settings = {"model": arguments.model, "quant": arguments.quant, "engines": [REFERENCE, "ref"]}
    load: Table = {"concurrency": 8, "requests": 8, "input_len": 4, "output_len": 2, "repeats": 1}
    engines = {engine.label: engine for engine in make_plan(None, settings).engines}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        out = arguments.out or folder / "run"
        run = tokendyno.run(out=out, resume=out.exists(), reference=REFERENCE, **settings, **load)
        openings = (passage[:OPENING_CHARACTERS].rpartition(" ")[0] for passage in passages())
        (folder / "text.txt").write_text(SEPARATOR.join(openings), encoding="utf-8")
        perplexity(engines[REFERENCE], arguments.model, folder)
        print("| Engine | KL | llama-perplexity's | Same token | llama-perplexity's |")
        print("|---|--:|--:|--:|--:|")
        for found in run.results.fidelity:
            assert found.kl is not None
            exact_kl = exact_same = "–"
            if found.engine.startswith(f"{REFERENCE} "):
                log = perplexity(engines[found.engine], arguments.model, folder, "--kl-divergence")
                kl, same = exact_figures(log)
                exact_kl, exact_same = f"{kl:.2g}", f"{same:.1%}"
            ours = f"{found.kl.value:.2g} ({found.kl.low:.2g}–{found.kl.high:.2g})"
            row = found.engine, ours, exact_kl, f"{found.top1_share.value:.1%}", exact_same
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
