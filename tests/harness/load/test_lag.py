"""The watch on a worker's event loop, on a made-up clock, and the rules that rest on it."""

from types import SimpleNamespace

import pytest

from harness.load import worker
from harness.load.records import WorkerHealth
from harness.load.spec import Load
from tests.harness.metrics.made_records import closed_loop, request
from tests.harness.verdict.test_verdict import found


@pytest.mark.parametrize(
    ("lags_ms", "mean_ms", "max_ms"),
    [
        ([0] * 100, 0, 0),
        ([20] * 100, 10, 20),
        # Half of the bytes come during the freeze, and those wait for half of it.
        ([0] * 100 + [990], 247.5, 990),
    ],
    ids=["idle", "always late", "one freeze"],
)
def test_the_watch_gives_the_wait_of_a_byte_that_comes_at_random(
    monkeypatch, lags_ms, mean_ms, max_ms
):
    now_s, timers = 0.0, []
    loop = SimpleNamespace(call_later=lambda *timer: timers.append(timer))
    monkeypatch.setattr(worker, "time", SimpleNamespace(monotonic=lambda: now_s))
    monkeypatch.setattr(worker, "asyncio", SimpleNamespace(get_running_loop=lambda: loop))
    watch = worker.LagWatch()
    for lag_ms in lags_ms:
        delay_s, tick = timers.pop()
        now_s += delay_s + lag_ms / 1e3
        tick()
    assert (watch.mean_ms, watch.max_ms) == pytest.approx((mean_ms, max_ms), abs=1e-6)


@pytest.mark.parametrize(
    ("ttft_ms", "lags_ms", "reported"),
    [
        (10, [4], False),
        (10, [6], True),
        (130, [12], False),
        (130, [14], True),
        (10, [0, 6, 0], True),
    ],
)
def test_the_worst_workers_lag_counts_past_5_ms_and_a_tenth_of_ttft(ttft_ms, lags_ms, reported):
    workers = tuple(WorkerHealth(host="here", loop_lag_ms=lag_ms) for lag_ms in lags_ms)
    assert ("loop_lag" in found(closed_loop(ttft_ms=ttft_ms), workers=workers)) == reported


@pytest.mark.parametrize(("idle_ms", "reported"), [(4, False), (6, True)])
def test_short_requests_may_wait_5_ms_in_the_client(idle_ms, reported):
    requests = [request(30 * n + idle_ms, 10, [10], due_ms=30 * n) for n in range(50)]
    assert ("low_concurrency" in found(requests, Load(concurrency=1))) == reported


def test_a_short_open_loop_that_ends_under_half_a_second_behind_is_only_suspect():
    requests = [request(2 * due_ms, due_ms=due_ms) for due_ms in range(0, 400, 20)]
    assert found(requests, Load(rate=50))["send_lag"] == "suspect"
