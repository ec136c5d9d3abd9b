"""Real load against the mock, whose own log has the right answers."""

import asyncio
import ssl
import subprocess

import numpy as np
import pytest
from aiohttp import web

from harness.load import dispatcher
from harness.load.encoder import Encoder
from harness.load.records import read_records
from harness.load.run import run_load
from harness.load.schedule import Schedule
from harness.load.selftest import client_capacity
from harness.load.spec import Load
from harness.load.target import Target
from harness.mock.behaviour import Behaviour, Fault
from harness.mock.server import Mock
from harness.models.resolve import resolve
from harness.protocols.outcome import Outcome
from tests.harness.load.loadgen import fixed
from workloads.build import build
from workloads.request import Request
from workloads.spec import WorkloadSpec
from workloads.workload import Workload


def most_in_flight(rows):
    return max(((rows["sent_ns"] <= now) & (now < rows["end_ns"])).sum() for now in rows["sent_ns"])


def prompts(cell):
    return sorted(served.prompt_crc for served in cell.log)


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
@pytest.mark.parametrize("workers", [1, 2])
def test_totals_equal_the_servers_own_log(loadgen, endpoint, workers):
    requests = tuple(Request(input_tokens=10 + n, output_tokens=1 + n % 7) for n in range(30))
    load = Load(concurrency=5, workers=workers)
    cell = loadgen.run(load, Workload(name="w", requests=requests), target={"endpoint": endpoint})
    assert cell.metrics.requests_ok == len(cell.log) == 30
    assert cell.metrics.input_tokens == sum(served.input_tokens for served in cell.log)
    assert cell.metrics.output_tokens == sum(served.output_tokens for served in cell.log) == 115
    assert cell.records.chunks["tokens"].sum() == 115
    assert set(cell.records.requests["worker"]) == set(range(workers))
    assert most_in_flight(cell.records.requests) <= 5


def test_the_clients_times_bracket_the_servers_on_one_clock(loadgen):
    cell = loadgen.run(Load(concurrency=1), fixed(3), ttft_ms=40, itl_ms=5)
    for row, served in zip(cell.records.requests, cell.log, strict=True):
        assert row["sent_ns"] < served.arrived_ns < served.first_token_ns < row["first_token_ns"]
        assert served.last_token_ns < row["last_token_ns"] <= row["end_ns"]
    assert cell.metrics.ttft_ms.p50 > 38


def test_there_is_no_hidden_limit_on_connections(loadgen):
    async def wait_for_all(task):
        async with asyncio.timeout(120):
            while len(loadgen.mock.log()) < 300:
                await asyncio.sleep(0.05)
        task.cancel()

    with pytest.raises(asyncio.CancelledError):
        loadgen.run(Load(concurrency=300), fixed(300), meanwhile=wait_for_all, fault=Fault.HANG)
    assert not any(served.finished for served in loadgen.mock.log())


def test_a_closed_loops_starts_are_spread_over_a_recorded_ramp(loadgen):
    records = loadgen.run(Load(concurrency=8, workers=1)).records
    assert (records.requests["due_ns"] - records.start_ns).tolist() == [
        *range(0, 5_600_000, 700_000)
    ]
    assert records.header.ramp_ns == 4_900_000


def test_an_open_loop_does_not_wait_for_replies_and_counts_from_the_due_time(loadgen):
    cell = loadgen.run(
        Load(rate=200, arrival="constant", requests=10), ttft_ms=30, itl_ms=0, slots=1
    )
    rows = cell.records.requests
    assert (rows["due_ns"] - cell.records.start_ns).tolist() == [5_000_000 * n for n in range(10)]
    assert np.all(rows["sent_ns"] >= rows["due_ns"])
    waits_ms = (rows["first_token_ns"] - rows["due_ns"]) / 1e6
    assert cell.metrics.ttft_ms.max == pytest.approx(waits_ms.max())
    assert cell.metrics.ttft_ms.max > 9 * 29 - 45


