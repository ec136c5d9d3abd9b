"""Sessions against the mock. Only the order of events is asserted, and never how long they took."""

import numpy as np
import pytest

from harness.gate.options import parse_rules
from harness.load.spec import Load
from harness.metrics.catalog import find_metric
from harness.results.metrics import Metrics
from tests.harness.load.loadgen import fixed
from tests.workloads.samples import load as workload_of
from workloads.request import Request
from workloads.workload import Workload

MS = 1_000_000


def two_turns(think_ms):
    first = Request(input_tokens=8, output_tokens=2)
    later = Request(input_tokens=8, output_tokens=2, after=0, think_ms=think_ms)
    return Workload(name="turns", requests=(first, later))


@pytest.mark.parametrize("load", [Load(concurrency=1), Load()], ids=["closed", "replay"])
def test_sub_agents_start_together_and_the_main_agent_thinks_once_all_have_ended(loadgen, load):
    cell = loadgen.run(load, workload_of("agent.json", speedup=100, think_cap=0.04))
    due, end = cell.records.requests["due_ns"], cell.records.requests["end_ns"]
    assert (due[1], due[3]) == (end[0] + 5 * MS, end[0])
    assert due[2] == end[1] + 30 * MS
    assert (due[4], due[5]) == (max(end[2], end[3]) + 30 * MS, end[4] + 40 * MS)
    assert np.all(cell.records.requests["sent_ns"] >= due)

    sessions = cell.metrics.sessions
    assert (sessions.started, sessions.completed) == (1, 1)
    assert (sessions.first_ttft_ms.count, sessions.later_ttft_ms.count) == (3, 3)
    assert sessions.ideal_cache_hit_share == 24 / 63
    assert sessions.time_ms.max <= (end[5] - due[0]) / MS - 70


def test_a_sessions_time_is_that_of_its_turns_without_the_pauses(loadgen):
    cell = loadgen.run(Load(concurrency=2), workload_of("sessions.jsonl", speedup=50))
    rows, sessions = cell.records.requests, cell.metrics.sessions
    assert rows["session"].tolist() == [0, 1, 0, 1, 0]
    spans_ms = (rows["end_ns"] - rows["sent_ns"]) / MS
    times_ms = [spans_ms[[0, 2, 4]].sum(), spans_ms[[1, 3]].sum()]
    assert (sessions.time_ms.mean, sessions.time_ms.max) == pytest.approx(
        (np.mean(times_ms), max(times_ms))
    )
    assert 0 < sessions.idle_share < 1


def test_a_timed_load_ends_in_the_middle_of_a_pause_with_its_sessions_incomplete(loadgen):
    cell = loadgen.run(Load(concurrency=2, duration_s=1.0), two_turns(think_ms=3_600_000))
    assert cell.records.requests["session"].tolist() == [0, 2]
    sessions = cell.metrics.sessions
    assert (sessions.started, sessions.completed, sessions.time_ms.p50) == (2, 0, None)


def test_a_rate_that_pauses_hold_back_is_a_finding(loadgen):
    assert "rate_not_offered" in loadgen.run(Load(rate=1000), two_turns(think_ms=50)).findings


def test_too_few_sessions_get_advice_and_single_requests_no_figures(loadgen):
    cell = loadgen.run(Load(concurrency=3), two_turns(think_ms=0))
    assert "sessions=3" in cell.findings["low_concurrency"].advice
    assert loadgen.run(Load(concurrency=2), fixed(2)).metrics.sessions is None


def test_a_gate_reads_the_figures_of_sessions_where_there_are_any(loadgen):
    [_, name] = parse_rules("5%", ["sessions.later_ttft_ms.p50"], []).metrics
    metrics = loadgen.run(Load(concurrency=1), two_turns(think_ms=0)).metrics
    assert find_metric(name).read(metrics) == metrics.sessions.later_ttft_ms.p50 > 0
    assert find_metric(name).read(Metrics()) is None
