"""What a watch concludes from scrapes, in simulated time."""

import itertools
import pickle
import random

import pytest
from msgspec.structs import replace

from harness.watch.tracker import MOST_POINTS
from tests.harness.watch.simulated import RECORD, Replica, Watcher


def test_figures_cover_the_watch_and_not_the_servers_lifetime():
    replica = Replica().serve(500, input_len=4000, ttft_s=9)
    watcher = Watcher(replica)
    watcher.follow(replica, 20, rate=3, cached=30)
    seen = watcher.result()
    assert (seen.requests, seen.requests_per_s, seen.output_tokens_per_s) == (60, 3, 90)
    assert (seen.input_len.mean, seen.server.cache_hit_share) == (120, 0.25)
    assert (seen.ttft_ms.mean, seen.tpot_ms.mean) == pytest.approx((80, 12))
    assert seen.tpot_ms.p50 == pytest.approx(12) and not seen.warnings
    assert watcher.tracker.now().requests_per_s == 3


@pytest.mark.parametrize("served", [0, 2000])
@pytest.mark.parametrize("down_s", [0, 5])
def test_a_restart_is_named_and_costs_only_its_own_gap(served, down_s):
    replica = Replica(served)
    watcher = Watcher(replica)
    watcher.follow(replica, 10, rate=2)
    watcher.miss(down_s)
    watcher.follow(Replica(), 41, rate=2)
    seen = watcher.result()
    assert (seen.restarts, seen.balanced, seen.missed_scrapes) == (1, False, down_s)
    assert (seen.requests_per_s, seen.seen_s, seen.duration_s) == (2, 50, 51 + down_s)
    assert "restarted or was replaced once" in seen.warnings[0]


def test_counters_make_up_for_missed_scrapes_but_a_server_that_stays_down_is_unknown():
    replica = Replica()
    watcher = Watcher(replica, "ttft.p99=1s")
    watcher.miss(9)
    watcher.see(replica.serve(40))
    watcher.miss(30)
    seen = watcher.result()
    assert (seen.requests_per_s, seen.seen_s, seen.missed_scrapes) == (4, 10, 39)
    assert (seen.slo.met_share, seen.slo.unknown_share) == (0.25, 0.75)
    assert watcher.tracker.now().requests_per_s is None


def test_an_idle_server_has_no_latency_diagnosis_or_slo():
    replica = Replica(50)
    watcher = Watcher(replica, "ttft.p99=1s")
    watcher.follow(replica, 20, rate=0)
    seen = watcher.result()
    assert (seen.requests_per_s, seen.ttft_ms.mean, seen.diagnosis) == (0, None, ())
    assert (seen.slo.met_share, seen.slo.idle_s) == (None, 20) and "idle" in seen.warnings[0]


@pytest.mark.parametrize(
    "order",
    ["010", "101", "0011100", "01" * 40, "012" * 20, "".join(random.Random(1).choices("01", k=90))],
)
def test_replicas_that_answer_in_turn_give_no_figures(order):
    replicas = [Replica(100), Replica(900), Replica(400)]
    watcher = Watcher(replicas[int(order[0])], "ttft.p99=1s")
    for turn in order[1:]:
        for replica in replicas:
            replica.serve(1)
        watcher.see(replicas[int(turn)])
    seen = watcher.result()
    assert (seen.balanced, seen.restarts, seen.requests_per_s) == (True, 0, None)
    assert seen.slo.unknown_share == 1 and "own URL" in seen.warnings[0]


def test_a_failover_to_a_busier_replica_does_not_count_its_past_as_traffic():
    first, second = Replica(), Replica().serve(2000, output_len=300)
    watcher = Watcher(first)
    watcher.follow(first, 5, rate=2)
    watcher.follow(second, 5, rate=2)
    assert (watcher.result().restarts, watcher.result().requests_per_s) == (1, 2)


def test_a_rolling_deployment_spoils_only_the_time_around_it():
    old, new = Replica(1000), Replica()
    watcher = Watcher(old)
    watcher.follow(old, 100, rate=2)
    for replica in itertools.islice(itertools.cycle([new, old]), 10):
        watcher.see(replica.serve(2))
    watcher.follow(new, 100, rate=2)
    seen = watcher.result()
    assert seen.balanced and seen.requests_per_s == 2 and 130 < seen.seen_s < 200


