"""The manual, followed to the letter. What needs a GPU, a download or a cluster is dry-run."""

import ast
import gzip
import importlib.util
import pkgutil
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

from engine_ref.config import EngineConfig
from harness.budget import Budget, parse_budget
from harness.capacity import capacity_schedule
from harness.checkup.options import bench_options, is_url
from harness.engines.spec import parse_spec
from harness.gate.inputs import names_a_run
from harness.gate.options import parse_rules
from harness.mock.behaviour import Behaviour
from harness.mock.process import mock_server
from harness.models.gguf.export import export_gguf
from harness.models.resolve import resolve
from harness.plan.reading import make_plan
from harness.plan.schedule import make_schedule
from harness.recommend.options import plan_brief
from harness.results.folder import load_results, save_results
from harness.run.destination import Invocation
from harness.size.run import plan_sizing
from harness.tune.objective import parse_objective
from harness.watch.options import read_options
from studies.__main__ import build_parser
from tests.harness.profiling.traces import write
from tests.reports.samples import full_run
from tests.tokendyno import manual
from tests.tokendyno.manual import COMMANDS, PAGES, ROOT
from tokendyno.commands.options import RunOptions
from tokendyno.commands.serve import _engine_config
from workloads.generate.mix import read_mix

LINES = manual.shell_lines()
TINY = "synthetic:tiny"
LOCAL_SERVER = "http://127.0.0.1:8000"
MEASURING = ("bench", "gate", "capacity", "profile", "tune", "size", "verify", "recommend")
SMALL = ("--input-len", "8", "--output-len", "4", "--requests-per-stream", "1", "--no-telemetry")
# A busy machine may spoil a cell or hide a verdict. It may not turn a command into bad usage.
RAN = (0, 1, 3, 4)
OUR_NAME = re.compile(r"(tokendyno|engine_ref)(\.\w+)+")


