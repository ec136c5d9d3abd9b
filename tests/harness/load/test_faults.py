"""Broken servers and broken workers: the cell says so, and the run neither hangs nor shrinks."""

import asyncio
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from harness.load.spec import Load
from harness.mock.behaviour import Behaviour, Fault
from harness.protocols.outcome import Outcome
from harness.verdict.judge import verdict_of
from tests.harness.load.loadgen import fixed


@pytest.mark.parametrize(
    ("fault", "cause", "sample"),
    [
        (Fault.HTTP_ERROR, "HTTP 500", "Failed for anyone"),
        (Fault.DROP, "connection error", "Server disconnected"),
        (Fault.ERROR_EVENT, "error event", "The KV cache is full"),
        (Fault.END_EARLY, "ended early", "No finish reason"),
        (Fault.DISCONNECT, "connection error", "not completed"),
        (Fault.GARBAGE, "malformed stream", "not json"),
        (Fault.NO_TOKENS, "no tokens", '"completion_tokens":0'),
        (Fault.ENDLESS_LINE, "over size limit", "Cut off at 1,085,440 bytes"),
        (Fault.ENDLESS_BODY, "over size limit", "Cut off at 1,085,440 bytes"),
    ],
)
def test_a_broken_reply_fails_its_request_alone_and_is_not_retried(loadgen, fault, cause, sample):
    cell = loadgen.run(fault=fault, fault_every=4)
    (failure,) = cell.metrics.failures
    assert (failure.cause, failure.count) == (cause, 2)
    assert sample in failure.sample
    assert (len(cell.log), cell.metrics.requests_ok, cell.metrics.output_tokens) == (8, 6, 48)
    assert cell.findings["failed_requests"].severity == "invalid"


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (Fault.SHORT_OUTPUT, "short_output"),
        (Fault.LONG_OUTPUT, "long_output"),
        (Fault.SHORT_PROMPT, "prompt_mismatch"),
        (Fault.WARM_CACHE, "warm_cache"),
    ],
)
def test_other_work_than_was_asked_for_is_invalid(loadgen, fault, code):
    assert code not in loadgen.run().findings
    cell = loadgen.run(fault=fault)
    assert cell.metrics.requests_failed == 0
    assert cell.findings[code].severity == "invalid"


def test_a_hung_server_times_out_one_round_and_the_rest_is_counted_as_not_sent(loadgen):
    cell = loadgen.run(Load(concurrency=4, timeout_s=0.3), fixed(100), fault=Fault.HANG)
    causes = {failure.cause: failure.count for failure in cell.metrics.failures}
    assert set(causes) == {"timeout", "not sent"}
    assert causes["timeout"] < 8
    assert cell.metrics.requests_failed == 100
    assert cell.metrics.output_tokens_per_s is None


def test_a_timed_load_does_not_spin_on_a_dead_server(loadgen):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        cell = loadgen.run(Load(concurrency=1, duration_s=0.5), target={"url": url})
    assert cell.metrics.requests_failed <= 11
    assert verdict_of(cell.findings.values()) == "invalid"


def test_an_api_key_is_sent_and_reaches_no_file_even_if_the_server_quotes_it(loadgen, monkeypatch):
    monkeypatch.setenv("A_KEY", "sk-very-secret")
    cell = loadgen.run(target={"api_key_env": "A_KEY"}, fault=Fault.HTTP_ERROR)
    assert "Failed for Bearer [redacted]" in cell.metrics.failures[0].sample
    assert not any(b"very-secret" in path.read_bytes() for path in cell.folder.iterdir())


