import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import tokendyno
from harness.results.folder import load_results

MOCK = f"openai {sys.executable} -m harness.mock --port {{port}} --ttft-ms 2 --itl-ms 1"
SMALL = ["--input-len", "8", "--output-len", "4", "--concurrency", "2", "--workers", "1"]
BARE = ["--no-telemetry", "--no-agreement"]


def test_the_reference_engine_is_measured_from_start_to_report(cli):
    pytest.importorskip("torch")
    ended = cli("bench", "--engine", "ref", "--model", "synthetic:tiny", *SMALL, "--repeats", "1")
    assert ended.code == 0, ended.err
    assert "synthetic:tiny" in ended.out and "TTFT" in ended.out
    assert "starting ref" in ended.err

    (folder,) = Path("runs").iterdir()
    (cell,) = json.loads((folder / "results.json").read_text())["cells"]
    assert (cell["requests_ok"], cell["input_tokens"], cell["output_tokens"]) == (8, 64, 32)
    assert cell["telemetry"]["processes"] and cell["ceiling"] and cell["diagnosis"]
    assert (folder / "report.md").exists() and (folder / "engines" / "ref.log").exists()
    assert not load_results(folder).notes


def test_an_invalid_cell_exits_with_four_after_the_results_are_written(cli):
    engine = f"{MOCK} --fault short-output"
    ended = cli("bench", "--engine", engine, *SMALL, *BARE, "--repeats", "1", "--out", "run")
    assert ended.code == 4
    assert load_results("run").cells[0].verdict == "invalid"
    assert "invalid" in Path("run/report.md").read_text()


def test_a_dry_run_prints_the_commands_and_writes_nothing(cli, tmp_path):
    ended = cli("bench", "--engine", "vllm -O3", "--model", "synthetic:tiny", *SMALL, "--dry-run")
    assert ended.code == 0
    assert "vllm serve" in ended.out and "-O3" in ended.out and "3 cells" in ended.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--engine", "vlm"], "Did you mean 'vllm'?"),
        (["bench", "missing.toml"], "Cannot read missing.toml"),
        (["bench", "synthetic:tiny"], "--model synthetic:tiny"),
        (["profile", "Qwen/Qwen3-0.6B"], "--model Qwen/Qwen3-0.6B"),
        (["bench", "--engine", MOCK, "--concurrency", "1,x"], "Expected a whole number"),
        (["bench", "--engine", MOCK, "--rate", "1", "--concurrency", "1"], "one of concurrency"),
        (["bench", "--engine", MOCK, "--body", "top_p"], "JSON object"),
        (["bench", "--engine", MOCK, "--header", "Authorization: Bearer x"], "${THAT_VARIABLE}"),
        (["bench", "--engine", MOCK, "--out", "/dev/null/run"], "Cannot make the run folder"),
        (["bench", "--engine", MOCK, "--workload", "\x1b[31m"], "31m"),
        (["bench", "--resume"], "no run to resume"),
        (["bench", "--resume", "--out", "typo"], "no run to resume in typo"),
        (["gate", "--baseline", "befor", "--candidate", MOCK], "No run folder is called 'befor'"),
        (["profile", "--engine", "http://127.0.0.1:1"], "Only an engine that tokendyno starts"),
        (["capacity", "--engine", MOCK], "--slo ttft.p99"),
    ],
)
def test_a_mistake_gets_one_message_and_exit_code_two(cli, arguments, message):
    ended = cli(*arguments)
    assert (ended.code, ended.out) == (2, "")
    assert message in ended.err
    assert "Traceback" not in ended.err and "\x1b" not in ended.err


def test_a_crash_cannot_pass_for_a_regression(cli, monkeypatch):
    monkeypatch.setattr("harness.gate.inputs.names_a_run", lambda text: 1 / 0)
    assert cli("gate", "--baseline", "a", "--candidate", "b").code == 70


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("number", "code"), [(2, 130), (15, 130), (9, -9)], ids=["INT", "TERM", "KILL"]
)
def test_after_a_signal_nothing_is_left_running_and_finished_cells_are_kept(tmp_path, number, code):
    command = [sys.executable, "-m", "tokendyno", "bench", "--engine", MOCK, *SMALL]
    command += ["--no-agreement", "--repeats", "1000", "--out", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as harness:
        try:
            while "tok/s" not in (line := harness.stderr.readline()):
                assert line
            children = psutil.Process(harness.pid).children(recursive=True)
            harness.send_signal(number)
            assert "Traceback" not in harness.stderr.read()
            assert harness.wait() == code
        finally:
            harness.kill()
    assert len(children) >= 3  # The engine, a load worker and the sampler.
    wait_for(lambda: all(map(is_gone, children)))
    cells = tokendyno.load(tmp_path).results.cells
    assert cells and all(cell.requests_ok == 8 for cell in cells)
