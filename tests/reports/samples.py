"""Made-up results for the reports to show. No figure here was measured."""

from harness.results.engines import EngineRecord
from harness.results.findings import Diagnosis, Finding, Severity, Verdict
from harness.results.metrics import Distribution, Group
from harness.results.profile import Profile, TraceSummary
from harness.results.run import Cell, Environment, Results, WorkloadRecord
from harness.results.telemetry import Ceiling, GpuUse, ProcessUse, ServerUse, Telemetry, Timeline

SHORT_OUTPUT = Finding(
    code="short_output",
    severity=Severity.INVALID,
    message="The server delivered 50% of the tokens asked for.",
    advice="Check that it honours ignore_eos.",
)
INVALID = {"verdict": Verdict.INVALID, "findings": (SHORT_OUTPUT,)}


def spread(median):
    return Distribution(
        count=100,
        mean=median * 1.1,
        std=median / 5,
        p50=median,
        p90=median * 1.5,
        p99=median * 3,
        max=median * 4,
    )


def cell(engine, concurrency, speed, repeat=0, **fields):
    step_ms = 1000 * (concurrency or 8) / speed
    defaults = {
        "workload": "fixed",
        "rate": None,
        "verdict": Verdict.VALID,
        "requests_ok": 100,
        "input_tokens": 12_800,
        "output_tokens": 25_600,
        "duration_s": 25_600 / speed,
        "output_tokens_per_s": speed,
        "total_tokens_per_s": speed * 1.5,
        "tokens_per_chunk": 1.0,
        "ttft_ms": spread(step_ms * 9),
        "tpot_ms": spread(step_ms),
        "itl_ms": spread(step_ms * 0.9),
        "e2e_ms": spread(step_ms * 264),
    }
    return Cell(engine=engine, concurrency=concurrency, repeat=repeat, **defaults | fields)


def repeats(engine, concurrency, speeds, **fields):
    return [cell(engine, concurrency, speed, n, **fields) for n, speed in enumerate(speeds)]


def steady(label, load, speed, **fields):
    return repeats(label, load, [speed * 0.99, speed, speed * 1.01], **fields)


def engine(label, **fields):
    defaults = {
        "kind": "ref",
        "version": "1.0",
        "command": ("serve", "model", "--port", "8000"),
        "model": "synthetic:tiny",
        "settings": {"dtype": "bfloat16"},
    }
    return EngineRecord(label=label, **defaults | fields)


def results(cells, engines=None, workload_hash="abc123", environment=None, **fields):
    labels = dict.fromkeys(found.engine for found in cells)
    facts = {
        "started": "2026-01-02T03:04:05+00:00",
        "command": ("tokendyno", "bench", "--engine", "static=ref --batching static"),
        "model": "synthetic:tiny",
        "dtype": "bfloat16",
        "cpu": "Some CPU",
        "cpu_count": 16,
        "gpus": ("Some GPU",),
        "versions": {"tokendyno": "0.1.0", "torch": "2.11.0"},
        "engines": tuple(engines or map(engine, labels)),
    }
    workloads = tuple(
        WorkloadRecord(name=name, hash=f"{workload_hash}{index}", description="128 in / 256 out")
        for index, name in enumerate(dict.fromkeys(found.workload for found in cells))
    )
    return Results(
        environment=Environment(**facts | (environment or {})),
        workloads=workloads,
        cells=tuple(cells),
        **fields,
    )


def observed(concurrency, speed):
    """Everything that telemetry can add to a cell."""
    counters = {
        "kv_tokens_sum": 900,
        "kv_mapped_sum": 1000,
        "kv_reserved_sum": 600,
        "experts_touched_sum": 250,
        "moe_layers_sum": 10,
    }
    ceiling = 4000 * concurrency**0.5
    times = tuple(index / 10 for index in range(40))
    return {
        "telemetry": Telemetry(
            gpu=GpuUse(utilisation=0.93, sm_activity=0.61, dram_activity=0.4, power_w=480.0),
            processes=(
                ProcessUse(name="core", cpu_cores=1.2, busiest_thread_cores=1, memory_bytes=1),
            ),
            server=ServerUse(
                batch=concurrency * 0.97, queue=0.0, kv_usage=0.3, preemptions=7, counters=counters
            ),
        ),
        "ceiling": Ceiling(
            output_tokens_per_s=ceiling,
            share=speed / ceiling,
            bandwidth_utilisation=0.5,
            flop_utilisation=0.1,
        ),
        "timeline": Timeline(
            time_s=times,
            batch=tuple(concurrency * min(1, time, 4 - time) for time in times),
            gpu_utilisation=tuple(
                None if time == 1 else (speed + time) % 0.2 + 0.7 for time in times
            ),
        ),
        "diagnosis": (
            Diagnosis(bound="host", message="The GPU idled 40% of the time.", advice="Try graphs."),
        ),
    }


def tenant(name, wait_ms):
    return Group(
        name=name,
        requests_ok=10,
        requests_failed=0,
        output_tokens_per_s=50.0,
        ttft_ms=spread(wait_ms),
        tpot_ms=spread(5),
        e2e_ms=spread(wait_ms + 500),
    )


def profile(label, idle_us, output_tokens=100):
    classes = {"matmul": 6000.0, "attention": 3000.0, "norm": 1000.0}
    summary = TraceSummary(
        kernel_count=3,
        kernel_time_us=10_000,
        busy_us=10_000,
        span_us=10_000 + idle_us,
        kernels=(),
        class_time_us=classes,
    )
    return Profile(
        engine=label,
        workload="fixed",
        concurrency=64,
        trace="trace.json",
        output_tokens=output_tokens,
        summary=summary,
    )


def full_run(labels=("ref", "vllm", "llamacpp"), loads=(1, 8, 64, 256), workloads=("fixed",)):
    """Every section that a closed-loop run can have."""
    cells = []
    for workload in workloads:
        for rank, label in enumerate(labels):
            for load in loads:
                speed = 900 * load**0.6 / (1 + rank)
                speeds = [speed * 0.99, speed, speed * 1.01]
                cells += repeats(label, load, speeds, workload=workload, **observed(load, speed))
    profiles = tuple(profile(label, 4000 * rank) for rank, label in enumerate(labels))
    return results(cells, profiles=profiles)
