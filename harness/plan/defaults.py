"""Gives a plan's defaults, sized for the machine that will run the engines."""

from collections.abc import Sequence

from harness.devices.nvidia import gpus
from harness.engines.registry import adapter_of, installed_kinds
from harness.plan.schema import PlannedEngine
from harness.plan.tables import Table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def default_engines(embeddings: bool = False, static: bool = True) -> list[PlannedEngine]:
    """List the reference engine, with and without static batching, and any installed peers."""
    found = installed_kinds()
    engines = [
        PlannedEngine(kind="ref"),
        PlannedEngine(label="static", kind="ref", flags=("--batching", "static")),
        PlannedEngine(kind="vllm"),
        # Its throughput levels off early, and the largest load alone would take it minutes.
        PlannedEngine(kind="llamacpp", max_concurrency=64),
    ]
    engines = [engine for engine in engines if static or engine.label != "static"]
    if embeddings:
        engines = [engine for engine in engines if adapter_of(engine.kind).serves_embeddings]
    return [engine for engine in engines if engine.kind in found] or engines[:1]


def default_model(engines: Sequence[PlannedEngine]) -> str | None:
    return MODEL if any(map(loads_plans_model, engines)) else None


def loads_plans_model(engine: PlannedEngine) -> bool:
    return engine.takes_model and not engine.url and not engine.model


def default_workload(engines: Sequence[PlannedEngine]) -> Table:
    """Choose mixed lengths, which on a CPU are short enough for a run of a few minutes."""
    if not on_cpu(engines):
        return {"input_len": "100-1024", "output_len": "100-1024"}
    return {"input_len": "8-16", "output_len": "2-30"}


def default_concurrency(engines: Sequence[PlannedEngine]) -> list[int]:
    if all(engine.url for engine in engines):
        return [1, 8, 64]
    return [1, 4, 16] if on_cpu(engines) else [1, 8, 64, 256]


def default_requests_per_stream(engines: Sequence[PlannedEngine]) -> int:
    return 3 if len(engines) <= 2 else 2


def on_cpu(engines: Sequence[PlannedEngine]) -> bool:
    return not all(engine.url for engine in engines) and not gpus()