@pytest.mark.parametrize(
    ("slo", "ttft_s", "outcome"),
    [
        ("ttft.p99=100ms", 0.08, "met"),
        ("ttft.p99=75ms", 0.08, "missed"),
        ("ttft.p99=90ms", 0.08, "unknown"),  # Its bucket runs from 75 to 100 ms.
        ("ttft.p99=90ms", 0.095, "unknown"),
        ("ttft.mean=90ms", 0.08, "met"),
        ("ttft.mean=90ms", 0.095, "missed"),
        ("ttft.p99=90ms,tpot.p50=10ms", 0.08, "missed"),
        ("ttft.max=9000s", 8000, "unknown"),  # Past the last bucket.
    ],
)
def test_a_limit_is_decided_only_where_the_buckets_leave_no_doubt(slo, ttft_s, outcome):
    replica = Replica()
    watcher = Watcher(replica, slo)
    watcher.follow(replica, 20, rate=2, ttft_s=ttft_s)
    assert getattr(watcher.result().slo, f"{outcome}_share") == 1


def test_no_interval_is_met_or_missed_unless_its_own_requests_were():
    rng, outcomes = random.Random(0), set()
    for _ in range(150):
        replica, limit_ms = Replica(), rng.uniform(50, 400)
        watcher = Watcher(replica, f"ttft.p90={limit_ms:.3f}ms")
        times_s = [rng.lognormvariate(-2.3, 0.5) for _ in range(rng.randint(1, 60))]
        for ttft_s in times_s:
            replica.serve(1, ttft_s=ttft_s)
        watcher.see(replica, 10)
        slo = watcher.result().slo
        held = sum(1e3 * each > limit_ms for each in times_s) <= 0.1 * len(times_s)
        assert not (slo.missed_share if held else slo.met_share)
        outcomes.add((slo.met_share, slo.missed_share))
    assert len(outcomes) == 3


def test_the_shares_follow_the_time():
    replica = Replica()
    watcher = Watcher(replica, "ttft.p99=500ms")
    watcher.follow(replica, 30, rate=1)
    watcher.follow(replica, 10, rate=20, ttft_s=2)
    watcher.follow(replica, 60, rate=0)
    slo = watcher.result().slo
    assert (slo.met_share, slo.missed_share, slo.idle_s) == (0.75, 0.25, 60)


@pytest.mark.parametrize(("waiting", "given_up", "rate"), [(20, 0, 2), (0, 5, 2), (3, 0, 0)])
def test_requests_that_never_reach_a_histogram_prevent_a_yes(waiting, given_up, rate):
    replica = Replica()
    watcher = Watcher(replica, "ttft.p99=1s")
    replica.stats.waiting, replica.metrics.unfinished = waiting, given_up
    watcher.follow(replica, 10, rate)
    assert watcher.result().slo.unknown_share == 1


@pytest.mark.parametrize(
    ("stats", "bound", "advice"),
    [
        ({"running": 8, "waiting": 9}, "batch_limit", "--max-num-seqs"),
        ({"running": 3, "waiting": 9, "blocks_used": 97}, "kv_capacity", "--kv-cache-bytes"),
        ({"running": 3}, "unclear", ""),
    ],
)
def test_the_diagnosis_names_the_engines_own_setting(stats, bound, advice):
    replica = Replica()
    replica.stats = replace(replica.stats, **stats)
    watcher = Watcher(replica)
    watcher.follow(replica, 20, rate=2)
    (limit,) = watcher.result().diagnosis
    assert limit.bound == bound and advice in limit.advice


def test_a_day_takes_no_more_room_than_its_morning_and_its_rush_hour_is_diagnosed():
    replica, sizes = Replica(), []
    watcher = Watcher(replica, "ttft.p99=500ms")
    for hour in range(24):
        replica.stats.running, replica.stats.waiting = (8, 6) if hour == 17 else (1, 0)
        for _ in range(30):
            watcher.see(replica.serve(2, ttft_s=3 if hour == 17 else 0.1), 120)
        sizes.append(len(pickle.dumps(watcher.tracker)))
    seen = watcher.result(replace(RECORD, settings={"slots": "8"}))
    assert max(sizes[12:]) < 1.1 * max(sizes[:12])
    assert MOST_POINTS / 2 <= len(seen.timeline) <= MOST_POINTS
    assert (seen.timeline[-1].time_s, seen.requests) == (86_400, 1440)
    assert seen.slo.missed_share == pytest.approx(1 / 24)
    assert seen.diagnosis[0].bound == "batch_limit" and "17h" in seen.diagnosis[0].message
