import pytest

from harness.answers.structured_output import Grade
from harness.load.records import Records
from harness.load.spec import Load
from harness.metrics.compute import measure
from harness.metrics.slo import parse_slo, screen_slo
from harness.metrics.timing import steady_window_ns
from harness.protocols.outcome import Outcome
from tests.harness.metrics.made_records import MS, closed_loop, records_of, request
from tokendyno_errors import UsageError


def test_each_figure_follows_its_definition():
    metrics = measure(records_of([request(0, 100, [10, 30]), request(140, 200, [60, 20, 40, 40])]))
    assert metrics.duration_s == 0.5
    assert (metrics.output_tokens_per_s, metrics.total_tokens_per_s) == (16, 416)
    assert (metrics.ttft_ms.mean, metrics.ttft_ms.max) == (150, 200)
    assert metrics.tpot_ms.mean == (20 + 40) / 2
    assert (metrics.itl_ms.count, metrics.itl_ms.p50) == (6, 35)
    assert (metrics.stall_ms.mean, metrics.e2e_ms.mean) == (45, 250)
    assert metrics.achieved_concurrency == 1
    assert metrics.goodput_per_s is metrics.fairness is None
    assert metrics.tenants == metrics.classes == ()


def test_an_open_loop_counts_from_the_due_time_and_a_closed_loop_from_sending():
    late = [request(3_000, 500, due_ms=200)]
    assert measure(records_of(late, Load(rate=1))).ttft_ms.max == 3_300
    assert measure(records_of(late, Load())).ttft_ms.max == 3_300
    assert measure(records_of(late, Load(concurrency=1))).ttft_ms.max == 500


def test_one_token_has_no_tpot():
    metrics = measure(records_of([request(0, 50, [])]))
    assert (metrics.tpot_ms.mean, metrics.itl_ms.mean, metrics.ttft_ms.mean) == (None, None, 50)


def test_tpot_goes_by_tokens_and_not_by_chunks_or_choices():
    assert measure(records_of([request(0, 50, [80], output_tokens=9)])).tpot_ms.mean == 10
    two = records_of([request(0, 50, [80], output_tokens=18, choices=2)])
    assert measure(two).tpot_ms.mean == 10


def test_failed_and_cancelled_requests_add_no_tokens_and_no_latency():
    requests = [
        request(0),
        request(0, 1, [999], outcome=Outcome.ERROR_EVENT),
        request(0, 1, [999], outcome=Outcome.CANCELLED),
        request(0, None, outcome=Outcome.HTTP_ERROR, status=429, end_ns=700 * MS),
    ]
    metrics = measure(records_of(requests, samples={"HTTP 429": "Busy"}))
    assert (metrics.requests_ok, metrics.requests_failed, metrics.requests_cancelled) == (1, 2, 1)
    assert (metrics.output_tokens, metrics.itl_ms.max, metrics.ttft_ms.mean) == (10, 10, 50)
    assert {failure.cause: failure.sample for failure in metrics.failures} == {
        "error event": "",
        "HTTP 429": "Busy",
    }
    assert metrics.worst_wait_ms == 700


def test_the_steady_window_leaves_out_the_ramp_and_the_tail():
    requests = [request(0, 100, [10] * 10), request(0, 150, [10] * 10), request(200, 10, [10] * 99)]
    records = records_of(requests, Load(concurrency=2))
    assert steady_window_ns(records) == (150 * MS, 250 * MS)
    assert measure(records).steady_output_tokens_per_s == pytest.approx(2 / 0.010)


def test_working_in_blocks_changes_nothing(monkeypatch):
    records = records_of(closed_loop(gaps_ms=range(6, 15)), Load(concurrency=4))
    whole = measure(records)
    monkeypatch.setattr(Records.chunk_blocks, "__defaults__", (0, 7))
    assert measure(records) == whole


def test_goodput_counts_requests_that_met_every_limit():
    requests = [
        request(0, 50, [10]),
        request(0, 50, []),
        request(0, 900, [100]),
        request(0, 50, [80]),
        request(0, 50, [10], outcome=Outcome.ENDED_EARLY),
    ]
    assert measure(records_of(requests), parse_slo("ttft=0.5s,tpot=50ms")).goodput_per_s == 2


def test_a_reply_that_is_not_valid_is_not_goodput():
    requests = [request(0, 490, [10], grade=grade) for grade in Grade]
    metrics = measure(records_of(requests), parse_slo("ttft=1s"))
    assert (metrics.requests_per_s, metrics.goodput_per_s) == (16, 6)


def test_a_starved_tenant_shows_behind_a_good_percentile():
    served = [request(0, tenant=0, request_class=n % 2) for n in range(99)]
    names = {"tenants": ("big", "small"), "classes": ("chat", "code")}
    fair = measure(records_of([*served, request(0, tenant=1)], **names))
    starved = measure(records_of([*served, request(0, 13_910, tenant=1)], **names))
    assert fair.fairness == pytest.approx(1)
    assert starved.ttft_ms.p90 == 50
    assert starved.fairness == pytest.approx(1.01**2 / (2 * 1.0001))
    assert [(group.name, group.worst_wait_ms) for group in starved.tenants] == [
        ("big", 50),
        ("small", 13_910),
    ]
    assert [group.requests_ok for group in starved.classes] == [51, 49]


def test_goodput_does_not_count_a_request_whose_tpot_the_stream_hid():
    streamed, buffered = request(0, 100, [10] * 40), request(0, 500, [0] * 40)
    slo = parse_slo("tpot=50ms")
    assert measure(records_of([streamed] * 3 + [buffered]), slo).goodput_per_s == 3 / 0.5
    assert measure(records_of([streamed] + [buffered] * 3), slo).goodput_per_s is None


def test_replies_of_one_token_meet_a_limit_on_tpot():
    assert measure(records_of([request(0, 500, [])]), parse_slo("tpot=1ms")).goodput_per_s == 2


def test_an_slo_reads_as_people_write_it_and_names_what_was_broken():
    slo = parse_slo(" TTFT.p50 = 0.04s, tpot<50ms, e2el.median:1s,")
    assert str(slo) == "ttft.p50=40ms,tpot.p99=50ms,e2e.p50=1000ms"
    assert (
        screen_slo(slo, measure(records_of([request(0)]))).reason
        == "ttft.p50 was 50.0 ms, over 40 ms"
    )
    failed = measure(records_of([request(0, outcome=Outcome.TIMEOUT)]))
    assert screen_slo(slo, failed).reason == "no request succeeded"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not an SLO limit"),
        ("ttft.p99=500", "needs a unit"),
        ("ttfb.p99=5ms", "no metric 'ttfb.p99'. Did you mean 'ttft.p99'"),
        ("ttft.p42=5ms", "no statistic 'p42'"),
        ("goodput=5ms", "An SLO limits latencies"),
        ("ttft=0ms", "above zero"),
        ("ttft=-5ms", "not an SLO limit"),
    ],
)
def test_a_bad_slo_is_refused_with_the_cause(text, message):
    with pytest.raises(UsageError, match=message):
        parse_slo(text)