def starting(program):
    """A line that several pages give is tried once."""
    return list({line.text: line for line in LINES if line.text.startswith(program)}.values())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Everything that the examples take for granted."""
    folder = tmp_path_factory.mktemp("manual")
    for name in ("NAME", "before", "after", "engines", "h100", "h200"):
        (folder / "runs" / name).mkdir(parents=True)
        save_results(folder / "runs" / name, full_run(loads=(1, 8)))
        shutil.copy(Path(__file__).parent / "format-1/plan.toml", folder / "runs" / name)
    shutil.copytree(Path(__file__).parent / "calibration-1", folder / "runs/sized")
    rows = (f"2024-05-10 00:{minute:02}:00,{100 + minute},20\n" for minute in range(20))
    (folder / "trace.csv").write_text("TIMESTAMP,ContextTokens,GeneratedTokens\n" + "".join(rows))
    shutil.copy(ROOT / "tests/workloads/files/batch.jsonl", folder / "log.jsonl")
    (folder / "log.csv").write_text("in,out\n100,20\n")
    for name in ("before", "after", "trace", "rank0.1712.pt.trace"):
        trace = write(folder / f"{name}.json").read_bytes()
        (folder / f"{name}.json.gz").write_bytes(gzip.compress(trace))
    shutil.copy(ROOT / "tests/reports/vllm_result.json", folder / "vllm-result.json")
    shutil.copy(ROOT / "tests/workloads/files/frozen-1.jsonl", folder / "monday.jsonl.gz")
    shutil.copy(export_gguf(resolve(TINY), "float32"), folder / "Qwen3-8B-Q4_K_M.gguf")
    (folder / "agent-traces").mkdir()
    shutil.copy(ROOT / "tests/workloads/files/agent.json", folder / "agent-traces")
    shutil.copy(ROOT / "examples/grid.toml", folder / "plan.toml")
    tuned = 'engines = ["ref", "ref-tuned=ref --policy sjf"]'
    (folder / "runs/NAME/tuned.toml").write_text(tuned)
    (folder / "runs/NAME/recommended.toml").write_text('model = "M"\nengines = ["vllm"]')
    for name in ("benchmarks", "docs", "examples", "studies"):
        (folder / name).symlink_to(ROOT / name)
    return folder


@pytest.fixture
def user(cli, files, tmp_path, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "only-for-a-dry-run")
    shutil.copytree(files, tmp_path, symlinks=True, dirs_exist_ok=True)
    return cli


def offline(model):
    """A Hub id, or the placeholder M, gives way to a model that needs no download."""
    return TINY if re.fullmatch(r"M|MODEL|[\w-]+/[\w.-]+", model) else model


def parse(name, arguments):
    return COMMANDS[name].make_context(name, list(arguments)).params


def check_serving(arguments):
    given = parse("serve", arguments)
    _engine_config(
        given["model"], {name: given[name] for name in EngineConfig.__struct_fields__[1:]}
    )
    if given["model"].startswith("synthetic:"):
        resolve(given["model"], weights=False)


def check_plan(file, flags, schedule=make_schedule):
    plan = make_plan(file, flags)
    if plan.model:
        plan = make_plan(file, flags | {"model": offline(plan.model)})
    assert schedule(plan).steps
    for engine in plan.engines:
        if engine.kind == "ref":
            check_serving([TINY, *engine.flags])


def check_measuring(name, arguments):
    given = parse(name, arguments)
    if name == "gate":
        parse_rules(given["margin"], given["metric"] or (), given["floor"] or ())
        for side in (given["baseline"], given["candidate"]):
            assert given["plan_file"] or side == "baseline" or names_a_run(side) or parse_spec(side)
    if name == "tune":
        parse_budget(given["budget"] or "30m")
        parse_objective(given["objective"], None)
    known = {key: value for key, value in given.items() if key in RunOptions.__annotations__}
    flags = RunOptions(**{key: value for key, value in known.items() if value != ()}).flags()
    if name == "recommend" and not given["plan_file"]:
        flags |= {"model": offline(flags.get("model", TINY))}
        assert plan_brief(Invocation(None, flags), Budget.of(given["budget"]), given["max_kl"])
        return
    if name == "bench" and is_url(url := given["plan_file"]):
        asked = Invocation(None, flags | {"engines": [url]})
        chosen = bench_options(asked, True, given["budget"], given["token_limit"])
        assert chosen.checkup or make_schedule(asked.plan()).steps
        return
    if name == "size":
        flags |= {"model": offline(flags.get("model", TINY))}
        asked = Invocation(None, flags)
        assert plan_sizing(asked, given["budget"], given["routing"], given["check"])
        return
    schedule = capacity_schedule if name == "capacity" else make_schedule
    check_plan(given["plan_file"] and Path(given["plan_file"]), flags, schedule)


def assert_every_request_was_served(folder):
    cells = load_results(folder).cells
    assert cells and all(cell.requests_ok and not cell.requests_failed for cell in cells)


@pytest.mark.parametrize("line", starting("tokendyno "), ids=str)
def test_a_documented_command_works(line, user):
    _, name, *arguments = shlex.split(line.text)
    if "/results/" in line.page and "plan.toml" in arguments:  # A report means its own plan.
        shutil.copy((ROOT / line.page).with_name("plan.toml"), "plan.toml")
    if {name, *arguments} & {"--help", "--version"}:
        assert user(name, *arguments).code == 0
    elif name == "serve":
        check_serving(arguments)
    elif name == "watch":
        given = parse(name, arguments)
        assert read_options(given["urls"], duration=given["duration"], slo=given["slo"]).servers
    elif name in MEASURING and not (name == "gate" and "runs/after" in arguments):
        check_measuring(name, arguments)
    else:
        ended = user(name, *(map(offline, arguments) if name == "fit" else arguments))
        assert ended.code == 0, ended.err
        assert ended.out or "--output" in arguments


@pytest.mark.parametrize(
    "line", [line for line in starting("tokendyno bench") if TINY in line.text][:1], ids=str
)
@pytest.mark.slow
def test_the_first_benchmark_that_needs_no_download_runs(line, user):
    ended = user(*shlex.split(line.text)[1:], "--repeats", "1", "--no-telemetry", "--out", "run")
    assert ended.code in RAN, ended.err
    assert "output tok/s" in ended.out and "engine failed" not in ended.err
    assert_every_request_was_served(Path("run"))


@pytest.mark.slow
def test_a_running_server_is_gated_against_its_stored_baseline(user):
    lines = [line.text for line in LINES if line.page == "docs/gate.md"]
    bench, gate = (line for line in lines if re.search(r"--(out|baseline) baseline\b", line))
    with mock_server(Behaviour(ttft_ms=5, itl_ms=2)) as mock:
        bench, gate = (shlex.split(line.replace(LOCAL_SERVER, mock.url)) for line in (bench, gate))
        assert user(*bench[1:], *SMALL).code in RAN
        ended = user(*gate[1:])
    assert_every_request_was_served(Path("baseline"))
    assert ended.code in RAN, ended.err
    assert "16 streams" in ended.out


@pytest.mark.parametrize("line", starting("make "), ids=str)
def test_a_documented_make_target_exists_and_takes_its_arguments(line, user, monkeypatch):
    for inherited in ("MAKEFLAGS", "ARGS"):  # From `make test ARGS=...`.
        monkeypatch.delenv(inherited, raising=False)
    words = shlex.split(line.text)[1:]
    made = subprocess.run(["make", "--dry-run", *words], cwd=ROOT, capture_output=True, text=True)
    assert made.returncode == 0, made.stderr
    for name, rest in re.findall(r"bin/tokendyno (\w+)(.*)", made.stdout.replace("\\\n", " ")):
        check_measuring(name, shlex.split(rest))
    for rest in re.findall(r"-m studies (.*)", made.stdout):
        build_parser().parse_known_args(shlex.split(rest))


# A published report also records its peers' command lines, which are not ours to run.
@pytest.mark.parametrize(
    "line", [line for line in starting("python -m ") if "/results/" not in line.page], ids=str
)
def test_a_documented_module_exists_and_has_its_flags(line):
    _, _, module, *arguments = shlex.split(line.text)
    assert importlib.util.find_spec(module)
    if flags := [word for word in arguments if word.startswith("--")]:
        command = [sys.executable, "-m", module, *arguments, "--help"]  # Values are read first.
        ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert set(flags) <= set(re.findall(r"--[\w-]+", ended.stdout)), ended.stderr


@pytest.mark.parametrize("block", manual.blocks("toml"), ids=str)
def test_a_documented_plan_or_mix_is_read(block, user, tmp_path):
    file = tmp_path / "documented.toml"
    file.write_text(block.text)
    if "[[classes]]" in block.text:
        assert read_mix(file).classes
    else:
        check_plan(file, {})


@pytest.mark.parametrize("block", manual.blocks("python"), ids=str)
def test_documented_python_uses_only_names_that_we_have(block):
    assert compile(block.text, block.page, "exec").co_names
    for node in ast.walk(ast.parse(block.text)):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{each.name}" for each in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for name in filter(OUR_NAME.fullmatch, names):
            pkgutil.resolve_name(name)


@pytest.mark.slow
def test_the_api_example_runs_and_its_raw_records_open_as_documented(cli, capsys):
    examples = dict(manual.blocks("python"))
    names = {}
    exec(examples["docs/api.md"], names)
    run = names["run"]
    assert names["decision"].checks and all(cell.requests_ok for cell in run.results.cells)
    cell = run.folder / run.results.cells[0].folder
    exec(examples["docs/results-format.md"].replace("runs/NAME/cells/CELL", str(cell)), {})
    assert re.search(r"\n[\d.]+ ms to the first token\n$", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES, ids=manual.name_of)
def test_commands_and_flags_in_the_prose_exist(page):
    for span in manual.spans(page):
        if (named := re.match(r"tokendyno ([a-z]+)\b([^'\"]*)", span)) is not None:
            assert named[1] in COMMANDS, span
            options = COMMANDS[named[1]].params
            flags = {flag for each in options for flag in (*each.opts, *each.secondary_opts)}
            assert set(re.findall(r"--[\w-]+", named[2])) <= flags | {"--help"}, span


@pytest.mark.parametrize("page", PAGES, ids=manual.name_of)
def test_relative_links_resolve(page):
    def resolves(link):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists():
            return False
        return not anchor or target.suffix != ".md" or anchor in manual.anchors(target)

    assert [link for link in manual.relative_links(page) if not resolves(link)] == []


@pytest.mark.parametrize(
    "text",
    [
        "tokendyno bench --engin ref",
        "tokendyno bench --engine 'ref --nosuch'",
        "tokendyno bench --engine 'ref --policy nosuch'",
        "tokendyno bench --workload nosuch",
        "tokendyno serve synthetic:nosuch",
        "tokendyno capacity --engine ref --slo ttft.nosuch=1s",
        "tokendyno report runs/NAME --format nosuch",
        "make study NAME=nosuch",
        "python -m harness.mock --fault nosuch",
    ],
)
def test_a_mistake_in_the_manual_would_be_caught(text, user, monkeypatch, capsys):
    line = manual.Snippet("docs/wrong.md", text)
    with pytest.raises((Exception, SystemExit)) as caught:
        if text.startswith("make"):
            test_a_documented_make_target_exists_and_takes_its_arguments(line, user, monkeypatch)
        elif text.startswith("python"):
            test_a_documented_module_exists_and_has_its_flags(line)
        else:
            test_a_documented_command_works(line, user)
    assert re.search("nosuch|--engin", f"{caught.value} {capsys.readouterr().err}")


def test_the_manual_is_being_read():
    """A change of its layout must not leave the tests above with nothing to check."""
    assert {shlex.split(line.text)[1] for line in starting("tokendyno ")} >= set(COMMANDS)
    assert starting("make ") and manual.blocks("toml")
    assert "plans.md" in manual.relative_links(ROOT / "docs/api.md")
