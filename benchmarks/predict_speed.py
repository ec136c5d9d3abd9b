"""Measures the CPU time that `predict` takes for up to an hour of a trace at 100 requests/s.

    python -m benchmarks.predict_speed [--minutes 6,60]

It covers reading the trace, simulating the replicas and computing the figures. The calibration is
typical of a server on a GPU, so no engine is needed.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from harness.plan.reading import make_plan
from harness.plan.steps import LoadStepMaker
from harness.results.sizing import BatchingModel, Calibration, Probed
from harness.size.predict import predict

RATE = 100
REPLICAS = 8
MEDIAN_TOKENS = (600, 150)  # Of a prompt and of an answer.
SERVER = BatchingModel(
    decode_ms=((1, 6.0), (16, 6.6), (64, 8.0), (256, 14.0)),
    context_token_ms=4e-5,
    prompt_token_ms=0.025,
    prompt_pair_ms=1e-6,
    latency_ms=2,
    batch_limit=256,
    token_budget=2048,
    kv_tokens=400_000,
    caches_prefixes=True,
)
PROBED = Probed(input_tokens=8192, context_tokens=8192, streams=256, kv_tokens=400_000)


def write_trace(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    arrivals_s = rng.exponential(1 / RATE, count).cumsum()
    lengths = rng.lognormal(np.log(MEDIAN_TOKENS), 0.8, (count, 2)).clip(1, 4096)
    header = "timestamp,input_tokens,output_tokens"
    np.savetxt(path, np.c_[arrivals_s, lengths], "%.4f,%d,%d", header=header, comments="")


def predicting_s(trace: Path) -> float:
    began_s = time.process_time()
    plan = make_plan(None, {"workloads": [str(trace)], "replay": True})
    (planned,) = plan.workloads
    (load,) = planned.levels()
    calibration = Calibration(engine="gpu", server=SERVER, probed=PROBED, probing_s=0)
    step = LoadStepMaker(plan, context=None, tokenizer=None).make(planned, load)
    predict(calibration, step, REPLICAS)
    return time.process_time() - began_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", default="6,60")
    lengths = [float(each) for each in parser.parse_args().minutes.split(",")]
    print("| Minutes of trace | Requests | CPU time, s |\n|--:|--:|--:|")
    for minutes in lengths:
        count = round(60 * minutes * RATE)
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, "trace.csv")
            write_trace(trace, count)
            print(f"| {minutes:g} | {count:,} | {predicting_s(trace):.1f} |", flush=True)


if __name__ == "__main__":
    main()
