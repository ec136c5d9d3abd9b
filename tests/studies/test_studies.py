"""The studies' plans, their pages, and publishing a run."""

import json
import os
import random
import subprocess
import sys

import pytest
from msgspec.structs import replace

from harness import CHECKOUT
from harness.models.architecture import Architecture
from harness.plan.reading import make_plan
from harness.plan.tables import plan_text
from harness.results.folder import load_results, save_results
from reports.render import markdown
from reports.views.bench import columns
from studies.__main__ import publish_run
from studies.pages import CLOSE, OPEN, STUDIES, study_document
from studies.publishing import SEAL, check_unchanged
from tests.reports.samples import INVALID, cell, engine, observed, results, tenant
from tokendyno_errors import UsageError

COMMIT = "0123456789ab"
MEASURED = {"versions": {"commit": COMMIT}}
PUBLISHED = sorted((CHECKOUT / "docs/results").iterdir())


def made_up_run(study, cpu=False, speeds=None, environment=MEASURED, **fields):
    """A cell for everything that the study's plan would measure."""
    plan = make_plan(study.plan(cpu))
    classes = (tenant("tiny", 10), tenant("huge", 700))
    cells = [
        cell(
            label,
            load,
            (speeds or {}).get(label, 100.0),
            workload=workload.spec.title,
            classes=classes,
            **observed(load, 100) | fields,
        )
        for workload in plan.workloads
        for load in workload.concurrency
        for label in workload.engines or [planned.label for planned in plan.engines]
    ]
    return results(cells, environment={"model": plan.model} | environment)


def page_text(study, run):
    return markdown.render(study_document(study, run))


@pytest.fixture
def run_folder(tmp_path, undrawn):
    folder = tmp_path / "run"
    (folder / "cells").mkdir(parents=True)
    save_results(folder, made_up_run(STUDIES["static-batching"]))
    return folder


@pytest.mark.parametrize("cpu", [False, True])
@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_a_page_has_a_figure_for_everything_that_its_plan_measures(study, cpu):
    run = made_up_run(study, cpu)
    tables = [line for line in page_text(study, run).splitlines() if line.startswith("|")]
    assert not any("| – |" in line for line in tables)
    labels = {found.engine for found in run.cells}
    assert len(labels) == 1 or all(label in "".join(tables) for label in labels)


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_a_page_of_invalid_cells_says_so(study):
    assert "are invalid (✗)" in page_text(study, made_up_run(study, **INVALID))


def test_the_gain_over_static_batching_is_split_in_two():
    study = STUDIES["static-batching"]
    run = made_up_run(study, speeds={"static": 100, "continuous": 400, "paged": 800})
    gains = "4.00 undecided | 2.00 undecided | 8.00 undecided"  # From one repeat.
    assert f"| cap 32 | 100 | 400 | 800 | {gains} |" in page_text(study, run)


def test_even_routing_matches_a_simulation():
    rng = random.Random(0)
    steps = [{e for _ in range(16) for e in rng.sample(range(128), 8)} for _ in range(500)]
    even = Architecture(attentions=(), experts=128, experts_per_token=8).experts_touched(16)
    assert even == pytest.approx(sum(map(len, steps)) / 500, rel=0.01)


def test_an_answer_survives_regeneration(run_folder, tmp_path):
    page = tmp_path / "docs/studies/static-batching.md"
    publish_run(run_folder, "static-batching", tmp_path / "docs")
    page.write_text(page.read_text().replace(OPEN, OPEN + "\nMostly **scheduling**.\n\nTwice."))
    later = MEASURED | {"started": "2027-01-01T00:00:00+00:00"}
    again = made_up_run(STUDIES["static-batching"], speeds={"paged": 777.0}, environment=later)
    save_results(run_folder, again)
    publish_run(run_folder, "static-batching", tmp_path / "docs")
    assert f"{OPEN}\nMostly **scheduling**.\n\nTwice.\n{CLOSE}" in page.read_text()
    assert "| 777 |" in page.read_text()
    assert (page.parent / "static-batching/speed.svg").exists()


def test_a_page_without_its_marks_is_not_overwritten(run_folder, tmp_path):
    page = tmp_path / "docs/studies/static-batching.md"
    page.parent.mkdir(parents=True)
    page.write_text("Mine.")
    with pytest.raises(UsageError, match="would be lost"):
        publish_run(run_folder, "static-batching", tmp_path / "docs")
    assert page.read_text() == "Mine."


