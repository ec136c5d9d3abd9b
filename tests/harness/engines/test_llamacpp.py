"""The real llama-server, on GGUF files of our own making."""

import asyncio
import json
import subprocess
import sys

import pytest
from tokenizers import Tokenizer

from harness.answers.agreement import agreement
from harness.engines.continuations import PROMPTS, sample_answers
from harness.engines.limits import Limits
from harness.engines.preflight import preflight
from harness.engines.probe import Match, compare_tokenizers, probe
from harness.engines.spec import EngineSpec
from harness.load.run import run_load
from harness.load.spec import Load
from harness.models.gguf import export
from harness.models.resolve import resolve
from harness.models.synthetic import LLAMA3_ROPE, SHAPES, write_checkpoint
from tests.harness.engines.fakes import running, transformers_greedy, workload
from tests.workloads.logs import write_log
from tests.workloads.samples import load

pytestmark = pytest.mark.llamacpp

LLAMACPP = EngineSpec(kind="llamacpp")
EXACT = EngineSpec(kind="llamacpp", flags=("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-ngl", "0"))
SHORT = {"original_max_position_embeddings": 64}
VARIANTS = {
    "llama with biases": {"attention_bias": True},
    "llama3 rope": {"rope_scaling": LLAMA3_ROPE | SHORT},
    "linear rope": {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "mistral": {"architectures": ["MistralForCausalLM"], "model_type": "mistral"},
    "qwen2 with yarn": {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "max_position_embeddings": 256,
        "rope_scaling": {"rope_type": "yarn", "factor": 4.0} | SHORT,
    },
    "qwen3, tied, with wide heads": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "head_dim": 64,
        "tie_word_embeddings": True,
    },
}


def using(use, model, folder, spec=LLAMACPP, dtype="float32"):
    async def run():
        limits = Limits(model=str(model), dtype=dtype, context=256, slots=4)
        async with running(spec, limits, folder) as engine:
            return await use(engine)

    return asyncio.run(run())


async def greedy(engine, prompts, count):
    body = {"n_predict": count, "temperature": 0, "return_tokens": True}
    asked = (engine.client.post("/completion", body | {"prompt": ids}, 300) for ids in prompts)
    return [response.json["tokens"] for response in await asyncio.gather(*asked)]


def own_file(path):
    export.write_gguf(resolve("synthetic:tiny"), "F32", path)
    return EngineSpec(label="own", kind="llamacpp", model=str(path))


def test_smollm2_gives_transformers_tokens(smollm2, tmp_path):
    tokenizer = smollm2 / "tokenizer.json"
    texts = ["The capital of France is", "def fibonacci(n):", "🦙🦙🦙🦙"]
    prompts = [Tokenizer.from_file(str(tokenizer)).encode(text).ids for text in texts]

    async def use(engine):
        assert await compare_tokenizers(engine, tokenizer) is Match.SAME
        return await greedy(engine, prompts, 16)

    assert using(use, smollm2, tmp_path) == transformers_greedy(smollm2, prompts, 16)


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_architecture_gives_transformers_tokens(variant, tmp_path):
    folder = tmp_path / "model"
    write_checkpoint(SHAPES["tiny"] | VARIANTS[variant], folder)
    prompts = [list(range(300, 420)), list(range(900, 1000, 3))]
    ours = using(lambda engine: greedy(engine, prompts, 12), folder, tmp_path, EXACT)
    assert ours == transformers_greedy(folder, prompts, 12)


def test_16_bit_files_agree_and_a_file_without_the_reordering_does_not(tmp_path, monkeypatch):
    right = using(sample_answers, "synthetic:tiny", tmp_path)
    assert all(len(answer.steps) == 16 for answer in right.answers)
    for dtype in ("float16", "bfloat16"):
        narrow = using(sample_answers, "synthetic:tiny", tmp_path, dtype=dtype)
        assert agreement(narrow, right).agrees is True
    monkeypatch.setattr(export, "interleave", lambda rows, head_dim: rows)
    wrong = using(sample_answers, "synthetic:tiny", tmp_path, own_file(tmp_path / "wrong.gguf"))
    assert agreement(wrong, right).agrees is False


