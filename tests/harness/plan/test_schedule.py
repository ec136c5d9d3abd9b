import re
from pathlib import Path

import pytest

from harness.plan.preview import preview
from harness.plan.reading import make_plan
from harness.plan.schedule import make_schedule
from tokendyno_errors import UsageError

EXAMPLES = sorted((Path(__file__).parents[3] / "examples").glob("*.toml"))
SERVERS = ["a=http://127.0.0.1:1", "b=http://127.0.0.1:2"]


def schedule_of(**flags):
    return make_schedule(make_plan(flags={"engines": SERVERS} | flags))


def test_engines_take_the_load_as_abba():
    schedule = schedule_of(concurrency=1)
    assert (
        "".join(cell.engine.label for cell in schedule.cells(schedule.engines, range(4)))
        == "abbaabba"
    )


def test_an_engine_sits_out_loads_above_its_limit_and_keeps_no_slots_for_them():
    small = {"label": "small", "url": "http://127.0.0.1:3", "max_concurrency": 8}
    schedule = schedule_of(engines=[SERVERS[0], small], concurrency=[8, 64])
    big, small = schedule.engines
    assert [step.load.concurrency for step in schedule.steps_of(small)] == [8]
    assert (schedule.limits_of(big).slots, schedule.limits_of(small).slots) == (64, 8)


def test_the_limits_hold_the_heaviest_of_all_the_workloads():
    limits = schedule_of(
        workloads=[
            {"input_len": 4096, "output_len": 1, "concurrency": 2},
            {"input_len": 100, "output_len": 100, "concurrency": 16, "body": {"n": 4}},
        ]
    ).limits
    assert (limits.context, limits.slots, limits.kv_tokens) == (4097, 64, 64 * 200)


@pytest.mark.parametrize(
    ("output_len", "concurrency", "uneven"), [("8-64", 4, True), ("8-64", 1, False), (64, 4, False)]
)
def test_engines_learn_whether_streams_end_apart(output_len, concurrency, uneven):
    workload = {"input_len": "8-64", "output_len": output_len, "concurrency": concurrency}
    assert schedule_of(workloads=[workload]).limits.uneven == uneven


@pytest.mark.parametrize(
    ("flags", "requests"),
    [
        ({"input_len": 8, "concurrency": 5}, 20),
        ({"input_len": 8, "rate": 10}, 300),
        ({"workloads": "parallel", "concurrency": 4}, 128),
        ({"workloads": "parallel", "concurrency": 200}, 200),
        ({"workloads": "multi-turn", "concurrency": 100}, 400),
        ({"workloads": "chat", "concurrency": 4, "requests_per_stream": 2}, 8),
        ({"workloads": "chat", "concurrency": 4, "duration": 2}, None),
    ],
)
def test_how_many_requests_a_cell_sends(flags, requests):
    assert schedule_of(**flags).steps[0].load.requests == requests


def test_the_default_warm_up_has_the_cells_prompts_and_streams_but_short_answers():
    workload, load = schedule_of(input_len=500, output_len=1000, concurrency=40).steps[0].warmup()
    assert (load.concurrency, load.requests) == (40, 40)
    assert {request.input_tokens for request in workload.requests} == {500}
    assert {request.output_tokens for request in workload.requests} == set(range(32, 65))


@pytest.mark.parametrize(
    "change", [{"seed": 1}, {"requests": 9}, {"arrival": "constant"}, {"body": {"n": 2}}]
)
def test_other_work_has_another_hash(change):
    flags = {"input_len": 8, "rate": 4, "requests": 8}
    first = schedule_of(**flags).steps[0].hash
    assert schedule_of(**flags, timeout=5, workers=2).steps[0].hash == first
    assert schedule_of(**flags | change).steps[0].hash != first


def test_a_workload_without_timestamps_is_not_replayed():
    with pytest.raises(UsageError, match="no timestamps"):
        schedule_of(workloads="chat", replay=True)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_each_example_has_a_dry_run(example):
    shown = preview(make_schedule(make_plan(example, {"model": "synthetic:tiny"})))
    assert shown.steps
    assert all(engine.command or engine.url for engine in shown.engines)


def test_profiling_can_be_asked_of_one_workload():
    workloads = [{"name": "chat"}, {"name": "parallel", "profile": True}]
    schedule = schedule_of(workloads=workloads, concurrency=2)
    assert [step.workload.name for step in schedule.profiled(schedule.engines[0])] == ["parallel"]


@pytest.mark.parametrize(("workload", "shares"), [("shared-prefix", True), ("fixed", False)])
def test_the_note_on_kv_memory_counts_a_shared_prefix_once(workload, shares):
    flags = {"model": "synthetic:qwen3-0.6b", "engines": ["ref"], "kv_cache_gb": 1.0}
    flags |= {"workloads": [workload], "concurrency": [256], "dtype": "float32"}
    schedule = make_schedule(make_plan(None, flags))
    limits, token_bytes = schedule.limits, 28 * 2 * 8 * 128 * 4  # Layers, K and V, heads, width.
    assert (limits.shared_tokens > 0.8 * limits.kv_tokens) == shares
    (note,) = [note for note in schedule.notes if "KV memory, where" in note]
    need_gib = float(re.search(r"could use up to ([\d.]+) GiB", note)[1])
    spare_tokens = need_gib * 2**30 / token_bytes - (limits.kv_tokens - limits.shared_tokens)
    assert 0 <= spare_tokens / 256 < 32  # Each stream is rounded up to whole blocks.
