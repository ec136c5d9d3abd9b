"""Agent traces, rows that name their session, and the preset that stands in for them."""

import json
from statistics import fmean, median

import pytest

from tests.workloads.samples import FILES, arrivals, lengths, load, save, save_lines, summary_of
from tokendyno_errors import WorkloadError
from workloads.build import build
from workloads.frozen import freeze, thaw
from workloads.spec import WorkloadSpec

AGENT = json.loads((FILES / "agent.json").read_text())
TURN = {"input_length": 10, "output_length": 2}


def waits(workload):
    return [(request.after, request.think_ms) for request in workload.requests]


@pytest.mark.parametrize(
    ("name", "totals", "hit_tokens", "main_requests"),
    [
        ("trace_0504.json", (3, 33_739, 337), 21_952, 3),
        ("trace_0202.json", (55, 2_505_550, 18_008), 2_418_496, 55),
        ("trace_0277.json", (53, 2_576_410, 31_862), 2_248_896, 9),
        ("", (111, 5_115_699, 50_207), 4_689_344, 67),
    ],
)
def test_recorded_agents_have_their_known_totals(shared, name, totals, hit_tokens, main_requests):
    summary = summary_of(shared / "data/agent-traces" / name)
    assert (summary.requests, summary.input_tokens, summary.output_tokens) == totals
    assert (summary.reusable_tokens, summary.classes["main agent"]) == (hit_tokens, main_requests)


def test_a_recorded_agent_keeps_its_hit_rate_when_scaled(shared):
    workload = load(shared / "data/agent-traces/trace_0277.json", scale=0.01)
    assert workload.reuse_share == pytest.approx(0.8729, abs=0.005)
    assert workload.side_by_side == 3


def test_the_wait_for_sub_agents_is_not_also_thought():
    requests = load("agent.json", think_cap=1000).requests
    assert [request.agent for request in requests] == [0, 1, 1, 2, 0, 0]
    # 23 s were recorded, of which the longer sub-agent took 20. The last comes from the clock.
    assert [request.think_ms for request in requests] == [0, 500, 3000, 0, 3000, 100_000]


@pytest.mark.parametrize(
    ("settings", "last_ms", "note"),
    [
        ({}, [3000, 60_000], "cut to 60 s (think_cap sets another): 1."),
        ({"think_cap": 1}, [1000, 1000], "cut to 1 s: 3."),
        ({"think_cap": 0}, [0, 0], "cut to 0 s: 4."),
        ({"speedup": 10, "scale": 2}, [300, 10_000], ""),
    ],
)
def test_think_time_is_capped_aloud(settings, last_ms, note):
    workload = load("agent.json", **settings)
    assert [request.think_ms for request in workload.requests[-2:]] == last_ms
    assert [each for each in workload.notes if "cut to" in each] == [f"Think times {note}"] * bool(
        note
    )


def test_an_empty_reply_counts_as_recorded_and_is_sent_as_one_token():
    assert summary_of(FILES / "agent.json").output_tokens == 20
    assert lengths(load("agent.json"))[4] == (15, 1)


@pytest.mark.parametrize(
    ("scope", "reusable_tokens"), [("local", 2 * 24), ("global", 24 + 56), (None, 2 * 20)]
)
def test_ids_mean_the_same_only_within_their_scope(tmp_path, scope, reusable_tokens):
    for name in ("one.json", "two.JSON"):
        save(tmp_path, json.dumps(AGENT | {"hash_id_scope": scope}), name)
    save(tmp_path, '{"traces": 2}', "index.json")
    workload = load(tmp_path)
    assert (workload.conversations, workload.reusable_tokens) == (2, reusable_tokens)
    assert workload.notes[0] == "Files left out as not agent traces: 'index.json'."


def test_sessions_takes_whole_ones_and_starts_over_for_more(tmp_path):
    assert lengths(load("sessions.jsonl", sessions=1)) == [(50, 10), (90, 10), (60, 10)]
    assert len(load(save_lines(tmp_path, [AGENT] * 3), sessions=2).requests) == 12
    thrice = load("agent.json", sessions=3)
    assert (thrice.conversations, thrice.reusable_tokens) == (3, 3 * 24)
    assert load("agent", sessions=7).conversations == 7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"in": None}, "line 1: request 1: in has no value"),
        ({"think_time": -1}, "request 1: think_time is -1, not a time"),
        ({"hash_ids": [1, 2, 3, 4]}, "request 1: 4 hash ids do not suit 10 tokens"),
        ({"type": "subagent", "requests": [7]}, "request 1: requests is .* not a list of requests"),
    ],
)
def test_a_faulty_request_of_an_agent_is_named(tmp_path, change, message):
    trace = AGENT | {"requests": [AGENT["requests"][0] | change]}
    with pytest.raises(WorkloadError, match=message):
        load(save_lines(tmp_path, [trace]))


