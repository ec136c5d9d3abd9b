"""The diagnosis of real engines, from the raw telemetry of three cells on an H200.

They are of vLLM 0.26.0 on synthetic:qwen3-0.6b, and of llama.cpp b7700 in the batch-scaling study.
"""

from pathlib import Path

import pytest
from msgspec.structs import replace

from harness.engines.registry import adapter_of
from harness.results.engines import EngineRecord
from harness.results.findings import Verdict
from harness.results.run import Cell
from harness.telemetry.rows import read_samples
from harness.telemetry.summary import summarise
from harness.verdict.diagnosis import diagnose

RECORDED = Path(__file__).parent / "recorded"


def recorded(label, streams, in_flight):
    kind = label.partition("-")[0]
    samples = read_samples(RECORDED / f"{label}-{streams}-streams")
    cell = Cell(
        engine=kind,
        workload="w",
        concurrency=streams,
        rate=None,
        repeat=0,
        verdict=Verdict.VALID,
        achieved_concurrency=in_flight,
        duration_s=(samples.end_ns - samples.start_ns) / 1e9,
    )
    cell = replace(cell, telemetry=summarise(samples, None))
    engine = EngineRecord(label=kind, kind=kind, settings={"slots": str(streams)})
    return cell, diagnose(cell, engine, adapter_of(engine.kind).advice)


def test_default_vllm_at_256_streams_is_bound_by_its_front_end():
    cell, (found,) = recorded("vllm", 256, in_flight=254.6)
    assert (cell.verdict, found.bound) == ("valid", "front_end")
    assert "--api-server-count 4" in found.advice
    assert cell.telemetry.server.batch == pytest.approx(124, abs=1)


@pytest.mark.parametrize(
    ("label", "in_flight", "idle"), [("llamacpp", 52.2, "63%"), ("llamacpp-split", 43.8, "30%")]
)
def test_llama_server_at_64_streams_leaves_the_gpu_idle(label, in_flight, idle):
    cell, (found,) = recorded(label, 64, in_flight)
    assert (cell.verdict, found.bound) == ("valid", "host")
    assert f"the GPU idled {idle} of the time" in found.message
