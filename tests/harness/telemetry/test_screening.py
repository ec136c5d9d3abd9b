import pytest

from harness.results.engines import EngineRecord
from harness.results.findings import Verdict
from harness.results.run import Cell
from harness.run.cells import Circumstances, assess
from harness.telemetry.rows import Samples, ServerSample
from tests.harness.metrics.made_records import MS, records_of, request

BLANK = Cell(engine="e", workload="w", concurrency=8, rate=None, repeat=0, verdict=Verdict.VALID)
OURS = ("mixed_metrics", "other_traffic")


def page(busy_s, running=8, preempted=0, started_s=None):
    series = {
        "vllm:num_requests_running": running,
        "vllm:num_requests_waiting": 0,
        "vllm:request_inference_time_seconds_sum": busy_s,
        "vllm:num_preemptions_total": preempted,
    }
    return {"series": series, "started_s": started_s}


def assessed(*pages, engine=None, **columns):
    """Eight requests run side by side for a second, with these scrapes spread over it."""
    records = records_of([request(0, 100, [100] * 9, **columns) for _ in range(8)])
    step_ns = 1000 * MS // (len(pages) - 1)
    rows = tuple(ServerSample(time_ns=at * step_ns, **each) for at, each in enumerate(pages))
    cell, failures = assess(
        BLANK, records, Samples(rows, 0, 1000 * MS), Circumstances(engine=engine)
    )
    assert not failures
    return cell, [each.code for each in cell.findings if each.code in OURS]


@pytest.mark.parametrize(
    ("pages", "code"),
    [
        ([page(900), page(5200, preempted=300), page(908)], "mixed_metrics"),
        ([page(900), page(2), page(905)], "mixed_metrics"),
        ([page(900, started_s=10), page(908, preempted=300, started_s=99)], "mixed_metrics"),
        ([page(900), page(5200, preempted=300)], "other_traffic"),
        ([page(900, running=40), page(908, running=40, preempted=3)], "other_traffic"),
    ],
)
def test_scrapes_that_are_not_of_our_load_give_no_figure_and_no_diagnosis(pages, code):
    cell, codes = assessed(*pages)
    server = cell.telemetry.server
    assert codes == [code] and "/metrics" in cell.telemetry.unavailable["server"]
    assert (server.batch, server.queue, server.preemptions, cell.timeline) == (None,) * 4
    assert [each.bound for each in cell.diagnosis] == ["unclear"]


def test_one_server_under_our_load_keeps_its_figures():
    cell, codes = assessed(page(900, started_s=10), page(908, preempted=3, started_s=10.5))
    assert (codes, cell.telemetry.server.batch, cell.diagnosis[0].bound) == ([], 8, "kv_capacity")


def test_several_choices_and_an_engine_of_our_own_are_no_other_traffic():
    pages = page(900, running=32), page(932, running=32)
    assert assessed(*pages, choices=4)[1] == []
    assert assessed(*pages, engine=EngineRecord(label="e", kind="vllm", command=("vllm",)))[1] == []
