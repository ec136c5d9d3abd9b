"""What `size` concludes about made-up servers whose truth is known."""

import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks import size_simulation
from benchmarks.size_simulation import Server, records_of, sized
from harness.metrics.slo import parse_slo
from harness.plan.reading import make_plan
from harness.plan.schedule import PlannedCell, make_schedule
from harness.results.findings import Finding, Severity
from harness.results.run import Environment, Results
from harness.results.sizing import SlotModel
from harness.run import cells
from harness.run.slo_trials import needed_s
from harness.size.measured import measurements_of
from harness.size.predict import predict
from harness.size.tails import tails_in
from reports.views import size as view
from tests.harness.metrics.test_evidence import cell_of
from tests.harness.size.simulated import calibration

TWO_SLOTS = SlotModel(batch_limit=2, first_ms=50, span_ms=200)


def answer(server, budget_s=600):
    return sized(server, 15.0, budget_s, seed=1)


def confirming(sizing):
    return [trial for trial in sizing.trials if trial.confirming]


def test_a_sound_fleet_is_confirmed_by_one_last_trial():
    sizing = answer(Server())
    assert (sizing.replicas, sizing.basis) == (3, "measured")
    assert confirming(sizing) == [sizing.trials[-1]]
    assert sizing.trials[-1].requests >= 299 and sizing.trials[-1].duration_s > 60


def test_a_limit_per_minute_costs_replicas_or_leaves_the_answer_unconfirmed():
    limited = Server(per_minute=200)  # 15 req/s are 900 per minute.
    patient = answer(limited, 900)
    assert (patient.replicas, patient.basis) == (5, "measured")
    hurried = answer(limited, 30)
    assert (hurried.basis, hurried.replica_range, hurried.confirming_s) == ("predicted", (2, 3), 75)


def test_a_tail_that_stays_at_any_load_means_no_fleet():
    sizing = answer(Server(slow_share=0.03), 900)
    assert (sizing.replicas, sizing.basis) == (None, "measured")


@pytest.mark.parametrize("budget_s", [10, 60, 150, 400])
@pytest.mark.parametrize("server", [Server(slow_share=0.03), Server(stall_s=2, stall_every_s=15)])
def test_no_budget_confirms_a_lucky_fleet(server, budget_s):
    sizing = answer(server, budget_s)
    assert not (sizing.replicas and sizing.basis == "measured")
    assert len(confirming(sizing)) <= 1


def test_a_trial_that_came_close_to_the_limit_asks_for_a_longer_one():
    slo, close = parse_slo("ttft.p99=500ms"), cell_of(1000, range(0, 1000, 150), duration_s=200)
    assert needed_s(slo, 5, None) == 75
    assert needed_s(slo, 5, close) == 800  # 28 of 4,000 are surely under 1%, and 21 of 3,000 not.


def test_suspect_trials_neither_confirm_a_fleet_nor_rule_one_out(monkeypatch):
    def on_a_busy_machine(*arguments):
        found = assess(*arguments)
        busy = Finding(code="cpu_contention", severity=Severity.SUSPECT, message="Busy.")
        return found._replace(cell=replace(found.cell, findings=(*found.cell.findings, busy)))

    assess = cells.assess
    monkeypatch.setattr(size_simulation.cells, "assess", on_a_busy_machine)
    sizing = answer(Server(per_minute=200), 900)
    assert (sizing.basis, sizing.replica_range) == ("predicted", (2, 5))
    assert sizing.unconfirmed == "The cell is suspect. Busy."


def test_the_report_sets_each_limit_beside_its_own_figure():
    sizing = replace(answer(Server(), 30), slo="ttft.p99=5s,tpot.p99=1ms")
    _, limits = view._trials([sizing])
    sides = {row[2]: getattr(row[5], "text", row[5]) for row in limits.rows}
    assert sides == {"ttft.p99=5000ms": "within", "tpot.p99=1ms": "over"}


def planned_at(rate, requests=600):
    flags = {"engines": ["a=http://127.0.0.1:1"], "input_len": 8, "output_len": 2}
    schedule = make_schedule(make_plan(flags=flags | {"rate": rate, "requests": requests}))
    return PlannedCell(schedule.engines[0], schedule.steps[0])


@pytest.mark.parametrize(("slow_share", "p99_ms"), [(0.0, 50), (0.03, 1550)])
def test_a_tail_that_was_seen_at_one_load_is_predicted_at_another(slow_share, p99_ms):
    step = planned_at(2).step
    records = records_of(Server(slow_share=slow_share), step, np.random.default_rng(0))
    server = replace(TWO_SLOTS, tails=tails_in(TWO_SLOTS, step.workload, records))
    waits = predict(calibration(server), planned_at(0.1).step).ttft_ms
    assert (waits.p50, waits.p99) == pytest.approx((50, p99_ms), rel=0.15)


def test_a_prediction_agrees_with_the_run_at_its_load_and_is_no_better_above_it():
    planned = planned_at(4)
    server = Server(stall_s=3, stall_every_s=20, per_minute=200)
    records = records_of(server, planned.step, np.random.default_rng(0))
    cell = cells.assess(cells.blank(planned), records, None, cells.Circumstances()).cell
    results = Results(environment=Environment(started=""), cells=(cell,))
    measured = measurements_of(results, "a", cell.workload)

    def at(rate, replicas=1):
        return predict(calibration(TWO_SLOTS), planned_at(rate).step, replicas, measured=measured)

    assert at(4).ttft_ms.p99 == cell.ttft_ms.p99 > 2000
    assert at(4).requests_per_s == pytest.approx(cell.requests_per_s, rel=0.05)
    assert "This run measured this load" in at(4).caveats[-2] and "429" in at(4).caveats[-1]
    assert at(10, replicas=2).ttft_ms.p99 >= cell.ttft_ms.p99 > at(1).ttft_ms.p99