@pytest.mark.parametrize("load", [Load(), Load(concurrency=2)], ids=["replay", "closed"])
def test_a_turn_waits_for_the_one_before_it(loadgen, load):
    turns = [(0.0, None), (0.0, None), (0.001, 0), (0.2, 1)]
    requests = tuple(
        Request(input_tokens=8, output_tokens=4, arrival_s=arrival_s, after=after)
        for arrival_s, after in turns
    )
    cell = loadgen.run(load, Workload(name="turns", requests=requests))
    rows = cell.records.requests
    assert rows["due_ns"][2] == rows["end_ns"][0]
    earliest_ns = cell.records.start_ns + (200_000_000 if load.replay else 0)
    assert rows["due_ns"][3] == max(rows["end_ns"][1], earliest_ns)


def test_a_timed_load_goes_round_with_fresh_prompts_and_stops_sending_on_time(loadgen):
    cell = loadgen.run(Load(concurrency=2, duration_s=1.0), fixed(1))
    assert cell.metrics.requests_ok == len(cell.log) == len(set(prompts(cell))) > 1
    assert cell.metrics.requests_failed == 0
    assert cell.records.requests["due_ns"].max() < cell.records.start_ns + 1e9


def test_a_load_longer_than_the_backlog_is_fed_as_it_runs(loadgen, monkeypatch):
    monkeypatch.setattr(dispatcher, "BACKLOG_BYTES", 1)
    cell = loadgen.run(Load(concurrency=2, requests=50))
    assert cell.records.ok["request"].tolist() == list(range(50))


@pytest.mark.parametrize("how", [Load(concurrency=2), Load(rate=1e4)])
def test_turns_that_are_encoded_as_they_come_up_arrive_the_same(loadgen, monkeypatch, how):
    agents = build(WorkloadSpec(name="agent", scale=0.002, output_cap=1, think_cap=0, sessions=1))
    whole = loadgen.run(how, agents)
    monkeypatch.setattr(dispatcher, "SESSION_BYTES", 0)
    later = loadgen.run(how, agents)
    assert later.records.ok["request"].tolist() == list(range(48))
    assert sorted(prompts(later)) == sorted(prompts(whole))


def test_a_large_session_is_not_encoded_ahead():
    agents, how = build(WorkloadSpec(name="agent")), Load(concurrency=1)
    schedule = Schedule(agents, how)
    encoder = Encoder(Target(url="http://127.0.0.1", model="m"), agents, schedule, "nonce")
    feeder = dispatcher.Dispatcher(None, 0, 1, iter([]), encoder, agents)
    turns, size = feeder._opening(schedule.conversations[0])
    assert len(turns) == 48 and size < 600_000


def test_until_ends_a_load_early_and_lets_requests_finish(loadgen):
    until, seen = asyncio.Event(), []

    def watch(progress):
        seen.append(progress)
        if progress.ttft_ms:
            until.set()

    cell = loadgen.run(Load(concurrency=2, duration_s=3_600), until=until, on_progress=watch)
    assert (cell.metrics.requests_ok, cell.metrics.requests_failed) == (len(cell.log), 0)
    assert max(progress.output_tokens_per_s for progress in seen) > 0


def test_the_nonce_alone_decides_the_prompts(loadgen):
    first = prompts(loadgen.run(nonce="a"))
    assert prompts(loadgen.run(Load(rate=500, workers=2), nonce="a")) == first
    assert not set(prompts(loadgen.run(nonce="b"))) & set(first)


def test_cancelled_requests_hang_up_and_are_neither_successes_nor_failures(loadgen):
    load = Load(concurrency=20, cancel_share=0.5)
    cell = loadgen.run(load, fixed(20, output_tokens=40), itl_ms=30)
    cancelled = cell.records.requests[cell.records.requests["outcome"] == Outcome.CANCELLED]
    assert 0 < len(cancelled) == cell.metrics.requests_cancelled < 20
    assert cell.metrics.requests_failed == 0
    assert cell.metrics.output_tokens == 40 * (20 - len(cancelled))
    assert any(not served.finished for served in cell.log)


