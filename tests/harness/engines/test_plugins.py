"""Kinds of engine that other packages add, and that nothing but an adapter knows a kind."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.engines.registry import adapters

ROOT = Path(__file__).parents[3]
BROKEN = {"raises": "import not_installed", "exits": "raise SystemExit(3)", "wrong": "Engine = 7"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The example, installed, and beside it a package of broken plug-ins."""
    folder = tmp_path_factory.mktemp("plugins")
    source, site = shutil.copytree(ROOT / "examples/plugin", folder / "source"), folder / "site"
    install = "-m pip install --quiet --no-index --no-deps --no-build-isolation --target"
    subprocess.run([sys.executable, *install.split(), site, source], check=True)
    (info := site / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    entries = "".join(f"{kind} = {kind}_plugin:Engine\n" for kind in BROKEN)
    (info / "entry_points.txt").write_text(f"[tokendyno.engines]\n{entries}")
    for kind, code in BROKEN.items():
        (site / f"{kind}_plugin.py").write_text(code)
    return site


def bench(site, out, *engines):
    load = "--concurrency 2 --requests 4 --repeats 1 --input-len 24 --output-len 8"
    command = f"-m tokendyno bench --model synthetic:tiny --no-telemetry {load}".split()
    return subprocess.run(
        [sys.executable, *command, *(f"--engine={engine}" for engine in engines), "--out", out],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(site)])},
        capture_output=True,
        text=True,
    )


@pytest.mark.slow
def test_a_plugin_is_benchmarked_and_broken_ones_cost_a_message_each(site, tmp_path):
    done = bench(site, tmp_path / "run", "simulated --itl-ms 1", "raises")
    results = json.loads((tmp_path / "run/results.json").read_text())
    (cell,) = (cell for cell in results["cells"] if cell["engine"] == "simulated")
    assert (cell["requests_ok"], cell["input_tokens"], cell["output_tokens"]) == (4, 96, 32)
    simulated, raises = results["environment"]["engines"]
    assert (simulated["kind"], simulated["version"]) == ("simulated", "1.0")
    assert "No module named 'not_installed'" in raises["error"]
    assert "Traceback" not in done.stderr
    assert done.stderr.count("not_installed") == 1
    said = " ".join((done.stdout + done.stderr).split())
    assert said.count("SystemExit: 3") == said.count("no subclass") == 1


def test_a_broken_plugin_alone_is_refused(site, tmp_path):
    done = bench(site, tmp_path / "run", "raises")
    assert done.returncode == 2 and "Reinstall broken" in done.stderr


def kinds_tested(source):
    """Where a kind's name is compared, matched, or a key or an entry of a table."""
    found = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare():
                values = [node.left, *node.comparators]
            case ast.Dict(keys=values) | ast.Tuple(elts=values) | ast.Set(elts=values):
                pass
            case ast.List(elts=values):
                pass
            case ast.MatchValue(value=value) | ast.Subscript(slice=value):
                values = [value]
            case ast.ImportFrom(module=str(module)) if "engines.adapters." in module:
                values = [ast.Constant(module.rpartition(".")[2])]
            case _:
                values = []
        found += [each.value for each in values if isinstance(each, ast.Constant)]
    return [value for value in found if value in adapters()]


@pytest.mark.parametrize(
    "source",
    [
        "if engine.kind != 'vllm': pass",
        "ROUTED = ('ref',)",
        "ADVICE = {'ollama': ''}",
        "from harness.engines.adapters.llamacpp import Llamacpp",
    ],
)
def test_a_test_of_a_kind_is_found(source):
    assert kinds_tested(source)


def test_nothing_outside_the_adapters_tests_a_kind():
    found = {
        str(path.relative_to(ROOT)): kinds
        for package in ("harness", "reports")
        for path in (ROOT / package).rglob("*.py")
        if path.parent.name != "adapters" and (kinds := kinds_tested(path.read_text()))
    }
    assert found == {"reports/formats.py": ["vllm"]}  # The name of a file format.
