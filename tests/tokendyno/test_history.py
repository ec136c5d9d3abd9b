import csv
import io
import json
import random
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

import tokendyno
from harness.results.findings import Verdict
from harness.results.folder import save_results
from tests.harness.gate.speeds import STEADY, cells, side

FORMAT_1 = Path(__file__).parent / "format-1"


def store(day, scale=1.0, tag=None, taken=None, **environment):
    """The folders' names are in another order than their runs."""
    folder = Path("runs", f"{day * 7 % 13:02}-{day}")
    folder.mkdir(parents=True)
    taken = taken or cells(STEADY, scale * random.Random(day).gauss(1, 0.015))
    results = side(taken, **{"cpu": "Xeon"} | environment).results
    dated = replace(results.environment, started=f"2026-01-{day:02}T00:00:00+00:00")
    save_results(folder, replace(results, environment=dated, tags={"commit": tag or f"c{day}"}))
    return folder.name


def twelve_runs(**last_five):
    return [store(day, **({"scale": 0.85} | last_five if day > 7 else {})) for day in range(1, 13)]


def test_of_twelve_runs_it_names_the_eighth_and_no_other(cli):
    names = twelve_runs()
    (change,) = json.loads(cli("history", "runs", "--json").out)["changes"]
    assert (change["run"], change["tags"]) == (names[7], {"commit": "c8"})
    assert (change["metric"], change["engine"]) == ("output_tokens_per_s", "e")
    assert -0.2 < change["change"]["low"] < -0.15 < change["change"]["high"] < -0.1
    assert f"Figures got worse at {names[7]} (commit=c8)." in cli("history", "runs").out
    assert [each.run for each in tokendyno.history("runs").runs] == names


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cpu": "EPYC"}, "hardware (CPU) from Xeon to EPYC"),
        ({"taken": cells(STEADY, 0.5, workload_hash="other")}, "other requests at w · 8 streams"),
    ],
)
def test_new_conditions_are_a_break_and_no_regression(cli, change, words):
    names = twelve_runs(**change)
    found = tokendyno.history("runs")
    assert not found.changes and not found.drifts
    assert [(each.run, each.differences) for each in found.breaks] == [(names[7], (words,))]


def test_the_exit_code_says_what_the_newest_run_showed(cli):
    for day in range(1, 10):
        store(day)
    ended = []
    for day, scale in enumerate((0.2, 0.2, 0.2, 1), 10):
        store(day, scale)
        ended.append(cli("history", "runs"))
    assert [each.code for each in ended] == [3, 1, 0, 0]
    assert "Suspected: figures got worse at 05-10" in ended[0].out
    assert all("Figures got worse at 05-10" in each.out for each in ended[1:])
    assert "Suspected: figures got better" in " ".join(ended[3].out.split())


def test_two_models_that_take_turns_each_have_their_own_series(cli):
    for day in range(1, 13):
        store(day, 1 + day % 2, model=f"m{day % 2}")
    found = tokendyno.history("runs")
    assert [len(each.runs) for each in found.series] == [6, 6] and not found.changes
    assert [each.differences for each in found.breaks] == [("model from m1 to m0",)]


def test_runs_that_cannot_be_used_are_named_and_skipped(cli):
    names = twelve_runs()
    Path("runs", names[0], "results.json").write_text('{"format": 1, "cells": [')
    invalid = store(13, taken=cells(STEADY, 0.1, verdict=Verdict.INVALID))
    shutil.copytree(Path("runs", names[11]), "runs/z/copy")
    ended = cli("history", "runs", "--json")
    found = json.loads(ended.out)
    assert {each["run"] for each in found["skipped"]} == {names[0], invalid, "z/copy"}
    assert (ended.code, [each["run"] for each in found["changes"]]) == (3, [names[7]])
    assert f"{names[0]} was skipped" in cli("history", "runs").out


@pytest.mark.parametrize("valid_cells", [0, 1])
def test_a_newest_run_with_invalid_cells_is_no_all_clear(cli, valid_cells):
    for day in range(1, 10):
        store(day)
    invalid = cells(STEADY, 0.1, verdict=Verdict.INVALID)[valid_cells:]
    name = store(10, taken=[*cells(STEADY, 1.0)[:valid_cells], *invalid])
    ended = cli("history", "runs")
    assert ended.code == 3 and f"The newest run, {name}, has invalid" in ended.out
    assert "No change was found" not in ended.out
    store(11)
    assert cli("history", "runs").code == 0


def test_a_run_of_the_first_release_is_read(cli):
    assert "cannot be judged yet" in cli("history", FORMAT_1).out


def test_every_format_has_the_change_and_keeps_tags_as_text(cli):
    twelve_runs(tag="=<b>|$x$\x1b[31m")
    assert cli("history", "runs", "--output", "out/h.md").code == 0
    (chart,) = Path("out/h-charts").iterdir()
    assert chart.name in Path("out/h.md").read_text() and "&lt;b&gt;|$x$" in chart.read_text()
    page = cli("history", "runs", "--format", "html").out
    assert "<svg" in page and "=<b>" not in page and "\x1b" not in page
    rows = list(csv.DictReader(io.StringIO(cli("history", "runs", "--format", "csv").out)))
    assert [bool(row["change.value"]) for row in rows] == [at == 7 for at in range(12)]
    assert rows[7]["tag.commit"].startswith("'=")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nowhere"], "There is no folder nowhere"),
        (["empty"], "There is no run to read under empty"),
        (["runs", "--metric", "tfft.p99"], "Did you mean 'ttft.p99'"),
        (["runs", "--metric", "goodput_per_s"], "has measured goodput_per_s"),
    ],
)
def test_a_mistake_gets_one_message(cli, words, message):
    store(1)
    Path("empty").mkdir()
    ended = cli("history", *words)
    assert ended.code == 2 and message in ended.err
