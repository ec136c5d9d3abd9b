import asyncio
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest
from msgspec.structs import replace

from harness.telemetry.rows import GpuSample, HostSample, encode_row
from harness.telemetry.sampler import Sampler
from harness.telemetry.summary import summarise, timeline
from harness.verdict.rules.machine import machine_findings
from tests.harness.telemetry.fakes import build_driver

CUDA_PROGRAM = "import ctypes, sys; ctypes.CDLL('libcuda.so.1'); print(); sys.stdin.read()"
PLAIN_PROGRAM = "import sys; print(); sys.stdin.read()"
# A front end that listens and sleeps, with a core that spins for 0.3 s of CPU when it is told to.
SPLIT_PROGRAM = """
import os, socket, sys, threading, time
def hang_up():
    while True: listener.accept()[0].close()
if os.fork():
    listener = socket.create_server(("127.0.0.1", 0))
    print(listener.getsockname()[1])
    threading.Thread(target=hang_up, daemon=True).start()
    os.wait()
elif sys.stdin.readline():
    end = time.process_time() + 0.3
    while time.process_time() < end: pass
    print()
    sys.stdin.read()
"""


class Page(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Authorization"]))
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(b"ref:running 3\nref:steps_total %d\n" % len(self.server.seen))

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Page) as server:
        server.seen, server.status = [], 200
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def busy(driver, monkeypatch, tmp_path):
    """The file that makes the fake GPU work."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))
    monkeypatch.setenv("FAKE_BUSY", str(tmp_path / "busy"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return tmp_path / "busy"


@contextmanager
def program(code, **environment):
    command, pipe = [sys.executable, "-u", "-c", code], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=os.environ | environment) as child:
        child.said = child.stdout.readline()
        yield child


def sample(pid, url, busy=None, seconds=0.5, headers=None):
    async def cell():
        async with Sampler(pid, url, headers) as sampler:
            await sampler.start()
            stays_busy = busy and busy.exists()
            if busy:
                busy.touch()
            await asyncio.sleep(seconds)
            if busy and not stays_busy:
                while not sampler.gpu_utilisation:  # However slow this machine is.
                    await asyncio.sleep(0.05)
                await asyncio.sleep(0.01)
                busy.unlink()
            return await sampler.stop()

    return asyncio.run(asyncio.wait_for(cell(), 120))


def gpu_findings(telemetry):
    return [
        finding.code for finding in machine_findings(telemetry) if finding.code.startswith("gpu")
    ]


def test_reads_the_gpu_that_nvml_lists_the_engine_on(busy, server, monkeypatch):
    with program(CUDA_PROGRAM) as engine, program(CUDA_PROGRAM) as idle_rival:
        monkeypatch.setenv("FAKE_PIDS", f"{engine.pid} {idle_rival.pid}")
        monkeypatch.setenv("FAKE_REASONS", "4")  # The power cap.
        samples = sample(engine.pid, server.url, busy)
    rows, telemetry = samples.of(GpuSample), summarise(samples, 100)
    gpu = telemetry.gpu
    assert {row.index for row in rows} == {1}
    activities = {(r.busy, r.sm_activity, r.tensor_activity, r.dram_activity) for r in rows}
    assert activities == {(0, 0, 0, 0), (0.9, 0.8, 0.1, 0.6)}
    assert (gpu.count, gpu.memory_bytes, gpu.others_activity) == (1, 30 * 10**9, 0)
    assert (gpu.sm_clock_mhz, gpu.power_capped_share) == pytest.approx((1980, 1))
    gauge_alone = replace(samples, rows=tuple(replace(row, energy_j=None) for row in rows))
    assert summarise(gauge_alone, 100).gpu.power_w == pytest.approx(500)
    assert gpu.energy_j_per_token >= 500 * 0.5 / 100
    assert not gpu_findings(telemetry)
    assert not [name for name in telemetry.unavailable if name.startswith("gpu")]
    assert max(timeline(samples).gpu_utilisation) > 0


@pytest.mark.parametrize("listed", ["", "4000001 4000002"], ids=["no ids", "foreign ids"])
def test_in_a_sandbox_the_gpu_that_worked_is_the_engines(busy, server, monkeypatch, listed):
    monkeypatch.setenv("FAKE_PIDS", listed)
    with program(CUDA_PROGRAM) as engine:
        telemetry = summarise(sample(engine.pid, server.url, busy), 100)
    assert (telemetry.gpu.count, telemetry.gpu.memory_bytes) == (1, 30 * 10**9)
    assert not gpu_findings(telemetry)


@pytest.mark.parametrize(
    ("code", "environment"), [(PLAIN_PROGRAM, {}), (CUDA_PROGRAM, {"CUDA_VISIBLE_DEVICES": "0"})]
)
def test_a_busy_gpu_that_the_engine_cannot_be_using_is_not_credited(
    busy, server, code, environment
):
    busy.touch()
    with program(code, **environment) as engine:
        telemetry = summarise(sample(engine.pid, server.url, busy, seconds=0.2), 100)
    assert (telemetry.gpu.count, telemetry.gpu.utilisation) == (0, None)
    assert "GPU of this machine" in telemetry.unavailable["gpu"]


def test_an_attached_server_without_cuda_is_not_credited_with_the_gpu(busy, server):
    busy.touch()
    telemetry = summarise(sample(None, server.url, busy, seconds=0.2), 100)
    assert telemetry.gpu.count == 0
    assert telemetry.processes  # It listens on this machine: it is this test.


def test_work_while_the_engine_is_idle_means_a_shared_gpu(busy, server):
    busy.touch()
    with program(CUDA_PROGRAM) as engine:
        assert gpu_findings(summarise(sample(engine.pid, server.url, busy), 1)) == ["gpu_shared"]


def test_an_older_gpu_gives_what_it_has_and_the_reason_for_the_rest(busy, server, monkeypatch):
    monkeypatch.setenv("FAKE_OLD", "1")
    monkeypatch.setenv("FAKE_REASONS", "64")  # Thermal slowdown.
    with program(CUDA_PROGRAM) as engine:
        monkeypatch.setenv("FAKE_PIDS", f"{engine.pid} 4000001")
        telemetry = summarise(sample(engine.pid, server.url, busy), 100)
    assert telemetry.gpu.utilisation > 0
    for name in ("sm_activity", "dram_activity", "energy_j_per_token"):
        assert getattr(telemetry.gpu, name) is None
        assert "Not Supported" in telemetry.unavailable[f"gpu.{name}"]
    assert gpu_findings(telemetry) == ["gpu_throttled", "gpu_shared"]


def test_cpu_time_goes_to_the_process_that_used_it_and_counts_as_the_runs_own():
    async def cell(engine):
        async with Sampler(engine.pid, f"http://127.0.0.1:{int(engine.said)}") as sampler:
            await sampler.start()
            engine.stdin.write(b"\n")
            engine.stdin.flush()
            await asyncio.to_thread(engine.stdout.readline)
            return await sampler.stop()

    with program(SPLIT_PROGRAM) as engine:
        samples = asyncio.run(cell(engine))
    front_end, core = summarise(samples, 1).processes
    duration_s = (samples.end_ns - samples.start_ns) / 1e9
    assert (front_end.front_end, core.front_end) == (True, False)
    assert core.cpu_cores * duration_s == pytest.approx(0.3, abs=0.05)
    assert core.busiest_thread_cores * duration_s == pytest.approx(0.3, abs=0.05)
    assert front_end.cpu_cores * duration_s < 0.05
    first, *_, last = samples.of(HostSample)
    assert last.own_s - first.own_s >= 0.25


def test_the_key_reaches_the_server_and_no_row(server):
    samples = sample(None, f"{server.url}/v1/", seconds=0, headers={"Authorization": "Bearer k3y"})
    assert set(server.seen) == {("/metrics", "Bearer k3y")}
    assert b"k3y" not in b"".join(map(encode_row, samples.rows))
    assert summarise(samples, 1).server.counters["steps"] == len(server.seen) - 1


def test_a_server_without_metrics_is_asked_once(server):
    server.status = 404
    telemetry = summarise(sample(None, server.url, seconds=0.3), 1)
    assert len(server.seen) == 1
    assert telemetry.server.batch is None
    assert "404" in telemetry.unavailable["server"]


def test_another_profiler_is_noticed_and_our_dormant_library_is_not(server):
    codes = {}
    for name in ("libToolsInjection64.so", "libtokendyno_cupti-0.so"):
        with program(PLAIN_PROGRAM, CUDA_INJECTION64_PATH=f"/opt/{name}") as engine:
            found = machine_findings(summarise(sample(engine.pid, server.url, seconds=0), 1))
        codes[name] = "profiler_on" in [finding.code for finding in found]
    assert codes == {"libToolsInjection64.so": True, "libtokendyno_cupti-0.so": False}


def test_a_sampler_that_dies_costs_one_cells_telemetry(server):
    async def cells():
        before = set(psutil.Process().children())
        async with Sampler(None, server.url) as sampler:
            await sampler.start()
            (process,) = set(psutil.Process().children()) - before
            process.kill()
            lost = await sampler.stop()
            await sampler.start()
            return lost, await sampler.stop()

    lost, whole = (summarise(samples, 1) for samples in asyncio.run(cells()))
    assert "sampling process" in lost.unavailable["processes"]
    assert whole.processes


@pytest.mark.parametrize(("order", "count"), [("FASTEST_FIRST", 1), ("PCI_BUS_ID", 0)])
def test_cudas_first_card_need_not_be_nvmls(busy, server, monkeypatch, order, count):
    monkeypatch.setenv("FAKE_MIXED", "1")
    with program(CUDA_PROGRAM, CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER=order) as engine:
        samples = sample(engine.pid, server.url, busy if count else None, seconds=0.5 * count)
    assert {row.index for row in samples.of(GpuSample)} == {0, count}
    assert summarise(samples, 100).gpu.count == count


def test_a_gpu_that_does_not_tell_its_memory_is_still_sampled(busy, server, monkeypatch):
    monkeypatch.setenv("FAKE_MEMORY_ERROR", "3")
    with program(CUDA_PROGRAM) as engine:
        telemetry = summarise(sample(engine.pid, server.url, busy), 100)
    assert (telemetry.gpu.count, telemetry.gpu.memory_bytes) == (1, None)
    assert "Not Supported" in telemetry.unavailable["gpu.memory_bytes"]
