"""The real `transformers serve`."""

import asyncio
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness.engines.engine import start
from harness.engines.limits import Limits
from harness.engines.preflight import preflight
from harness.engines.probe import probe
from harness.engines.spec import EngineSpec
from harness.load.run import run_load
from harness.load.spec import Load
from tests.harness.engines.fakes import eager_to_end, running, workload


@pytest.mark.skipif(not find_spec("fastapi"), reason="needs the transformers extra")
@pytest.mark.slow
def test_it_does_the_work_that_is_asked_of_a_model_that_would_rather_end(tmp_path):
    program = str(Path(sys.executable).with_name("transformers"))
    spec = EngineSpec(kind="transformers", command=(program,))
    model = str(eager_to_end(tmp_path / "model"))

    async def run():
        limits = Limits(model=model, context=256, slots=2, kv_bytes=1 << 20)
        async with running(spec, limits, tmp_path) as engine:
            assert engine.record.version.startswith("5.")
            target = await preflight(engine, workload(), "completions")
            load = Load(concurrency=2, requests=4)
            records = await run_load(target, workload().take(4), load, "nonce", tmp_path)
            assert records.ok[["input_tokens", "output_tokens"]].tolist() == [(32, 8)] * 4

            attached = await start(EngineSpec(url=engine.url), Limits(), None)
            assert attached.record.kind == "transformers"
            target = await preflight(attached, workload(ignore_eos=False), "completions")
            assert (await probe(attached, target, "Hello", max_tokens=8, temperature=0)).stopped

    asyncio.run(run())
