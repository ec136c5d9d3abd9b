import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from harness.results.folder import save_results
from tests.harness.gate.speeds import STEADY, cells, side

ROOT = Path(__file__).parents[2]
ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
NASTY = "new $(touch owned) `touch owned`; 'a\" *"


def run_step(folder, step_id, **inputs):
    """As GitHub does: the inputs fill in the step's environment, and bash runs its script."""
    (step,) = (each for each in ACTION["runs"]["steps"] if each.get("id") == step_id)
    inputs = {name: spec.get("default", "") for name, spec in ACTION["inputs"].items()} | inputs
    filled = {f"${{{{ inputs.{name} }}}}": value for name, value in inputs.items()}
    program = folder / "tokendyno/bin/tokendyno"
    program.parent.mkdir(parents=True, exist_ok=True)
    program.write_text(f'#!/bin/sh\nPYTHONPATH="{ROOT}" "{sys.executable}" -P -m tokendyno "$@"\n')
    program.chmod(0o755)
    environment = os.environ | {name: filled[value] for name, value in step["env"].items()}
    files = {"GITHUB_OUTPUT": "output", "GITHUB_STEP_SUMMARY": "summary", "RUNNER_TEMP": ""}
    environment |= {name: str(folder / file) for name, file in files.items()}
    command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_action_fails_a_slower_candidate_and_takes_its_inputs_as_data(tmp_path):
    for name, scale in (("old", 1), (NASTY, 0.8)):
        (tmp_path / name).mkdir()
        save_results(tmp_path / name, side(cells(STEADY, scale)).results)
    more = "--markdown 'my $(touch owned).md'\n--margin 10%"
    ended = run_step(tmp_path, "gate", baseline="old", candidate=NASTY, args=more)

    assert ended.returncode == 1, ended.stderr
    assert (tmp_path / "output").read_text() == "exit-code=1\n"
    assert "The margin is 10%" in (tmp_path / "summary").read_text()
    assert (tmp_path / "my $(touch owned).md").exists() and not (tmp_path / "owned").exists()
    assert (tmp_path / "runs/gate/junit.xml").exists()


@pytest.mark.parametrize("mistake", [{"args": "--tag note=it's"}, {"args": "a\\"}, {"upload": "a"}])
def test_a_mistake_in_the_inputs_is_bad_input_and_no_regression(tmp_path, mistake):
    ended = run_step(tmp_path, "gate", baseline="old", candidate="new", **mistake)
    assert (ended.returncode, (tmp_path / "output").read_text()) == (2, "exit-code=2\n")
    assert ended.stderr.startswith(f"::error::{next(iter(mistake))} ")


def test_prompts_and_logs_are_uploaded_only_on_request_and_names_do_not_collide(tmp_path):
    public = {"results.json", "plan.toml", "junit.xml", "charts/a.svg"}
    private = {"workloads/a.jsonl.gz", "engines/a.log", "cells/a/header.json", "mine.jsonl"}
    for name in public | private:
        (tmp_path / "runs/gate" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "runs/gate" / name).touch()

    def uploaded(**inputs):
        assert run_step(tmp_path, "artifact", **inputs).returncode == 0
        outputs = dict(line.split("=", 1) for line in (tmp_path / "output").read_text().split())
        folder = tmp_path / outputs["path"]
        return outputs["name"], {str(p.relative_to(folder)) for p in folder.rglob("*.*")}

    (first, kept), (second, everything) = uploaded(), uploaded(upload="all")
    assert (kept, everything) == (public, public | private)
    assert first != second and uploaded(**{"artifact-name": "mine"})[0] == "mine"


def test_no_expression_is_pasted_into_a_script():
    scripts = [step["run"] for step in ACTION["runs"]["steps"] if "run" in step]
    assert scripts and not any("${{" in script for script in scripts)
