"""The real vLLM. $VLLM_PYTHON names the interpreter of an environment that has its CPU build."""

import asyncio
import json
import os
import subprocess
import sys

import pytest
from tokenizers import Tokenizer

from harness.engines.limits import Limits
from harness.engines.memory_budget import share_device
from harness.engines.spec import EngineSpec
from tests.harness.engines.fakes import running, transformers_greedy

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1800)]


@pytest.fixture
def spec():
    if python := os.environ.get("VLLM_PYTHON"):
        command = (python, "-m", "vllm.entrypoints.openai.api_server")
        return EngineSpec(kind="vllm", command=command, flags=("--enforce-eager",))
    return EngineSpec(kind="vllm")


def test_smollm2_gives_transformers_tokens(spec, smollm2, tmp_path):
    tokenizer = Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    prompts = [tokenizer.encode(text).ids for text in ("The capital of France is", "def fib(n):")]
    limits = share_device([spec], Limits(model=str(smollm2), dtype="float32", context=256)).limits

    async def run():
        async with running(spec, limits, tmp_path) as engine:
            body = {"max_tokens": 24, "temperature": 0, "return_token_ids": True}
            asked = [body | {"prompt": ids} for ids in prompts]
            replies = [await engine.client.post("/v1/completions", one, 300) for one in asked]
            return [response.json["choices"][0]["token_ids"] for response in replies]

    assert asyncio.run(run()) == transformers_greedy(smollm2, prompts, 24)


def test_it_is_benchmarked_beside_ref_on_a_synthetic_model(spec, tmp_path):
    plan = tmp_path / "plan.toml"
    plan.write_text(
        f"""
        model = "synthetic:tiny"
        [[engines]]
        kind = "ref"
        [[engines]]
        kind = "vllm"
        command = {json.dumps(spec.command)}
        flags = {json.dumps(spec.flags)}
        """
    )
    options = "--concurrency 4 --requests 8 --repeats 1 --input-len 24 --output-len 8"
    command = [sys.executable, "-m", "tokendyno", "bench", plan, *options.split()]
    subprocess.run([*command, "--out", tmp_path / "run"], check=True)
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert {(c["engine"], c["input_tokens"], c["output_tokens"]) for c in results["cells"]} == {
        ("ref", 192, 64),
        ("vllm", 192, 64),
    }
    assert [each["agrees"] for each in results["agreement"]] == [True]
    assert results["agreement"][0]["logprob_gap"] is not None
    ref, vllm = results["environment"]["engines"]
    assert ref["settings"] == vllm["settings"] and vllm["version"]
