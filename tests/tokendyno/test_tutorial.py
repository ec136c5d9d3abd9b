"""The tutorial's commands in their order, on real engines, with a tiny model and fewer cells."""

import shlex
from pathlib import Path

import pytest

from harness.engines.adapters.llamacpp import Llamacpp
from harness.engines.search_space import either
from harness.results.folder import load_results
from tests.tokendyno import manual

SMALL = ["--model", "synthetic:tiny", "--no-telemetry", "--warmup", "0"]
# These follow a command's own options, and so win over them.
SHORTER = {
    "bench": [*SMALL, "--requests", "8", "--repeats", "1"],
    "tune": [*SMALL, "--requests", "8", "--budget", "9m"],
    "size": [*SMALL, "--budget", "1s", "--duration", "1", "--rate", "2"],
    "gate": [*SMALL, "--requests", "8", "--budget", "9m", "--floor", "output_tokens_per_s=1e9"],
}
EXIT_CODES = {"gate": 1, "size": 3}  # A trial of one second confirms nothing.


def commands(page):
    lines = (line.text for line in manual.shell_lines() if line.page == page)
    return [shlex.split(line)[1:] for line in lines if line.startswith("tokendyno ")]


@pytest.mark.llamacpp
@pytest.mark.slow
def test_each_step_runs_and_leaves_its_answer(cli, monkeypatch):
    # A search ends early once it has tried everything.
    monkeypatch.setattr(Llamacpp, "space", lambda self: [either("--kv-unified")])
    monkeypatch.setattr("harness.tune.search.MAX_PAIRS", 3)
    monkeypatch.setattr("harness.tune.search.PATIENCE_S", 120)
    monkeypatch.setattr("harness.size.fleets.REQUESTS", (200, 200))
    monkeypatch.setattr("harness.engines.continuations.PROMPT_TOKENS", [16] * 8)
    for name, *arguments in commands("docs/tutorial.md"):
        if name != "doctor":  # test_docs.py runs it.
            ended = cli(name, *arguments, *SHORTER.get(name, ()))
            assert ended.out and ended.code == EXIT_CODES.get(name, 0), ended.err

    runs = {folder.name: load_results(folder) for folder in Path("runs").iterdir()}
    assert {cell.engine for cell in runs["engines"].cells} == {"ref", "llamacpp"}
    assert {each.engine for each in runs["precisions"].fidelity} >= {"llamacpp Q4_K_M"}
    assert runs["tuned"].tuning[0].finished
    assert runs["sized"].sizing[0].trials
    assert Path("runs/gated/gate.md").exists()
