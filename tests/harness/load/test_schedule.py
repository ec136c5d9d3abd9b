import itertools

import numpy as np
import pytest

from harness.load.schedule import Schedule
from harness.load.spec import Load, LoadError
from harness.load.worker_process import LocalSite
from tests.harness.load.loadgen import fixed
from workloads.request import Request
from workloads.workload import Workload


def offsets_s(load, workload=None):
    schedule = Schedule(workload or fixed(), load)
    return np.array([schedule.offset_ns(index) for index in range(schedule.count)]) / 1e9


def trace(*arrivals_s):
    requests = (Request(input_tokens=1, output_tokens=1, arrival_s=at) for at in arrivals_s)
    return Workload(name="trace", requests=tuple(requests))


@pytest.mark.parametrize(
    ("options", "variation"),
    [
        ({"arrival": "constant"}, 0),
        ({"arrival": "poisson"}, 1),
        ({"arrival": "gamma", "burstiness": 0.25}, 2),
        ({"arrival": "gamma", "burstiness": 4}, 0.5),
    ],
)
def test_arrivals_have_the_rate_and_the_spread_of_their_process(options, variation):
    gaps = np.diff(offsets_s(Load(rate=50, duration_s=400, **options)))
    assert len(gaps) == 19_999
    assert gaps.mean() == pytest.approx(1 / 50, rel=0.002)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, rel=0.05, abs=1e-6)


def test_the_seed_decides_the_arrivals_and_the_cancellations():
    def drawn(seed):
        load = Load(rate=5, requests=1_000, cancel_share=0.2, seed=seed)
        return offsets_s(load).tolist(), list(
            map(Schedule(fixed(), load).cancel_after, range(1_000))
        )

    assert drawn(1) == drawn(1)
    assert all(one != other for one, other in zip(drawn(1), drawn(2), strict=True))
    cancels = [tokens for tokens in drawn(1)[1] if tokens]
    assert 160 < len(cancels) < 240
    assert set(cancels) == {2, 3, 4, 5, 6}


def test_a_replay_keeps_the_timestamps_and_goes_round_at_the_same_rate():
    assert offsets_s(Load(), trace(0, 0.5, 2)).tolist() == [0, 0.5, 2]
    assert offsets_s(Load(requests=2), trace(0, 0.5, 2)).tolist() == [0, 0.5]
    assert offsets_s(Load(duration_s=4), trace(0, 0.5, 2)).tolist() == [0, 0.5, 2, 3, 3.5]


def test_a_workload_without_timestamps_cannot_be_replayed():
    with pytest.raises(LoadError, match="no timestamps"):
        Schedule(fixed(), Load())


@pytest.mark.parametrize("load", [Load(concurrency=7), Load(rate=9)])
def test_workers_share_out_every_request_once(load):
    shares = Schedule(fixed(100), load).split(3)
    assert sorted(index for share in shares for turns in share for index in turns) == [*range(100)]


def test_an_endless_load_is_shared_out_too():
    shares = Schedule(fixed(2), Load(concurrency=3, duration_s=1)).split(2)
    assert [list(itertools.islice(share, 3)) for share in shares] == [
        [[0], [2], [3]],
        [[1], [4], [7]],
    ]


def test_all_at_once_gives_each_worker_as_many_requests_as_streams():
    requests = tuple(Request(input_tokens=1, output_tokens=1 + n * n) for n in range(50))
    schedule = Schedule(Workload(name="w", requests=requests), Load(concurrency=50))
    streams = [len(schedule.stream_offsets_ns(worker, 8)) for worker in range(8)]
    assert [len(list(share)) for share in schedule.split(8)] == streams


def test_workers_get_equal_work_and_not_equal_counts():
    requests = tuple(Request(input_tokens=1, output_tokens=1 + 99 * (n % 2)) for n in range(200))
    shares = Schedule(Workload(name="w", requests=requests), Load(concurrency=2)).split(2)
    tokens = [sum(requests[index].output_tokens for (index,) in share) for share in shares]
    assert abs(tokens[0] - tokens[1]) <= 100


@pytest.mark.parametrize(
    ("load", "cores", "workers"),
    [
        (Load(concurrency=1), 16, 1),
        (Load(concurrency=256), 16, 8),
        (Load(concurrency=256), 2, 1),
        (Load(rate=10), 16, 1),
        (Load(rate=100), 16, 4),
    ],
)
def test_a_heavier_load_spreads_over_more_processes(load, cores, workers, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    wanted = Schedule(fixed(1_024, output_tokens=128), load).wanted_workers
    assert LocalSite().workers_for(wanted) == workers


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"concurrency": 0}, "concurrency"),
        ({"concurrency": 10**6}, "100,000 at most"),
        ({"rate": float("nan")}, "rate"),
        ({"rate": 1, "concurrency": 1}, "not both"),
        ({"requests": 1, "duration_s": 1}, "not both"),
        ({"rate": 1e6, "duration_s": 1e6}, "10,000,000 at most"),
        ({"cancel_share": 1}, "share to cancel"),
        ({"timeout_s": -1}, "timeout"),
        ({"duration_s": 1e300}, "duration"),
        ({"rate": 1e-300}, "would last over"),
    ],
)
def test_an_impossible_load_is_refused_by_name(fields, named):
    with pytest.raises(LoadError, match=named):
        Schedule(fixed(), Load(**fields))