def test_the_body_carries_the_workload_and_the_extra_fields(loadgen):
    request = Request(input_tokens=4, output_tokens=2, tenant="ann", priority=0, text="Hi there")
    workload = Workload(name="own", requests=(request,), temperature=0.6)
    target = {"body": {"top_k": 5, "ignore_eos": None}, "cache_salt": True}
    (served,) = loadgen.run(workload=workload, target=target, nonce="salt").log
    assert served.options == {
        "model": "mock",
        "stream": True,
        "stream_options": {"include_usage": True},
        "temperature": 0.6,
        "max_tokens": 2,
        "cache_salt": "salt",
        "user": "ann",
        "priority": 0,
        "top_k": 5,
    }


@pytest.mark.parametrize(("body", "gaps"), [({"n": 3}, 8 * 3 * 7), ({"beam_width": 3}, 0)])
def test_several_choices_are_all_counted_and_draw_no_alarm(loadgen, body, gaps):
    cell = loadgen.run(target={"body": body})
    assert cell.metrics.output_tokens == sum(served.output_tokens for served in cell.log) == 192
    assert cell.records.requests["asked_output_tokens"].sum() == 192
    assert cell.metrics.itl_ms.count == gaps
    assert cell.metrics.tpot_ms.count == (8 if gaps else 0)
    assert not {"short_output", "long_output"} & set(cell.findings)


@pytest.mark.parametrize(("streams", "slots"), [(3, {0, 1, 2}), (4, {None})])
def test_streams_keep_to_consecutive_slots_if_there_are_enough(loadgen, streams, slots):
    cell = loadgen.run(Load(concurrency=streams, workers=2), fixed(9), target={"pinned_slots": 3})
    assert {served.options.get("id_slot") for served in cell.log} == slots


def test_tokens_that_share_a_chunk_are_counted_from_usage(loadgen):
    cell = loadgen.run(tokens_per_chunk=4)
    assert (cell.metrics.output_tokens, cell.metrics.tokens_per_chunk) == (64, 4)
    assert cell.findings["coalesced_chunks"].figures == ("itl_ms", "ttft_ms", "tpot_ms")


def test_without_usage_the_text_is_tokenised_or_the_count_is_unknown(loadgen):
    tokenizer = resolve("synthetic:tiny", weights=False).tokenizer
    counted = loadgen.run(target={"tokenizer": tokenizer}, fault=Fault.NO_USAGE)
    assert counted.metrics.token_source == "tokenizer"
    assert counted.metrics.output_tokens % 64 == 0  # The same word 64 times.
    assert "tokens_recounted" in counted.findings
    unknown = loadgen.run(fault=Fault.NO_USAGE)
    assert unknown.metrics.output_tokens is unknown.metrics.output_tokens_per_s is None
    assert (unknown.metrics.ttft_ms.count, unknown.metrics.tpot_ms.mean) == (8, None)
    assert unknown.findings["tokens_unknown"].severity == "suspect"


def test_the_folder_holds_only_files_that_numpy_and_json_open(loadgen):
    cell = loadgen.run()
    assert sorted(path.name for path in cell.folder.iterdir()) == [
        "chunks.npy",
        "load.json",
        "requests.npy",
    ]
    assert np.load(cell.folder / "chunks.npy")["tokens"].sum() == 64
    assert read_records(cell.folder).header == cell.records.header


def test_workers_live_on_from_one_load_to_the_next(loadgen):
    loadgen.run()
    before = loadgen.worker().pid
    loadgen.run()
    assert loadgen.worker().pid == before


def test_https_streams_over_reused_connections(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    try:
        subprocess.run([*request.split(), *names], check=True, capture_output=True)
    except FileNotFoundError:
        pytest.skip("needs openssl")
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)

    async def run():
        runner = web.AppRunner(Mock(Behaviour(ttft_ms=5, itl_ms=2)).application())
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
        target = Target(url=f"https://127.0.0.1:{runner.addresses[0][1]}/v1/", model="mock")
        try:
            return await run_load(target, fixed(6), Load(concurrency=2), "n", tmp_path / "cell")
        finally:
            await runner.cleanup()

    assert asyncio.run(run()).ok["output_tokens"].tolist() == [8] * 6


def test_the_self_test_prices_a_token():
    capacity = asyncio.run(client_capacity())
    busy_cores = capacity.tokens_per_s * capacity.cpu_us_per_token / 1e6
    assert 0.5 < busy_cores / capacity.workers < 2
