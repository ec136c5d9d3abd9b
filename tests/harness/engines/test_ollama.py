"""The real Ollama."""

import asyncio
import json
import shutil

import pytest

from harness.answers.agreement import UNSPELLED, agreement
from harness.engines.continuations import sample_answers
from harness.engines.engine import start
from harness.engines.limits import Limits
from harness.engines.preflight import preflight
from harness.engines.probe import probe
from harness.engines.spec import EngineSpec
from harness.load.run import run_load
from harness.load.spec import Load
from harness.models.resolve import resolve
from tests.harness.engines.fakes import eager_to_end, running, workload
from tokendyno_errors import PreflightError
from workloads.build import build
from workloads.generate.vocabulary import load_tokenizer
from workloads.spec import parse_spec

pytestmark = pytest.mark.skipif(not shutil.which("ollama"), reason="needs ollama on PATH")


def using(use, model, folder, kind="ollama", ignore_eos=True):
    async def run():
        limits = Limits(model=str(model), context=256, slots=2, ignore_eos=ignore_eos)
        spec = EngineSpec(kind=kind, flags=("--threads", "1"))
        async with running(spec, limits, folder) as engine:
            return await use(engine)

    return asyncio.run(run())


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    return eager_to_end(tmp_path_factory.mktemp("eager") / "model")


def test_it_does_the_work_that_is_asked_of_a_model_that_would_rather_end(eager, tmp_path):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 4}
    (tmp_path / "log.jsonl").write_text(json.dumps(body))
    log = build(parse_spec(str(tmp_path / "log.jsonl")), 1)

    async def use(engine):
        assert engine.record.version and engine.identity.context == 256
        assert not engine.record.handicaps  # It has both its slots.
        for endpoint in ("completions", "chat"):
            target = await preflight(engine, workload(), endpoint)
            assert (target.prompt_overhead > 0) == (endpoint == "chat")
            (folder := tmp_path / endpoint).mkdir()
            load = Load(concurrency=2, requests=4)
            records = await run_load(target, workload().take(4), load, "nonce", folder)
            assert records.ok[["input_tokens", "output_tokens"]].tolist() == [(32, 8)] * 4
        logged = await run_load(target, log, Load(concurrency=1, requests=1), "nonce", tmp_path)
        assert logged.ok["output_tokens"].tolist() == [4]
        assert await engine.reset_cache()
        # To the agreement check, its end token is still one.
        assert (await sample_answers(engine)).answers[0].steps[0].token == UNSPELLED

    using(use, eager, tmp_path)


def test_a_running_one_is_recognised_and_its_faults_are_named(eager, tmp_path):
    async def use(started):
        engine = await start(EngineSpec(url=started.url), Limits(model=started.served_name), None)
        assert (engine.record.kind, engine.record.version) == ("ollama", started.record.version)
        target = await preflight(engine, workload(), "completions")
        assert (await probe(engine, target, "Hello", max_tokens=8, temperature=0)).stopped
        assert any("may end early" in note for note in engine.record.notes)
        with pytest.raises(PreflightError, match=r"context of 256.*OLLAMA_CONTEXT_LENGTH"):
            await preflight(engine, workload(300), "completions")

    using(use, eager, tmp_path, ignore_eos=False)


@pytest.mark.llamacpp
def test_it_has_the_answers_and_the_logprobs_of_llamacpp(tmp_path):
    tokenizer = load_tokenizer(resolve("synthetic:tiny").tokenizer)
    ids = tokenizer.encode(" btz dby bh elh dcw").ids

    async def use(engine):
        scored = await engine.adapter.predictor(engine, tokenizer).score(ids[:3], ids[3:], 0)
        return await sample_answers(engine), [each.logprobs[each.token] for each in scored]

    ours, theirs = (using(use, "synthetic:tiny", tmp_path, kind) for kind in ("ollama", "llamacpp"))
    found = agreement(ours[0], theirs[0])
    assert found.agrees is True and found.logprob_gap is not None
    assert len(ours[1]) == 2 and ours[1] == pytest.approx(theirs[1], abs=0.02)


@pytest.mark.llamacpp
def test_its_chat_answers_are_asked_of_the_tag_that_has_the_template(tmp_path):
    async def use(engine):
        return await sample_answers(engine, [await preflight(engine, workload(), "chat")])

    ours, theirs = (using(use, "synthetic:tiny", tmp_path, kind) for kind in ("ollama", "llamacpp"))
    assert all(ours.streamed) and agreement(ours, theirs).agrees is True
