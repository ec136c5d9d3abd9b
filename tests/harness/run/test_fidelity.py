"""Fidelity of real engines on synthetic:tiny, whose random weights make any rounding count."""

import asyncio
import shutil

import pytest
from msgspec.structs import replace

import tokendyno
from harness.answers.fidelity import fidelity
from harness.engines import continuations
from harness.engines.adapters.openai import Openai
from harness.engines.limits import Limits
from harness.engines.logprobs import Predictor
from harness.engines.memory_budget import Sharing
from harness.engines.spec import EngineSpec
from harness.gate.inputs import StoredRun, plan_gate
from harness.gate.options import GateRules
from harness.plan.schema import PlanError
from harness.run.fidelity_check import stored_continuations
from tests.harness.engines.fakes import running
from tests.harness.run.runs import bench, started_mock
from tests.reports.samples import cell, results

TINY = "synthetic:tiny"
ONE_THREAD = "llamacpp --threads 1"


@pytest.fixture(scope="module", autouse=True)
def little_text():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(continuations, "PROMPT_TOKENS", (300, *[16] * 9))
        patch.setattr(continuations, "NEW_TOKENS", 10)
        yield


@pytest.fixture(scope="module")
def in_turn(tmp_path_factory):
    """No two engines are loaded together, and the reference runs first."""
    if not shutil.which("llama-server"):
        pytest.skip("needs llama-server on PATH")

    def apart(specs, limits):
        return Sharing(limits=limits, groups=tuple((spec,) for spec in specs))

    folder = tmp_path_factory.mktemp("run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("harness.plan.schedule.share_device", apart)
        bench(folder, [ONE_THREAD], model=TINY, quant="Q8_0,Q4_0,kv-q4_0", agreement=True)
    return tokendyno.load(folder)


def test_fewer_bits_move_the_output_further_though_the_engines_never_met(in_turn):
    found = {
        each.engine.removeprefix("llamacpp").strip(): each for each in in_turn.results.fidelity
    }
    assert {each.reference for each in found.values()} == {"llamacpp"}
    assert found[""].kl.high < 1e-4 < found["Q8_0"].kl.low
    assert found["Q8_0"].kl.high < found["Q4_0"].kl.low
    assert found["kv-q4_0"].kl.low > 1e-3
    assert found[""].top1_share.value > 0.95 > found["Q4_0"].top1_share.value
    assert all(check.agrees is not False for check in in_turn.results.agreement)


def test_a_variant_serves_a_smaller_file_after_long_prompts_too(in_turn):
    sizes = [record.weight_bytes for record in in_turn.results.environment.engines]
    assert sizes[0] == sizes[3] > 3 * sizes[1] > 3 * sizes[2]
    written = stored_continuations(in_turn.folder)["llamacpp Q4_0"].continuations
    assert 250 < len(written[0].prompt) <= 300 and written[0].predictions[0].logprobs


def test_a_finished_run_resumes_without_starting_anything(in_turn, monkeypatch):
    monkeypatch.setattr("harness.run.server_group.Servers.load", None)
    resumed = tokendyno.run(out=in_turn.folder, resume=True)
    assert resumed.results.fidelity == in_turn.results.fidelity


@pytest.mark.parametrize("published", [False, True])
def test_the_gate_fails_a_candidate_that_is_too_far_off(in_turn, published, tmp_path):
    run = tokendyno.Run(tmp_path, in_turn.results) if published else in_turn

    def outcome(max_kl):
        sides = ("llamacpp", "llamacpp Q4_0")
        return tokendyno.compare(run, run, engines=sides, metrics=(), max_kl=max_kl).outcome

    assert (outcome(0.001), outcome(50)) == ("fail", "pass")


def test_separate_runs_are_gated_by_what_each_wrote(in_turn, tmp_path):
    other = replace(in_turn.results, fidelity=())

    def check(folder):
        candidate, sides = tokendyno.Run(folder, other), ("llamacpp", "llamacpp Q4_0")
        decision = tokendyno.compare(in_turn, candidate, engines=sides, max_kl=0.001)
        return next(check for check in decision.checks if check.subject == "fidelity")

    assert check(in_turn.folder).outcome == "fail"
    assert check(tmp_path).outcome == "not comparable"


def test_the_reference_engine_scores_in_one_pass_what_it_writes_by_ids_or_as_text(tmp_path):
    class Wordless(Predictor):
        async def complete(self, logprobs=None, **fields):
            return await super().complete(**fields)

    async def measure():
        limits = Limits(model=TINY, context=512, slots=4)
        async with running(EngineSpec(kind="ref"), limits, tmp_path) as engine:
            own, written = engine.adapter, {}
            wordless = type("Kind", (Openai,), {"predictor": Wordless})
            for name, engine.adapter in {"text": Openai, "tokens": wordless, "ids": own}.items():
                written[name] = await continuations.continue_text(engine)
            return await continuations.score(engine, written)

    found = {name: fidelity(name, "ref", pairs) for name, pairs in asyncio.run(measure()).items()}
    for name in ("ids", "text"):
        assert found[name].kl.high < 1e-6 and found[name].top1_share.value == 1
    assert found["ids"].tokens == 100
    assert found["tokens"].kl is None and found["tokens"].top1_share.value > 0.5


def test_an_engine_that_cannot_be_judged_says_why_and_keeps_its_cells(tmp_path):
    run = bench(tmp_path, [started_mock("a")], fidelity=True)
    assert run.cells[0].requests_ok and not run.fidelity
    assert "fidelity of a: its tokenizer is unknown" in " ".join(run.notes)


def test_a_gate_that_could_have_no_kl_is_refused_before_it_measures(tmp_path):
    stored = StoredRun(tmp_path, results([cell("a", 2, 100.0)]))
    limited, commands = GateRules(max_kl=0.01), (None, None)
    with pytest.raises(PlanError, match="Measure that run with --fidelity"):
        plan_gate((stored, "ref"), commands, None, {"model": TINY}, limited)
    with pytest.raises(PlanError, match="--no-fidelity"):
        plan_gate(("ref", "ref"), commands, None, {"model": TINY, "fidelity": False}, limited)
    live = plan_gate(("ref --dtype bfloat16", "ref"), commands, None, {"model": TINY}, limited)
    assert live.schedule.measures_fidelity and live.schedule.plan.reference == "baseline"
