"""Checks `watch`: whether its workload is true to the traffic, and what a day of it costs.

python -m benchmarks.watch replay --model synthetic:tiny --rate 4 --seconds 60
python -m benchmarks.watch day --servers 1
"""

import argparse
import asyncio
import math
import random
import re
import resource
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import tokendyno
from engine_ref.core.messages import Stats
from engine_ref.serve.metrics import RequestMetrics, exposition
from harness.engines.adapters.ref import Ref
from harness.engines.engine import start
from harness.engines.limits import Limits
from harness.engines.preflight import preflight
from harness.engines.spec import parse_spec
from harness.environment import describe
from harness.load.pool import Pool
from harness.load.run import run_load
from harness.load.spec import Load
from harness.metrics.compute import measure
from harness.metrics.slo import parse_slo
from harness.results.engines import EngineRecord
from harness.results.run import Command, Results
from harness.results.watch import WORKLOAD, watched_rate
from harness.telemetry.rows import ServerSample
from harness.watch.options import read_options
from harness.watch.run import Server, run_watch, save_watch
from harness.watch.tracker import Tracker
from reports.formats import write_report
from workloads.build import build
from workloads.spec import WorkloadSpec

MIX = """
[[classes]]
weight = 7
input_len = "16-96"
output_len = { distribution = "lognormal", median = 30, sigma = 0.6, min = 4, max = 120 }

[[classes]]
weight = 3
input_len = "250-450"
output_len = "8-24"
"""
DAY_S = 24 * 3600
MOST_MEMORY_MB = 200

Row = tuple[str, float | None, float | None, float]  # A name, the truth, ours, and the tolerance.


async def replay(options: argparse.Namespace, folder: Path) -> list[Row]:
    """Watch ref under a known mix, then send it the workload that the watch derived."""
    (folder / "truth.toml").write_text(MIX)
    count = round(options.rate * options.seconds)
    workload = build(WorkloadSpec(name=str(folder / "truth.toml")), count)
    limits = Limits(model=options.model, context=1024, slots=64)
    engine = await start(parse_spec("ref"), limits, folder / "ref.log")
    try:
        target = await preflight(engine, workload, "completions")
        async with Pool() as pool:
            for name in ("warm-up", "load"):
                (folder / name).mkdir()
            warm_up = Load(concurrency=4, requests=16)
            await run_load(target, workload, warm_up, "warm-up", folder / "warm-up", pool=pool)
            asked = read_options([engine.url], duration=options.seconds)
            records, results = await asyncio.gather(
                run_load(
                    target,
                    workload,
                    Load(rate=options.rate, requests=count),
                    "load",
                    folder / "load",
                    pool=pool,
                ),
                asyncio.to_thread(run_watch, asked, folder / "watch"),
            )
        if results.derived_workload is None:
            sys.exit("No request ended during the watch. Lower --rate, or use a smaller --model.")
        file, rate = folder / "watch" / WORKLOAD, watched_rate(folder / "watch")
        replayed = await asyncio.to_thread(
            tokendyno.run,
            engines=[engine.url],
            model=options.model,
            workloads=[str(file)],
            rate=rate,
            requests=count,
            repeats=1,
            telemetry=False,
            out=folder / "replay",
        )
    finally:
        await engine.stop()
    truth, (watched,), (cell,) = measure(records), results.watch, replayed.results.cells
    sent, derived = workload.requests, build(WorkloadSpec(name=str(file))).requests
    inputs = [fmean(each.input_tokens for each in side) for side in (sent, derived)]
    outputs = [fmean(each.output_tokens for each in side) for side in (sent, derived)]
    return [
        ("mean input tokens", inputs[0], inputs[1], 0.05),
        ("mean output tokens", outputs[0], outputs[1], 0.05),
        ("requests per second", truth.requests_per_s, rate, 0.05),
        ("replayed output tok/s", watched.output_tokens_per_s, cell.output_tokens_per_s, 0.10),
        ("replayed TPOT p50, ms", watched.tpot_ms.p50, cell.tpot_ms.p50, 0.20),
    ]


def series_of(page: str) -> dict[str, float]:
    """Read ref's page as the scraper does, but quickly enough to simulate a day."""
    lines = re.sub(r'\{\w+="(.*)"', r"{\1", page).splitlines()
    return {name: float(value) for name, value in (x.split() for x in lines if x[0] != "#")}


def day(servers: int, folder: Path) -> float:
    """Scrape simulated servers once a second for a day, and return this process's peak MB."""
    rng, slo = random.Random(0), parse_slo("ttft.p90=500ms,tpot.p90=30ms")
    watched = []
    for number in range(servers):
        stats, metrics, tracker = Stats(blocks_total=100), RequestMetrics(), None
        for second in range(DAY_S + 1):
            busy = (1 - math.cos(2 * math.pi * second / DAY_S)) / 2
            if second == DAY_S // 4:  # A restart.
                stats, metrics = Stats(blocks_total=100), RequestMetrics()
            stats.running = min(round(40 * busy), 32)
            stats.waiting, stats.blocks_used = round(40 * busy) - stats.running, 2 * stats.running
            for _ in range(round(rng.uniform(0, 20 * busy))):
                input_len, output_len = rng.randint(50, 2000), rng.randint(10, 400)
                ttft_s = rng.uniform(0.05, 0.2) + 0.1 * stats.waiting
                stats.prompt_tokens += input_len
                stats.generated_tokens += output_len
                metrics.ttft_s.observe(ttft_s)
                metrics.tpot_s.observe(0.01 + 0.01 * busy)
                metrics.finished("stop", input_len, output_len, ttft_s + 0.015 * output_len)
            series = series_of(exposition(stats, metrics, speculates=False))
            sample = ServerSample(time_ns=second * 10**9, series=series)
            if tracker:
                tracker.take(sample)
            tracker = tracker or Tracker(Ref.dialect, sample, slo)
        assert tracker
        record = EngineRecord(label=f"replica {number + 1}", kind="ref", settings={"slots": "32"})
        watched.append(Server(record, None, tracker, set()))
    blank = Results(made_by=Command.WATCH, environment=describe((), None, None))
    save_watch(folder, blank, watched, complete=True)
    write_report(folder)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=("replay", "day"))
    parser.add_argument("--model", default="synthetic:tiny")
    parser.add_argument("--rate", type=float, default=4.0)
    parser.add_argument("--seconds", type=float, default=60.0)
    parser.add_argument("--servers", type=int, default=1)
    parser.add_argument("--out", type=Path, help="Keep the runs in this new folder.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch)
        folder.mkdir(exist_ok=True)
        if options.check == "day":
            peak_mb = day(options.servers, folder)
            size = sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
            print(f"Peak memory {peak_mb:.0f} MB, report included. Run folder {size / 1e6:.1f} MB.")
            sys.exit(peak_mb > MOST_MEMORY_MB)
        rows = asyncio.run(replay(options, folder))
    failed = False
    for name, expected, found, tolerance in rows:
        error = found / expected - 1 if found and expected else math.inf
        failed |= abs(error) > tolerance
        figures = f"{expected or math.nan:9.2f} {found or math.nan:9.2f}"
        print(f"{name:24}{figures} {error:+7.1%}  (limit {tolerance:.0%})")
    sys.exit(failed)


if __name__ == "__main__":
    main()
