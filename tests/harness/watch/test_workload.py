"""The workload that a watch derives, against the traffic that it saw."""

import random
from statistics import fmean, median

import pytest

from harness.results.watch import WORKLOAD, watched_rate
from harness.watch.workload import Watched, derive
from tests.harness.watch.simulated import Replica, Watcher
from tokendyno_errors import WorkloadError
from workloads.build import build
from workloads.spec import WorkloadSpec

TRAFFIC = {
    "fixed": lambda rng: (128, 256),
    "at the edges": lambda rng: (101, 1),
    "two kinds": lambda rng: (rng.choice([30, 30, 30, 4000]), rng.randint(5, 300)),
    "heavy tails": lambda rng: (int(rng.lognormvariate(6, 1)) + 1, int(rng.expovariate(0.01)) + 1),
}


def watched(lengths, cached=0, waiting=0, **known):
    replica = Replica(10)
    watcher = Watcher(replica)
    replica.stats.waiting = waiting
    for input_len, output_len in lengths:
        replica.serve(1, input_len, output_len, cached=cached)
    watcher.see(replica, 100)
    return Watched(watcher.tracker.settled().whole, **known)


def built(folder, servers, count=256):
    derived, text = derive(servers)
    (folder / WORKLOAD).write_text(text)
    return derived, build(WorkloadSpec(name=str(folder / WORKLOAD)), count)


@pytest.mark.parametrize("count", [16, 256])
@pytest.mark.parametrize("kind", TRAFFIC)
def test_the_mean_lengths_and_the_rate_are_the_traffics(tmp_path, kind, count):
    rng = random.Random(0)
    lengths = [TRAFFIC[kind](rng) for _ in range(600)]
    _, workload = built(tmp_path, [watched(lengths[:200]), watched(lengths[200:])], count)
    for at, name in enumerate(("input_tokens", "output_tokens")):
        ours = [getattr(each, name) for each in workload.requests]
        assert fmean(ours) == pytest.approx(fmean(each[at] for each in lengths), rel=0.01)
        assert 0.5 < median(ours) / median(each[at] for each in lengths) < 2
    assert watched_rate(tmp_path) == watched_rate(tmp_path / WORKLOAD) == 6


def test_cache_hits_become_a_shared_prefix(tmp_path):
    _, workload = built(tmp_path, [watched([(1000, 50)] * 200, cached=600)])
    total = sum(each.input_tokens for each in workload.requests)
    assert total / 256 == pytest.approx(1000, rel=0.01)
    assert workload.reusable_tokens / total == pytest.approx(0.6, abs=0.01)


def test_an_overloaded_servers_rate_is_that_of_its_arrivals():
    assert derive([watched([(50, 50)] * 100, waiting=100)])[0].rate == 2


def test_a_server_that_could_not_be_counted_leaves_the_rate_unknown(tmp_path):
    built(tmp_path, [watched([(50, 50)] * 9), watched([(50, 50)], balanced=True)])
    assert watched_rate(tmp_path) is None
    assert derive([watched([])]) is None


def test_lengths_stay_within_the_context_and_a_pair_that_may_not_is_flagged(tmp_path):
    derived, workload = built(tmp_path, [watched([(4000, 5), (2100, 1900)] * 50, context=4096)])
    assert derived.may_overflow and max(each.input_tokens for each in workload.requests) < 4096


@pytest.mark.parametrize("bins", ["[]", "[[9, 2, 1]]", "[[1, 9, 0]]", "[[1, 9, inf]]"])
def test_a_bad_histogram_is_refused(tmp_path, bins):
    lengths = f'{{ distribution = "histogram", max = 9, bins = {bins} }}'
    (tmp_path / WORKLOAD).write_text(f"[[classes]]\ninput_len = 5\noutput_len = {lengths}")
    with pytest.raises(WorkloadError, match="bin"):
        build(WorkloadSpec(name=str(tmp_path / WORKLOAD)))
