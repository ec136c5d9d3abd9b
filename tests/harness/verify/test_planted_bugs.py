"""`verify` against the real reference engine on SmolLM2, with bugs planted from outside."""

import asyncio
import os
from pathlib import Path

import pytest

import tokendyno
from harness.engines.engine import start
from harness.engines.limits import Limits
from harness.engines.spec import EngineSpec

pytestmark = pytest.mark.slow
PLANTED = Path(__file__).with_name("planted")
KV_BYTES_PER_TOKEN = 46_080  # SmolLM2-135M in float32.
KV_TOKENS = 768  # Enough for four streams, and too few for more.


@pytest.fixture(scope="module")
def engine(smollm2, tmp_path_factory):
    """Start one server, and yield its URL and the file that switches its bugs."""
    folder = tmp_path_factory.mktemp("planted")
    (switch := folder / "bug").write_text("")
    path = os.pathsep.join(map(str, (PLANTED, PLANTED.parents[3])))
    spec = EngineSpec(
        label="ref",
        kind="ref",
        flags=("--device", "cpu"),
        env={"PYTHONPATH": path, "PLANTED_BUG": str(switch)},
    )
    kv_bytes = KV_TOKENS * KV_BYTES_PER_TOKEN
    limits = Limits(model=str(smollm2), dtype="float32", context=512, slots=16, kv_bytes=kv_bytes)
    running = asyncio.run(start(spec, limits, folder / "ref.log"))
    yield running.url, switch
    asyncio.run(running.stop())


@pytest.fixture
def verified(engine, tmp_path):
    url, switch = engine

    def verify(bug, streams):
        switch.write_text(bug)
        load = {"input_len": "8", "output_len": "20", "concurrency": [streams]}
        # The budget is only a bound: the run ends at its first fault.
        run = tokendyno.verify(engines=[url], budget="30m", probes=400, out=tmp_path, **load)
        (found,) = run.results.verification
        assert found.outcome == "fail", found.reason
        return found.faults[0]

    return verify


def test_two_requests_that_share_a_kv_block(verified):
    fault = verified("shared", streams=4)
    assert fault.conditions == ("batch",)


def test_a_prefix_cache_collision(verified):
    fault = verified("collision", streams=4)
    assert "cache_hit" in fault.conditions


def test_stale_kv_after_a_preemption(verified):
    fault = verified("stale", streams=16)
    assert "preemption" in fault.conditions


def test_attention_that_is_wrong_only_beyond_a_depth(verified):
    fault = verified("window", streams=4)
    assert (fault.kind, fault.conditions) == ("lost_recall", ())
    assert 80 < fault.beyond_tokens < 128
