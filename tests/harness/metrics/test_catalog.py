"""Every command takes the same metric names, and a new metric is one entry in the catalog."""

import csv
import re

import pytest
from msgspec.structs import replace

import tokendyno
from harness.gate.options import GateRules
from harness.metrics import catalog
from harness.metrics.catalog import CATALOG, Metric, find_metric
from harness.metrics.compute import measure
from harness.metrics.slo import parse_slo, screen_slo
from harness.results.folder import save_results
from harness.results.metrics import Distribution, Metrics
from harness.results.run import Environment, Results
from harness.tune.objective import parse_objective
from reports import formats
from reports.views.gate import gate_document
from tests.harness.gate.speeds import STEADY, cells
from tests.harness.metrics.made_records import records_of, request
from tokendyno_errors import UsageError


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("ttft.p99", "ttft_ms.p99"),
        ("ttft_ms.p99", "ttft_ms.p99"),
        ("TTFT", "ttft_ms.p99"),
        ("stall.p99", "stall_ms.p99"),
        ("itl.max", "itl_ms.max"),
        ("e2el.median", "e2e_ms.p50"),
        ("sessions.later_ttft.p50", "sessions.later_ttft_ms.p50"),
    ],
)
def test_every_command_takes_the_same_spellings(spelling, name):
    assert parse_slo(f"{spelling}=1s").limits[0].name == name
    rules = GateRules(metrics=(spelling, name), floors={spelling: 1})
    assert (rules.metrics, rules.floors) == ((name,), {name: 1})
    assert parse_objective(spelling, None).name == name


@pytest.mark.parametrize("metric", CATALOG, ids=lambda metric: metric.name)
def test_each_name_is_a_path_in_a_cell(metric):
    found = measure(records_of([request(0, session=0, turn=0, session_turns=1)]))
    assert metric.read(Metrics()) is None
    assert find_metric(metric.short_name) is metric
    for key in () if metric.reader else metric.name.split("."):
        assert hasattr(found, key)
        found = getattr(found, key)


def test_two_floors_for_one_metric_are_refused():
    with pytest.raises(UsageError, match="same metric"):
        GateRules(floors={"ttft.p99": 1, "ttft_ms.p99": 2})


def decode_ms(cell):
    return None if cell.e2e_ms.mean is None else cell.e2e_ms.mean - cell.ttft_ms.mean


def stored_run(folder, e2e_ms, day):
    latencies = {"ttft_ms": Distribution(mean=100.0), "requests_ok": 9}
    made = [
        replace(cell, e2e_ms=Distribution(mean=e2e_ms + cell.repeat))
        for cell in cells(STEADY, **latencies)
    ]
    folder.mkdir()
    environment = Environment(started=f"2026-01-0{day}T00:00:00")
    save_results(folder, Results(environment=environment, cells=tuple(made)))
    return folder


def test_a_new_metric_is_one_entry(monkeypatch, tmp_path):
    entry = Metric(
        "decode_ms",
        "decode time",
        "ms",
        higher_is_better=False,
        reader=decode_ms,
        per_request=lambda times: times.e2e - times.ttft,
    )
    monkeypatch.setattr(catalog, "CATALOG", [*CATALOG, entry])
    fast, slow = stored_run(tmp_path / "a", 300, day=1), stored_run(tmp_path / "b", 500, day=2)
    fast_cell, slow_cell = (tokendyno.load(run).results.cells[0] for run in (fast, slow))

    slo = parse_slo("decode=250ms")
    assert screen_slo(slo, fast_cell).met
    assert screen_slo(slo, slow_cell).reason == "decode was 400.0 ms, over 250 ms"
    one_of_two = records_of([request(0, 100, [100]), request(0, 100, [400])])
    assert measure(one_of_two, slo).goodput_per_s == 2

    decision = tokendyno.compare(fast, slow, metrics=["decode"])
    assert (decision.checks[0].subject, decision.checks[0].outcome) == ("decode_ms", "fail")

    objective = parse_objective("decode", None)
    scores = [objective.score(objective.read(cell), cell) for cell in (fast_cell, slow_cell)]
    assert scores[0] == 2 * scores[1]

    (series,) = tokendyno.history(tmp_path, metrics=["decode"]).series
    assert list(series.values) == pytest.approx([202, 402], abs=0.1)

    assert "decode" in formats.render(gate_document(decision, "", False), {}, "markdown")
    report = " ".join(tokendyno.report(slow, format="terminal").split())
    assert re.search(r"Other metrics \S+ decode time ms ─+ \S+ 402 ", report)
    assert next(csv.DictReader(tokendyno.report(slow, format="csv").splitlines()))["decode_ms"]
