"""Messages and Responses on the real llama-server and the real Ollama."""

import asyncio
import shutil
from pathlib import Path

import pytest

from harness.engines.limits import Limits
from harness.engines.preflight import check_support, preflight
from harness.engines.spec import EngineSpec
from harness.load.pool import Pool
from harness.load.run import run_load
from harness.load.spec import Load
from harness.metrics.compute import measure
from harness.protocols.registry import PROTOCOLS
from tests.harness.engines.fakes import eager_to_end, running, workload
from tests.harness.protocols.official import agreed
from tests.workloads.logs import AGENT, TOOLS, write_log
from tests.workloads.samples import load
from workloads.generate.vocabulary import load_tokenizer

ENDPOINTS = ("messages", "responses")
TEMPLATE = Path(__file__).parents[2] / "tokendyno/tools.jinja"
HAS_OLLAMA = pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on PATH")


def eager_to_call(folder):
    """Make a model that begins a call at once, and ends as soon as the grammar lets it."""
    from safetensors.torch import load_file, save_file

    tokenizer = load_tokenizer(eager_to_end(folder) / "tokenizer.json")
    blanks = [tokenizer.encode(blank, add_special_tokens=False).ids[0] for blank in " \t\n"]
    for file in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        if "lm_head.weight" in tensors:
            tensors["lm_head.weight"][tokenizer.token_to_id("@"), 1] = 50
            tensors["lm_head.weight"][blanks, 1] = -50
        save_file(tensors, file, metadata={"format": "pt"})
    return folder


async def stream_of(engine, endpoint, body):
    protocol, fields = PROTOCOLS[endpoint], {"model": engine.served_name, "stream": True}
    response = await engine.client.ask(protocol, protocol.from_chat(body) | fields, 60)
    return response.text.encode()


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("llamacpp", marks=pytest.mark.llamacpp),
        pytest.param("ollama", marks=HAS_OLLAMA),
    ],
)
def test_a_model_that_would_rather_end_does_the_work_that_is_asked(kind, tmp_path):
    model = str(eager_to_end(tmp_path / "model"))
    limits = Limits(model=model, context=256, slots=2, ignore_eos=True, endpoints=ENDPOINTS)
    spec, work = EngineSpec(kind=kind, flags=("--threads", "1")), workload(64, 20)
    plain = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5, "temperature": 0}

    async def run():
        async with running(spec, limits, tmp_path) as engine, Pool() as pool:
            for endpoint in ENDPOINTS:
                target = await preflight(engine, work, endpoint)
                four, folder = Load(concurrency=2, requests=4), tmp_path / endpoint
                metrics = measure(await run_load(target, work, four, endpoint, folder, pool=pool))
                assert (metrics.input_tokens, metrics.output_tokens) == (4 * 64, 4 * 20)
                assert agreed(endpoint, await stream_of(engine, endpoint, plain))["output"] == 5

    asyncio.run(run())


@pytest.mark.llamacpp
def test_llama_server_replays_an_agents_log_and_its_calls_are_graded(tmp_path):
    model = str(eager_to_call(tmp_path / "model"))
    flags = ("-t", "1", "--chat-template-file", str(TEMPLATE))
    spec = EngineSpec(kind="llamacpp", flags=flags)
    thinks = AGENT | {"thinking": {"type": "enabled", "budget_tokens": 100}}
    logs = {"messages": [AGENT, thinks, AGENT | {"max_tokens": 4}], "responses": [TOOLS] * 2}
    grades = {"messages": {"valid": 2, "cut_off": 1}, "responses": {"valid": 2}}

    async def run():
        limits = Limits(model=model, context=1024, slots=1)
        async with running(spec, limits, tmp_path) as engine, Pool() as pool:
            for endpoint, log in logs.items():
                work, folder = load(write_log(tmp_path, log)), tmp_path / endpoint
                target = await preflight(engine, work, endpoint)
                assert not (await check_support(engine, work, target)).warnings
                records = await run_load(target, work, Load(concurrency=1), "n", folder, pool=pool)
                assert measure(records).replies == grades[endpoint]
                first, second = records.ok[:2]
                assert second["input_tokens"] == first["input_tokens"] > 50
                assert second["cached_tokens"] >= first["input_tokens"] - 1
                (call,) = agreed(endpoint, await stream_of(engine, endpoint, TOOLS))["calls"]
                assert call[0] == "weather"

    asyncio.run(run())