def test_a_published_run_has_no_raw_records_and_no_machine_paths(run_folder, tmp_path):
    command = ("/srv/me/venv/bin/python", "serve", "--model=/srv/me/a.gguf", "org/name")
    run = results(
        [cell("a", 8, 100.0, folder="cells/a")],
        [engine("a", command=command, url="http://127.0.0.1:1/v1/x", error="See /srv/me/a.log")],
        environment={"command": ("tokendyno", "bench", "--out", "/srv/me/run", "--repeats", "1")},
    )
    save_results(run_folder, replace(run, notes=("POST /v1/completions gave 5 tok/s.",)))
    publish_run(run_folder, "any", tmp_path / "docs", COMMIT)
    folder = tmp_path / "docs/results/any"
    assert {path.name for path in folder.iterdir()} == {"results.json", "report.md", "charts", SEAL}
    assert "/srv" not in (folder / "results.json").read_text() + (folder / "report.md").read_text()
    published = load_results(folder)
    (record,) = published.environment.engines
    assert record.command == ("python", "serve", "--model=a.gguf", "org/name")
    assert (record.url, published.notes) == (
        "http://127.0.0.1:1/v1/x",
        ("POST /v1/completions gave 5 tok/s.",),
    )
    assert published.environment.command == ("tokendyno", "bench", "--repeats", "1")


@pytest.fixture
def published(run_folder, tmp_path):
    save_results(run_folder, results([cell("a", 8, 100.123456789)], environment=MEASURED))
    (run_folder / "plan.toml").write_text("repeats = 1")
    publish_run(run_folder, "any", tmp_path)
    return tmp_path / "results/any"


def test_publishing_a_published_run_again_only_redraws_it(published, tmp_path):
    stored = {name: (published / name).read_bytes() for name in ("results.json", SEAL)}
    assert json.loads(stored[SEAL])["commit"] == COMMIT
    (published / "report.md").unlink()
    publish_run(published, "any", tmp_path)
    assert {name: (published / name).read_bytes() for name in stored} == stored
    assert "a gives 100 output tok/s" in (published / "report.md").read_text()


@pytest.mark.parametrize("folder", PUBLISHED, ids=lambda folder: folder.name)
def test_our_published_runs_are_as_they_were_published(folder):
    check_unchanged(folder)


@pytest.mark.parametrize("name", ["results.json", "plan.toml"])
def test_an_edit_to_a_published_run_is_noticed(published, tmp_path, name):
    (published / name).write_text((published / name).read_text().replace("100.123", "101") + " ")
    with pytest.raises(UsageError, match=f"^{name} in .* changed after the run was published"):
        publish_run(published, "any", tmp_path)


def test_an_edited_copy_of_a_run_cannot_replace_it(published, run_folder, tmp_path):
    save_results(run_folder, results([cell("a", 8, 999.0)], environment=MEASURED))
    with pytest.raises(UsageError, match="already published"):
        publish_run(run_folder, "any", tmp_path)
    assert load_results(published).cells[0].output_tokens_per_s == 100.123


@pytest.mark.parametrize(
    ("recorded", "named", "message"),
    [
        (f"{COMMIT}-dirty", COMMIT, "uncommitted changes"),
        (COMMIT, "abcdef0", f"measured commit {COMMIT}"),
        (None, None, "--commit"),
        (None, "HEAD", "--commit"),
    ],
)
def test_a_run_of_unknown_code_is_not_published(run_folder, tmp_path, recorded, named, message):
    versions = {"commit": recorded} if recorded else {}
    save_results(run_folder, results([cell("a", 8, 100.0)], environment={"versions": versions}))
    with pytest.raises(UsageError, match=message):
        publish_run(run_folder, "any", tmp_path / "docs", named)
    assert not (tmp_path / "docs").exists()


@pytest.mark.parametrize("root", ["/another/copy", "../..", str(CHECKOUT)])
def test_a_published_plan_still_finds_its_workload(run_folder, tmp_path, root):
    plan = make_plan(STUDIES["fairness"].plan(cpu=False))
    text = plan_text(plan, run_folder)
    (named,) = [line for line in text.splitlines() if line.startswith("name = ")]
    moved = f"name = {json.dumps(f'{root}/studies/plans/noisy-neighbour.toml')}"
    (run_folder / "plan.toml").write_text(text.replace(named, moved))
    publish_run(run_folder, "any", tmp_path / "docs")
    assert make_plan(tmp_path / "docs/results/any/plan.toml") == plan


@pytest.mark.slow
def test_a_study_runs_and_counts_real_experts(tmp_path):
    flags = ["--cpu", "--out", str(tmp_path), "--concurrency", "1,4", "--output-len", "16"]
    command = [sys.executable, "-m", "studies", "run", "moe", *flags]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, cwd=CHECKOUT, env=one_thread, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    run = load_results(tmp_path)
    assert run.environment.command[:3] == ("tokendyno", "bench", "studies/plans/moe.cpu.toml")
    alone, crowded = (columns.EXPERTS.figure(found) for found in run.cells)
    assert 2 <= alone < crowded <= 8
    assert "experts touched" in (tmp_path / "study.md").read_text()


@pytest.mark.parametrize(
    ("words", "shown"),
    [
        ("studies/plans/moe.toml --out somewhere", "NAME=moe\n"),
        ("studies/plans/moe.cpu.toml --repeats 5", "NAME=moe ARGS='--cpu --repeats 5'\n"),
    ],
)
def test_a_page_gives_the_command_that_repeats_its_run(words, shown):
    run = made_up_run(STUDIES["moe"])
    ran = replace(run.environment, command=("tokendyno", "bench", *words.split()))
    assert f"make study {shown}" in page_text(STUDIES["moe"], replace(run, environment=ran))