@pytest.mark.parametrize("ours", [True, False])
def test_neither_half_a_character_nor_eos_cuts_a_request_short(ours, tmp_path, monkeypatch):
    """Each is forced by a bias, on top of whatever preflight found that it has to ban."""
    spec = LLAMACPP
    if not ours:  # As llama.cpp's own converter writes it.
        monkeypatch.setattr(export, "partial_tokens", lambda raw: [])
        spec = own_file(tmp_path / "theirs.gguf")
    half = Tokenizer.from_file(str(resolve("synthetic:tiny").tokenizer)).token_to_id("¡")

    async def use(engine):
        target = await preflight(engine, workload(), "completions")
        bans = target.defaults.pop("logit_bias", [])
        assert not ours or [half, False] not in bans
        for token_id in (half, 2):
            bias = [[token_id, 100], *bans]
            tried = await probe(engine, target, [500], logit_bias=bias, ignore_eos=True)
            assert tried.worked and not tried.stopped

    using(use, "synthetic:tiny", tmp_path, spec)


def test_its_cache_can_be_reset(tmp_path):
    async def use(engine):
        async def cached():
            body = {"prompt": PROMPTS[0], "max_tokens": 1}
            return (await engine.client.post("/v1/completions", body)).json["timings"]["cache_n"]

        return await cached(), await cached() > 50, await engine.reset_cache(), await cached()

    assert using(use, "synthetic:tiny", tmp_path) == (0, True, True, 0)


def test_a_log_reuses_prefixes_from_the_host_cache_and_none_from_an_earlier_cell(tmp_path):
    texts = [f"{topic} " * 30 + str(turn) for turn in range(2) for topic in ("cat", "dog")]
    log = load(write_log(tmp_path, [{"prompt": text, "output_tokens": 1} for text in texts]))

    async def run():
        limits = Limits(model="synthetic:tiny", context=256, slots=1, cache_tokens=1000)
        async with running(LLAMACPP, limits, tmp_path) as engine:
            target = await preflight(engine, log, "completions")
            cells = [await run_load(target, log, Load(concurrency=1), n, tmp_path) for n in "ab"]
            return [(cell.ok["cached_tokens"] >= 30).tolist() for cell in cells]

    assert asyncio.run(run()) == [[False, False, True, True]] * 2


def test_few_streams_keep_to_consecutive_slots(tmp_path):
    async def use(engine):
        target = await preflight(engine, workload(), "completions")
        before = json.loads((await engine.client.get("/slots")).text)
        load = Load(concurrency=2, requests=8)
        records = await run_load(target, workload().take(8), load, "nonce", tmp_path)
        after = json.loads((await engine.client.get("/slots")).text)
        pairs = zip(before, after, strict=True)
        return len(records.ok), [a["id"] for a, b in pairs if a.get("id_task") != b.get("id_task")]

    assert using(use, "synthetic:tiny", tmp_path) == (8, [0, 1])


def test_it_is_benchmarked_beside_ref(tmp_path):
    options = "--concurrency 4 --requests 8 --repeats 1 --input-len 24 --output-len 8"
    command = f"-m tokendyno bench --model synthetic:tiny --no-telemetry {options}".split()
    engines = ["--engine", "ref", "--engine", "llamacpp"]
    subprocess.run([sys.executable, *command, *engines, "--out", tmp_path / "run"], check=True)
    results = json.loads((tmp_path / "run/results.json").read_text())
    assert {(c["engine"], c["input_tokens"], c["output_tokens"]) for c in results["cells"]} == {
        ("ref", 192, 64),
        ("llamacpp", 192, 64),
    }
    assert [each["agrees"] for each in results["agreement"]] == [True]
    ref, llamacpp = results["environment"]["engines"]
    assert ref["settings"] == llamacpp["settings"] and llamacpp["version"]
