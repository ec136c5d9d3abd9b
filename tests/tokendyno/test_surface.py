"""Checks that what the user docs show keeps working. surface.txt records it.

After adding to the product or the docs, add the new lines to the record:

python -m tests.tokendyno.test_surface
"""

import inspect
import re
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
from harness.history.timeline import History
from harness.plan import engine_entries, reading
from harness.plan.schedule import make_schedule
from harness.results.run import Results
from tokendyno.cli import build_app
from tokendyno.exits import ExitCode

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
FORMAT_1 = HERE / "format-1"
CAPACITY = {"engine": "ref", "rate": 1, "failed_rate": 2, "slo": "ttft.p99=1s", "probes": []}
HEAVY = {"aiohttp", "matplotlib", "numpy", "psutil", "rich", "scipy", "torch"}


def documented_words():
    """Collect every word that the user docs show as code."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *ROOT.glob("examples/plugin/*.py")]
    words = set()
    for page in pages:
        text = page.read_text(encoding="utf-8")
        code = [text] if page.suffix == ".py" else re.findall(r"(?s)```.*?```|`[^`]+`", text)
        if page.name != "architecture.md":
            words.update(re.findall(r"\w+", " ".join(code)))
    return words


def command_line():
    """List the commands, flags and exit codes, all of which --help or the docs show."""
    for name, command in typer.main.get_command(build_app()).commands.items():
        yield f"tokendyno {name}"
        for parameter in command.params:
            flags = (*parameter.opts, *parameter.secondary_opts)
            yield from (f"tokendyno {name} {flag}" for flag in flags if flag.startswith("-"))
    yield from (f"exit {code.value}" for code in ExitCode)


def python_names():
    for package in (tokendyno, tokendyno.engines, engine_ref):
        yield from (f"python {package.__name__}.{name}" for name in package.__all__)
    manual = (ROOT / "docs/engines.md").read_text(encoding="utf-8")
    members = re.findall(r"`(\w+)`", manual.partition("## Adding a kind of engine")[2])
    for member in dir(tokendyno.engines.Adapter):
        if member in members:
            yield f"python tokendyno.engines.Adapter.{member}"
    for function in filter(inspect.isfunction, vars(tokendyno).values()):
        if function.__name__ in tokendyno.__all__:
            parameters = inspect.signature(function).parameters.values()
            for place, parameter in enumerate(parameters):
                by_place = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                where = f" {place + 1}" if by_place else ""
                yield f"python tokendyno.{function.__name__}({parameter.name}){where}"


def json_paths(kind, path):
    """List the keys under a type, as in `results cells[].ttft_ms.p99`, and their fixed values."""
    match kind:
        case msgspec.inspect.StructType(fields=fields):
            for field in fields:
                inner = f"{path}{'' if path.endswith(' ') else '.'}{field.encode_name}"
                yield inner
                yield from json_paths(field.type, inner)
        case msgspec.inspect.UnionType(types=types):
            for each in types:
                yield from json_paths(each, path)
        case msgspec.inspect.CollectionType(item_type=item):
            yield from json_paths(item, f"{path}[]")
        case msgspec.inspect.EnumType(cls=values):
            yield from (f"{path} = {value.value}" for value in values)


def surface(words=None):
    """List what the product offers. With `words`, leave out the names that are not among them."""
    yield from command_line()
    yield from (f"plan {key}" for key in reading.PLAN_KEYS)
    yield from (f"plan engines.{key}" for key in engine_entries.KEYS)
    yield from (f"plan workloads.{key}" for key in reading.WORKLOAD_KEYS)
    answers = {"results": Results, "decision": Decision, "history": History}
    named = [*python_names()]
    for name, kind in answers.items():
        named += json_paths(msgspec.inspect.type_info(kind), f"{name} ")
    for line in named:
        if words is None or set(re.findall(r"[A-Za-z_]\w*", line.partition(" ")[2])) <= words:
            yield line


def recorded():
    return set((HERE / "surface.txt").read_text().splitlines())


def test_everything_that_was_promised_is_still_there():
    assert sorted(recorded() - set(surface())) == []


def test_everything_that_the_docs_show_is_recorded():
    assert sorted(set(surface(documented_words())) - recorded()) == []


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


@pytest.mark.parametrize(
    ("stored", "change", "command"),
    [
        ("format-1", {}, "bench"),
        ("calibration-1", {}, "size"),
        ("format-1", {"capacity": [CAPACITY]}, "capacity"),
        ("format-1", {"environment": {"started": "", "command": ["tokendyno", "gate"]}}, "gate"),
        ("format-1", {"environment": {"started": "", "command": ["tokendyno", "tune"]}}, "tune"),
        ("format-1", {"made_by": "profile"}, "profile"),
    ],
)
def test_a_stored_run_says_which_command_made_it(tmp_path, stored, change, command):
    document = msgspec.json.decode((HERE / stored / "results.json").read_bytes())
    assert "made_by" not in document
    (tmp_path / "results.json").write_bytes(msgspec.json.encode(document | change))
    assert tokendyno.load(tmp_path).results.made_by == command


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
    lines = sorted(recorded() | set(surface(documented_words())))
    (HERE / "surface.txt").write_text("\n".join(lines) + "\n")