def test_a_killed_worker_makes_the_cell_invalid_and_is_replaced(loadgen):
    async def kill(_):
        loadgen.worker(1).kill()

    cell = loadgen.run(Load(concurrency=2, workers=2), fixed(6), meanwhile=kill, ttft_ms=300)
    outcomes = cell.records.requests["outcome"].tolist()
    assert outcomes == [Outcome.OK, Outcome.WORKER_LOST] * 3
    assert "killed by signal 9" in cell.findings["worker_lost"].message
    assert verdict_of(cell.findings.values()) == "invalid"
    assert loadgen.run(Load(concurrency=2, workers=2)).metrics.requests_ok == 8


def test_a_worker_that_stops_answering_is_given_up_on(loadgen, monkeypatch):
    async def freeze(_):
        loadgen.worker().send_signal(signal.SIGSTOP)

    loadgen.run()
    monkeypatch.setattr(loadgen.pool.handles[None, 0], "_patience_s", 2)
    cell = loadgen.run(meanwhile=freeze, fault=Fault.HANG)
    assert "did not answer" in cell.findings["worker_lost"].message
    assert loadgen.worker().returncode == -signal.SIGKILL


def test_a_frozen_client_is_caught_and_its_delay_stays_in_the_latency(loadgen):
    async def freeze(_):
        loadgen.worker().send_signal(signal.SIGSTOP)
        await asyncio.sleep(1.5)
        frozen_at = len(loadgen.mock.log())
        loadgen.worker().send_signal(signal.SIGCONT)
        while len(loadgen.mock.log()) < frozen_at + 40:
            await asyncio.sleep(0.02)
        until.set()

    until = asyncio.Event()
    cell = loadgen.run(Load(rate=40, duration_s=120, workers=1), meanwhile=freeze, until=until)
    assert cell.records.header.workers[0].max_loop_lag_ms > 1_000
    assert {"loop_lag", "send_lag"} <= set(cell.findings)
    assert cell.metrics.ttft_ms.max > 1_000


def test_a_cold_server_is_caught(loadgen):
    cell = loadgen.run(Load(concurrency=1), fixed(12), cold_start_ms=2_000)
    assert cell.findings["cold_start"].severity == "suspect"


def test_a_rate_past_capacity_is_caught(loadgen):
    cell = loadgen.run(
        Load(rate=60, arrival="constant", requests=30), ttft_ms=50, itl_ms=0, slots=1
    )
    assert cell.findings["queue_growing"].severity == "suspect"


def test_cancelling_a_load_ends_its_workers(loadgen):
    async def cancel(task):
        task.cancel()

    with pytest.raises(asyncio.CancelledError):
        loadgen.run(meanwhile=cancel, fault=Fault.HANG)
    assert loadgen.worker().returncode is not None


def test_workers_do_not_outlive_a_harness_that_is_killed(loadgen, tmp_path):
    loadgen.mock.behave(Behaviour(fault=Fault.HANG))
    script = f"""
import asyncio, pathlib
from tests.harness.load.loadgen import Load, Target, fixed, run_load
target = Target(url="{loadgen.mock.url}", model="mock")
asyncio.run(run_load(target, fixed(), Load(concurrency=1), "n", pathlib.Path("{tmp_path}")))
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[3]) as harness:
        while not loadgen.mock.log() and harness.poll() is None:
            time.sleep(0.05)
        (worker,) = psutil.Process(harness.pid).children()
        harness.kill()
    deadline = time.monotonic() + 60
    while is_alive(worker):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_worker_that_runs_out_of_open_files_names_the_limit(loadgen):
    loadgen.run()
    worker = psutil.Process(loadgen.worker().pid)
    limits, few = worker.rlimit(psutil.RLIMIT_NOFILE), worker.num_fds() + 8
    worker.rlimit(psutil.RLIMIT_NOFILE, (few, limits[1]))
    try:
        cell = loadgen.run(Load(concurrency=40, workers=1), fixed(40), ttft_ms=300)
    finally:
        worker.rlimit(psutil.RLIMIT_NOFILE, limits)
    finding = cell.findings["failed_requests"]
    assert f"only {few} open files" in finding.message
    assert "ulimit -n" in finding.advice
