"""Measures what telemetry costs, by loading one engine with and without the sampler in turn.

python -m benchmarks.telemetry_cost --engine ref --model synthetic:qwen3-0.6b --concurrency 64
"""

import argparse
import asyncio
import tempfile
from pathlib import Path

from harness.engines.engine import Engine, start
from harness.engines.limits import Limits
from harness.engines.memory_budget import share_device
from harness.engines.preflight import preflight
from harness.engines.spec import parse_spec
from harness.load.pool import Pool
from harness.load.run import run_load
from harness.load.spec import Load
from harness.metrics.compute import measure
from harness.metrics.statistics import mean, ratio
from harness.telemetry.sampler import Sampler
from workloads.build import build
from workloads.spec import WorkloadSpec
from workloads.workload import Workload


async def alternate(
    engine: Engine, workload: Workload, load: Load, pairs: int, scratch: Path
) -> dict[bool, list[float]]:
    """Return the output tokens per second of each cell, by whether the sampler was on."""
    target = await preflight(engine, workload, "completions")
    speeds: dict[bool, list[float]] = {True: [], False: []}
    async with Pool() as pool, Sampler(engine.pid, engine.url) as sampler:

        async def cell(name: str) -> float:
            (scratch / name).mkdir()
            records = await run_load(target, workload, load, name, scratch / name, pool=pool)
            metrics = measure(records)
            if metrics.requests_failed or not metrics.output_tokens_per_s:
                raise SystemExit(f"Requests failed: {metrics.failures}")
            return metrics.output_tokens_per_s

        await cell("warm-up")
        for pair in range(pairs):
            for sampled in (True, False) if pair % 2 else (False, True):
                if sampled:
                    await sampler.start()
                speeds[sampled].append(await cell(f"{pair}-{sampled}"))
                if sampled:
                    await sampler.stop()
    return speeds


async def price(options: argparse.Namespace, scratch: Path) -> dict[bool, list[float]]:
    load = Load(concurrency=options.concurrency, requests=options.concurrency * options.rounds)
    lengths = WorkloadSpec(input_len=options.input_len, output_len=options.output_len)
    workload, spec = build(lengths, load.requests), parse_spec(options.engine)
    limits = Limits(
        model=options.model, context=workload.longest_context, slots=options.concurrency
    )
    engine = await start(spec, share_device([spec], limits).limits, scratch / "engine.log")
    try:
        return await alternate(engine, workload, load, options.pairs, scratch)
    finally:
        await engine.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", default="ref", help="An engine, or a URL on this machine.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--concurrency", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=1, help="Requests per stream.")
    parser.add_argument("--input-len", type=int, default=32)
    parser.add_argument("--output-len", type=int, default=64)
    parser.add_argument("--pairs", type=int, default=10)
    with tempfile.TemporaryDirectory() as scratch:
        speeds = asyncio.run(price(parser.parse_args(), Path(scratch)))
    for sampled, name in ((False, "off"), (True, "on")):
        print(f"Telemetry {name}: {mean(speeds[sampled]).value:,.1f} output tok/s")
    kept = ratio(speeds[True], speeds[False], paired=True)
    print(f"It costs {1 - kept.value:.2%} of throughput", end="")
    print(f" (95%: {1 - kept.high:.2%} to {1 - kept.low:.2%})." if kept.low and kept.high else ".")


if __name__ == "__main__":
    main()