def test_a_folder_with_no_trace_is_refused(tmp_path):
    save(tmp_path, "isl,osl\n1,1\n")
    with pytest.raises(WorkloadError, match="no agent traces in it"):
        load(tmp_path)


def test_a_delay_follows_its_row_unless_first_turns_have_none(tmp_path):
    assert waits(load("sessions.jsonl")) == [(None, 0), (None, 0), (0, 1500), (1, 250), (2, 2000)]
    turn = TURN | {"session_id": 1}
    before = load(save_lines(tmp_path, [turn, turn | {"delay": 30}, turn | {"delay": 40}]))
    assert waits(before) == [(None, 0), (0, 30), (1, 40)]
    assert "milliseconds to wait before it" in " ".join(before.notes)


def test_sessions_in_a_spreadsheet_read_like_the_clean_file(tmp_path):
    table = (
        "Session ID;Delay (s);ISL;OSL\na;1,5;50;10\nb;0,25;25;20\na;2;90;10\nb;;20;20\na ;;60;10"
    )
    assert load(save(tmp_path, table)).hash == load("sessions.jsonl").hash


def test_a_session_stays_in_line_when_sorted_or_thinned(tmp_path):
    rows = [TURN | {"session_id": "a", "ts": moment} for moment in (9, 0, 4)]
    assert [after for after, _ in waits(load(save_lines(tmp_path, rows)))] == [None, 0, 1]
    thinned = load("sessions.jsonl", context=80, overflow="drop")
    assert waits(thinned) == [(None, 0), (None, 0), (1, 250), (0, 2000)]


def test_only_a_sessions_first_turn_needs_a_time(tmp_path):
    rows = [{"session_id": 1, "timestamp": 0}, {"session_id": 2, "timestamp": 2500}]
    rows.append({"session_id": 1, "delay": 100})
    workload = load(save_lines(tmp_path, [TURN | row for row in rows]))
    assert (arrivals(workload), waits(workload)[1]) == ([0, 0, 2.5], (0, 100))


def test_sessions_can_be_switched_off_and_are_then_named_as_ignored():
    workload = load("sessions.jsonl", session_column="none")
    assert waits(workload) == [(None, 0)] * 5
    assert workload.notes == ("Fields that are ignored: 'session_id', 'delay'.",)


def test_sessions_survive_freezing(tmp_path):
    freeze(workload := load("agent.json"), tmp_path / "frozen.jsonl")
    assert thaw(tmp_path / "frozen.jsonl") == workload


def test_the_agent_preset_has_the_recorded_traces_statistics():
    requests = (workload := load("agent")).requests
    assert fmean(each.input_tokens for each in requests) == pytest.approx(46_087, rel=0.05)
    assert fmean(each.output_tokens for each in requests) == pytest.approx(452, rel=0.05)
    assert median(each.think_ms for each in requests) == pytest.approx(6_500, rel=0.15)
    assert workload.reuse_share == pytest.approx(0.9167, abs=0.01)
    assert workload.side_by_side == 2


def test_scale_shrinks_the_agent_preset_and_its_pauses():
    whole, small = load("agent"), build(WorkloadSpec(name="agent", scale=0.02), context=2048)
    assert small.reuse_share == pytest.approx(whole.reuse_share, abs=0.005)
    assert [each.think_ms for each in small.requests] == [
        round(each.think_ms * 0.02) for each in whole.requests
    ]


def test_history_puts_a_sessions_earlier_turns_before_each_prompt():
    workload = load("sessions.jsonl", history=True)
    assert [each.input_tokens for each in workload.requests] == [50, 25, 150, 65, 220]
    assert workload.reusable == (0, 0, 50, 25, 150)
    with pytest.raises(WorkloadError, match="history"):
        load("custom.jsonl", history=True)
