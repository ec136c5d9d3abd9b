"""A run that the machine, or whoever reads its output, lets down."""

import csv
import io
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tokendyno
from harness.mock.behaviour import Behaviour
from harness.mock.process import mock_server
from harness.run.journal import Journal

FORMAT_1 = Path(__file__).with_name("format-1")
TOKENDYNO = [sys.executable, "-m", "tokendyno"]
SMALL = ["--input-len", "8", "--requests", "2", "--warmup", "0", "--workers", "1"]
SMALL += ["--no-telemetry", "--no-agreement", "--out", "run"]


@pytest.fixture(scope="module")
def url():
    with mock_server(Behaviour(ttft_ms=1, itl_ms=0.1)) as server:
        yield server.url


pytestmark = pytest.mark.usefixtures("undrawn")


def test_a_failed_write_stops_the_run_with_its_cause_and_the_run_resumes(cli, url, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # The limit would cut .pyc files short.

    def limit_files():  # A worker's spool outgrows this, and results.json does not.
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))

    flags = ["--engine", url, *SMALL, "--concurrency", "1", "--repeats", "1"]
    flags += ["--workload", "fixed output_len=4", "--workload", "fixed output_len=400"]
    ended = subprocess.run(
        [*TOKENDYNO, "bench", *flags], capture_output=True, text=True, preexec_fn=limit_files
    )
    assert ended.returncode == 2 and "Traceback" not in ended.stderr
    assert "Cannot write in run/cells: File too large. Raise the limit" in ended.stderr
    stopped = tokendyno.load("run").results
    assert (stopped.complete, len(stopped.cells), len(os.listdir("run/cells"))) == (False, 1, 1)

    resumed = tokendyno.run(out="run", resume=True).results
    assert resumed.complete and [cell.output_tokens for cell in resumed.cells] == [8, 800]


@pytest.mark.parametrize(("floor", "code"), [(1, 0), (10**9, 1)])
def test_a_reader_that_leaves_early_does_not_change_the_exit_code(floor, code):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [*TOKENDYNO, "gate", "--baseline", FORMAT_1, "--candidate", FORMAT_1]
    command += ["--margin", "90%", "--floor", f"output_tokens_per_s={floor}"]
    with open(write_end) as closed:
        assert subprocess.run(command, stdout=closed, stderr=closed).returncode == code


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_results_that_standard_output_cannot_take_get_one_message():
    with open("/dev/full", "w") as full:
        command = [*TOKENDYNO, "report", FORMAT_1, "--format", "vllm"]
        ended = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert ended.returncode == 2
    assert ended.stderr.startswith("Error: No space left") and ended.stderr.count("\n") == 1


def interrupt_after(count, monkeypatch):
    add_cell = Journal.add_cell

    def add_then_stop(journal, cell):
        add_cell(journal, cell)
        if len(journal.results.cells) == count:
            raise KeyboardInterrupt

    monkeypatch.setattr(Journal, "add_cell", add_then_stop)


def test_an_interrupted_run_says_so_in_every_format_and_keeps_its_tags(cli, url, monkeypatch):
    interrupt_after(2, monkeypatch)
    flags = ["--engine", url, *SMALL, "--output-len", "4", "--concurrency", "1,2", "--repeats", 3]
    assert cli("bench", *flags, "--tag", "commit=abc=1").code == 130

    def shown(form):
        return cli("report", "run", "--format", form).out

    for form in "terminal", "markdown", "html":
        assert "incomplete: 4 of 6 cells are missing" in shown(form)
        assert "peaks" not in shown(form) and " gives " not in shown(form)
    row = next(csv.DictReader(io.StringIO(shown("csv"))))
    assert (row["run_complete"], row["tag.commit"]) == ("False", "abc=1")
    assert json.loads(shown("json"))["complete"] is False
    assert json.loads(shown("vllm").splitlines()[0])["run_complete"] is False
    assert "is incomplete: 4 of 6" in cli("compare", "run", "run").out
    gated = cli("gate", "--baseline", "run", "--candidate", "run", "--allow-inconclusive")
    assert gated.code == 4 and "incomplete" in gated.out

    assert (
        "tag commit was abc=1" in cli("bench", "--resume", "--out", "run", "--tag", "commit=").err
    )
    resumed = cli("bench", "--resume", "--out", "run", "--tag", "job=7")
    assert "incomplete" not in resumed.out + Path("run/report.md").read_text()
    assert tokendyno.load("run").results.tags == {"commit": "abc=1", "job": "7"}
    assert "abc" not in Path("run/plan.toml").read_text()


def test_an_interrupted_gate_resumes(cli, url, monkeypatch):
    interrupt_after(4, monkeypatch)
    flags = ["gate", "--baseline", url, "--candidate", url, *SMALL, "--output-len", "4"]
    flags += ["--concurrency", "1", "--repeats", 3, "--margin", "99%", "--allow-inconclusive"]
    assert cli(*flags).code == 130
    kept = tokendyno.load("run").results.cells
    assert cli(*flags, "--resume").code == 0
    results = tokendyno.load("run").results
    assert results.cells[:4] == kept and results.complete and results.environment.alternated


def test_a_run_that_recorded_neither_its_end_nor_its_slo_has_both_from_its_plan(cli):
    stored = json.loads((FORMAT_1 / "results.json").read_text())
    for cell in stored["cells"]:
        cell["goodput_per_s"] = 3.0
    for name, slo in ("strict", "ttft=1s"), ("lax", "ttft=9s"):
        shutil.copytree(FORMAT_1, name)
        Path(name, "results.json").write_text(json.dumps(stored))
        with Path(name, "plan.toml").open("a") as plan:
            plan.write(f'slo = "{slo}"\n')
    gate = ["gate", "--baseline", "strict", "--candidate", "lax", "--metric", "goodput_per_s"]
    assert cli(*gate).code == 4
    assert cli(*gate, "--allow-different", "slo", "--margin", "90%", "--no-agreement").code == 0
    meant = tokendyno.compare(
        "strict", "lax", metrics=["goodput_per_s"], allow_different="slo", agreement=False
    )
    assert meant.outcome == "pass"

    Path("lax/results.json").write_text(json.dumps(stored | {"cells": stored["cells"][:1]}))
    assert "incomplete: 5 of 6 cells are missing" in cli("report", "lax").out
