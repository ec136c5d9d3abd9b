"""What users rely on. To change it on purpose, rewrite the record and read its diff:

python -m tests.tokendyno.test_surface > tests/tokendyno/surface.txt
"""

import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
import typer.main

import engine_ref
import tokendyno
import tokendyno.engines
from harness.gate.decision import Decision
from harness.plan import engines, reading
from harness.plan.schedule import make_schedule
from harness.results.run import Results
from tokendyno.cli import build_app
from tokendyno.exits import ExitCode

HERE = Path(__file__).parent
FORMAT_1 = HERE / "format-1"
HEAVY = {"aiohttp", "matplotlib", "numpy", "psutil", "rich", "scipy", "torch"}


def surface():
    for name, command in typer.main.get_command(build_app()).commands.items():
        for parameter in command.params:
            yield f"tokendyno {name} {' '.join((*parameter.opts, *parameter.secondary_opts))}"
    yield from (f"exit {code.value} {code.name}" for code in ExitCode)
    for package in (tokendyno, tokendyno.engines, engine_ref):
        yield from (f"python {package.__name__}.{name}" for name in package.__all__)
    for name in ("run", "load", "compare", "history", "tune", "size", "predict", "report", "Run"):
        function = getattr(tokendyno, name)
        names = list(inspect.signature(function).parameters)
        # A line for each length, so that a parameter added at the end takes no line away.
        for count in range(1, len(names) + 1):
            yield f"python {function.__name__}({', '.join(names[:count])})"
    yield from (f"plan {key}" for key in reading.PLAN_KEYS)
    yield from (f"plan engines.{key}" for key in engines.KEYS)
    yield from (f"plan workloads.{key}" for key in reading.WORKLOAD_KEYS)
    _, structs = msgspec.json.schema_components([Results, Decision])
    for name, schema in structs.items():
        yield from (f"results {name}.{key}" for key in schema.get("properties", ()))
        yield from (f"results {name} = {value}" for value in schema.get("enum", ()))


def test_the_public_surface_is_as_recorded():
    assert sorted(surface()) == (HERE / "surface.txt").read_text().splitlines()


def test_help_has_examples_and_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "tokendyno", "--help"]
    ended = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "tokendyno bench --" in ended.stdout
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & HEAVY


def test_a_published_run_of_the_first_format_still_reports_gates_and_reruns(cli):
    shutil.copytree(FORMAT_1, "run")
    cell = tokendyno.load("run").results.cells[0]
    assert (cell.engine, cell.concurrency, cell.requests_ok, cell.output_tokens) == (
        "ref",
        2,
        8,
        32,
    )
    assert "synthetic:tiny" in cli("report", "run", "--format", "markdown").out
    assert cli("gate", "--baseline", "run", "--candidate", "run").code == 0
    assert "--batching static" in cli("bench", "run/plan.toml", "--dry-run").out


def test_the_same_plan_still_sends_the_same_requests():
    """Or no stored baseline could be gated against, and no run resumed."""
    steps = make_schedule(reading.make_plan(FORMAT_1 / "plan.toml")).steps
    stored = tokendyno.load(FORMAT_1).results.cells
    assert {step.hash for step in steps} == {cell.workload_hash for cell in stored}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data.replace(b'"format":1', b'"format":2'), "Upgrade tokendyno"),
        (lambda data: data.replace(b'"repeat":0', b'"repeat":"x"'), "damaged"),
        (lambda data: b"[1, 2]", "not a tokendyno results file"),
    ],
)
def test_a_results_file_that_cannot_be_read_gets_a_clear_message(tmp_path, damage, message):
    (tmp_path / "results.json").write_bytes(damage((FORMAT_1 / "results.json").read_bytes()))
    with pytest.raises(tokendyno.UsageError, match=message):
        tokendyno.load(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_results_that_an_editor_saved_read_the_same(tmp_path, encoding):
    text = (FORMAT_1 / "results.json").read_text(encoding="utf-8")
    (tmp_path / "results.json").write_text(text, encoding=encoding)
    assert tokendyno.load(tmp_path).results == tokendyno.load(FORMAT_1).results


if __name__ == "__main__":
    print("\n".join(sorted(surface())))
