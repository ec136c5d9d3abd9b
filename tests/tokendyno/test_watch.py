"""`tokendyno watch` as a user runs it."""

import asyncio
import json
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import tokendyno
from harness.engines.limits import Limits
from harness.engines.spec import EngineSpec
from harness.results.watch import watched_rate
from tests.engine_ref.serve.servers import ROOT, eventually
from tests.harness.engines.fakes import running
from tests.harness.watch.simulated import Replica

QUICK = ("--duration", "0.6", "--interval", "0.2")
KEY = "sk-a1B2c3D4e5F6g7H8i9J0k1L2"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("harness.telemetry.scrape.PAGE_BYTES_PER_S", 1e9)
    monkeypatch.setattr("harness.telemetry.scrape.SHORTEST_PERIOD_S", 0.01)


class Pages(ThreadingHTTPServer):
    """Serves ten more requests at each scrape, and logs what it is asked."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked, self.key, replica = [], None, Replica(100)
        self.routes = {"/metrics": lambda: replica.serve(10).page()}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.asked.append((self.command, self.path))
        status, text = (200, page()) if (page := server.routes.get(self.path)) else (404, "")
        if server.key and self.headers["Authorization"] != f"Bearer {server.key}":
            status, text = 401, ""
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with Pages() as pages:
        threading.Thread(target=pages.serve_forever, args=(0.01,), daemon=True).start()
        yield pages
        pages.shutdown()


@pytest.fixture
def no_charts(monkeypatch):
    monkeypatch.setattr("reports.views.watch._charts", lambda watches: [])


def test_it_only_reads_and_prints_a_bench_command_that_works(cli, server, no_charts):
    card = {"id": "tiny", "root": "synthetic:tiny"}
    server.routes["/v1/models"] = lambda: json.dumps({"data": [card]})
    server.routes["/version"] = lambda: json.dumps({"engine": "tokendyno-ref"})
    ended = cli("watch", f"{server.url}/metrics", *QUICK, "--slo", "ttft=1s", "--out", "a run")
    assert ended.code == 0, ended.err
    assert {method for method, _ in server.asked} == {"GET"}
    assert "met ttft.p99=1000ms for 100%" in ended.out and "tokendyno recommend" in ended.out
    (seen,) = json.loads(Path("a run/results.json").read_text())["watch"]
    assert seen["requests"] == 10 * (server.asked.count(("GET", "/metrics")) - 1)
    assert watched_rate(Path("a run")) == pytest.approx(seen["requests_per_s"], rel=1e-4)
    bench = next(line for line in ended.out.splitlines() if "tokendyno bench" in line)
    planned = cli(*shlex.split(bench)[1:], "--dry-run")
    assert planned.code == 0, planned.err
    assert str(seen["requests"]) in cli("report", "a run", "--format", "csv").out
    assert cli("report", "a run", "--format", "vllm").code == 2
    shutil.copytree("a run", "another")
    assert "is a watch" in cli("compare", "a run", "another").err
    for words in (["watch", server.url], ["bench", "--engine", server.url, "--resume"]):
        refused = cli(*words, "--out", "a run")
        assert refused.code == 2 and "holds a watch" in refused.err


def test_ollama_is_not_made_to_load_a_model(cli, server):
    server.routes = {
        "/v1/models": lambda: '{"data": [{"id": "m"}]}',
        "/api/version": lambda: '{"version": "0.24.0"}',
        "/api/ps": lambda: '{"models": []}',
    }
    ended = cli("watch", server.url)
    assert ended.code == 2 and "`tokendyno bench` can measure" in ended.err
    assert {method for method, _ in server.asked} == {"GET"} and not Path("runs").exists()


def test_a_key_is_sent_when_named_and_reaches_no_file(cli, server, monkeypatch, no_charts):
    server.key = KEY
    monkeypatch.setenv("WATCH_KEY", KEY)
    refused = cli("watch", server.url, *QUICK)
    assert refused.code == 2 and "key" in refused.err
    ended = cli("watch", server.url, *QUICK, "--api-key-env", "WATCH_KEY", "--out", "run")
    assert ended.code == 0, ended.err
    assert not any(KEY in file.read_text() for file in Path("run").iterdir())


def test_a_load_balancer_gives_no_figures_and_no_workload(cli, server):
    replicas = [Replica(100), Replica(900)]
    server.routes["/metrics"] = lambda: replicas.reverse() or replicas[0].serve(1).page()
    with pytest.MonkeyPatch.context() as patch:  # It ends after five scrapes, however slow.
        patch.setattr("harness.watch.run._follow", five_scrapes)
        ended = cli("watch", server.url, "--out", "run")
    assert ended.code == 4 and "load balancer" in " ".join(ended.out.split())
    assert not Path("run/workload.toml").exists()


async def five_scrapes(opened, *_):
    for watched, source in opened * 5:
        watched.tracker.take(source.scrape())


def test_several_models_on_one_page_are_named_and_added_up(server, tmp_path, no_charts):
    def page():
        scrapes = server.asked.count(("GET", "/metrics"))
        names = ("vllm:num_requests_running", 2), ("vllm:generation_tokens_total", scrapes)
        return "".join(f'{name}{{model_name="{m}"}} {n}\n' for name, n in names for m in "ab")

    server.routes["/metrics"] = page
    run = tokendyno.watch(server.url, duration=0.2, out=tmp_path)
    (seen,) = run.results.watch
    assert seen.server.batch == pytest.approx(4) and "several models: a, b" in seen.warnings[-1]
    assert run.results.environment.engines[0].kind == "vllm"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["vllm"], "takes the URLs"),
        (["URL", "URL/v1"], "given twice"),
        (["URL", "--duration", "soon"], "The duration 'soon' cannot be read"),
        (["URL", "--slo", "stall.p99=1s"], "A watch can check ttft"),
        (["URL", "--api-key-env", "NO_SUCH_VARIABLE"], "is not set"),
    ],
)
def test_a_mistake_is_refused_before_any_request(cli, server, words, message):
    ended = cli("watch", *(word.replace("URL", server.url) for word in words))
    assert ended.code == 2 and message in ended.err and not server.asked


@pytest.mark.slow
def test_ctrl_c_ends_the_watch_with_its_report_and_charts(server, tmp_path):
    command = [sys.executable, "-m", "tokendyno", "watch", server.url, "--out", tmp_path]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        eventually(lambda: server.asked.count(("GET", "/metrics")) > 4 or process.poll())
        process.send_signal(signal.SIGINT)
        out, _ = process.communicate()
    assert process.returncode == 0 and "output tokens per second" in out
    assert tokendyno.load(tmp_path).results.complete
    assert (tmp_path / "charts/traffic.svg").exists()


def watch_one_request(spec, folder):
    """Start a real engine, and have it answer one request between two scrapes."""

    async def use():
        limits = Limits(model="synthetic:tiny", dtype="float32", context=256, slots=2)
        async with running(spec, limits, folder) as engine:

            async def follow(opened, *_):
                body = {"prompt": list(range(10, 50)), "max_tokens": 12, "ignore_eos": True}
                assert (await engine.client.post("/v1/completions", body, 300)).ok
                await five_scrapes(opened)

            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("harness.watch.run._follow", follow)
                return await asyncio.to_thread(tokendyno.watch, engine.url, out=folder / "run")

    (seen,) = asyncio.run(use()).results.watch
    assert seen.output_tokens_per_s * seen.seen_s == pytest.approx(12)
    assert seen.input_tokens_per_s * seen.seen_s == pytest.approx(40)
    return seen


def test_the_real_reference_engine(tmp_path, no_charts):
    seen = watch_one_request(EngineSpec(kind="ref", env={"OMP_NUM_THREADS": "1"}), tmp_path)
    assert (seen.requests, seen.input_len.mean, seen.tpot_ms.count) == (1, 40, 1)


@pytest.mark.llamacpp
def test_the_real_llama_server(tmp_path, no_charts):
    seen = watch_one_request(EngineSpec(kind="llamacpp", flags=("-t", "1")), tmp_path)
    assert seen.requests is None and seen.tpot_ms.mean > 0
