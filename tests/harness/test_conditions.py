"""What counts as the same conditions, and what the gate and `compare` make of a difference."""

import pytest
from msgspec.structs import replace

from harness.conditions import Aspect, conditions_of, differences, parse_aspects, ran_here
from harness.gate.decide import decide
from harness.gate.decision import Outcome, Side
from harness.gate.options import GateRules
from harness.precision import Precision
from harness.results.engines import EngineRecord, Hardware
from harness.results.run import Environment, Results, WorkloadRecord
from reports.render import terminal
from reports.views.compare import comparison_document
from tests.harness.gate.speeds import STEADY, cells
from tokendyno_errors import UsageError

XEON = {"cpu": "Xeon", "cpu_count": 16}
LAPTOP = {"cpu": "M3", "cpu_count": 8}


def run(machine=XEON, slo=None, **record):
    engine = EngineRecord(label="e", kind="vllm", url="http://host", **record)
    return Results(
        environment=Environment(started="", engines=(engine,), **machine),
        workloads=(WorkloadRecord(name="w", hash="h", description="", slo=slo),),
        cells=tuple(cells(STEADY, goodput_per_s=3.0 if slo else None)),
    )


def started(model="org/8b", weights=None, kv=None, **fields):
    precision = Precision.of("bfloat16", weights, kv)
    return run(command=("serve",), model=model, precision=precision, **fields)


def running(name="org/8b", **fields):
    return run(**{"model": name, "served_as": name} | fields)


def gate(before, after, **rules):
    return decide([(Side(before, "e"), Side(after, "e"))], GateRules(**rules))


UNLIKE = [
    (running("70b"), running("1b"), "model: 70b, against 1b"),
    # The user's --model is only the tokenizer's name, whatever the URL serves.
    (running("70b", model="org/8b"), running("1b", model="org/8b"), "model: 70b, against 1b"),
    (started(), running("70b", model="org/8b"), "model: org/8b, against 70b"),
    (running("x", model="org/8b"), running("x", model="org/1b"), "model: org/8b, against org/1b"),
    (
        running("x", served_from="/70b/hf"),
        running("x", served_from="/1b/hf"),
        "model (loaded from)",
    ),
    (running("org/8b"), running("tuner/8b"), "model: org/8b, against tuner/8b"),
    (run(model="70b"), running("1b"), "model: 70b, against 1b"),
    (started(revision="aaa"), started(revision="bbb"), "model (revision): aaa, against bbb"),
    (started(), started(weights="fp8"), "precision: bfloat16, against fp8"),
    (started(), started(kv="fp8"), "precision (KV cache): none, against fp8"),
    (started(), running(settings={"dtype": "f16"}), "precision: bfloat16, against float16"),
    (started(), started(machine=LAPTOP), "hardware (CPU): 16 × Xeon, against 8 × M3"),
    (running(device="H100"), running(device="H200"), "hardware (GPU): H100, against H200"),
    (started(node=Hardware(gpus="H100")), started(node=Hardware(gpus="H200")), "hardware (GPU)"),
]


@pytest.mark.parametrize(("before", "after", "named"), UNLIKE)
def test_unlike_runs_are_gated_only_if_the_user_says_so_and_the_difference_is_named(
    before, after, named
):
    (refusal,) = gate(before, after).checks
    assert refusal.outcome is Outcome.NOT_COMPARABLE and named in refusal.reason

    aspect = Aspect(named.split()[0].rstrip(":"))
    others = gate(before, after, allow_different=frozenset(Aspect) - {aspect})
    assert others.outcome is Outcome.NOT_COMPARABLE
    meant = gate(before, after, allow_different={aspect})
    assert meant.outcome is Outcome.PASS and any(named in note for note in meant.notes)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (running(), running(machine=LAPTOP)),
        (started("/ci/1/weights"), started("/ci/2/weights")),
        (running("llama3"), running("llama3:latest")),
        (running("alias"), running("alias", model="org/8b")),
        (started(), running("alias", served_from="org/8b")),
        (run(model="org/8b"), running("alias", model="org/8b")),
        (started(), started(kv="float16")),
        (run(command=("serve",), settings={"dtype": "compressed-tensors"}), started(weights="fp8")),
        (
            run(command=("serve",), model="org/8b", settings={"dtype": "bfloat16"}),
            started(kv="f16"),
        ),
        (running(slo="ttft=1s,tpot=50ms"), running(slo="tpot.p99=50ms,ttft.p99=1000ms")),
    ],
)
def test_the_same_conditions_in_other_words_are_no_difference(before, after):
    found = differences(conditions_of(before, "e"), conditions_of(after, "e"))
    assert not [each for each in found if each.certain]


def test_what_a_server_does_not_tell_is_unknown_and_the_gate_says_so():
    assert conditions_of(running(), "e").hardware == Hardware(gpus="unknown", cpu="unknown")
    decision = gate(running(), running(machine=LAPTOP))
    assert decision.outcome is Outcome.PASS
    assert "not compared: precision, hardware." in decision.notes[0]


def test_only_an_engine_known_to_use_this_machines_gpu_is_held_to_its_ceiling():
    host = XEON | {"gpus": ("H100",)}
    assert ran_here(started(machine=host, device="H100"), "e")
    assert not ran_here(started(machine=host, device="cpu"), "e")
    assert not ran_here(running(machine=host, device="H100"), "e")


def test_other_settings_are_what_a_gate_is_for():
    decision = gate(started(settings={"slots": "8"}), started(settings={"slots": "64"}))
    assert decision.outcome is Outcome.PASS
    assert "The sides differ in settings (slots): 8, against 64." in decision.notes


def test_another_slo_spoils_only_goodput():
    strict, lax = running(slo="ttft=100ms"), running(slo="ttft=5s")
    assert gate(strict, lax).outcome is Outcome.PASS
    speed, goodput, *_ = gate(strict, lax, metrics=("output_tokens_per_s", "goodput_per_s")).checks
    assert (speed.outcome, goodput.outcome) == (Outcome.PASS, Outcome.NOT_COMPARABLE)
    assert "ttft.p99=100ms, against ttft.p99=5000ms" in goodput.reason


@pytest.mark.parametrize("side", ["baseline", "candidate"])
def test_an_incomplete_run_never_passes(side):
    sides = {"baseline": running(), "candidate": running()}
    sides[side] = replace(running(), complete=False, planned_cells=20)
    decision = gate(*sides.values())
    assert decision.outcome is Outcome.NOT_COMPARABLE
    assert (
        decision.checks[0].reason == f"The {side}'s run is incomplete: 15 of 20 cells are missing."
    )


def test_compare_names_a_winner_among_unlike_runs_only_if_the_user_says_so():
    faster = replace(started(weights="fp8"), cells=tuple(cells(STEADY, 2)))

    def shown(*allowed):
        document = comparison_document({"old": started(), "new": faster}, allowed)
        return " ".join(terminal.render(document).split())

    for text in shown(), shown(Aspect.PRECISION):
        assert "old and new differ in precision: bfloat16, against fp8." in text
    assert "fastest" not in shown() and "--allow-different precision" in shown()
    assert "new is fastest" in shown(Aspect.PRECISION)


def test_aspects_are_read_as_people_write_them():
    assert parse_aspects(["Model, SLO", "hardware"]) == {"model", "slo", "hardware"}
    assert parse_aspects(["all"]) == set(Aspect)
    with pytest.raises(UsageError, match="Did you mean 'precision'"):
        parse_aspects(["precison"])
