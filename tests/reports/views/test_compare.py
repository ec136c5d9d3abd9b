"""Runs side by side, and the result files of `vllm bench serve`."""

import json
from pathlib import Path

import pytest
from msgspec.structs import replace

from harness.results.findings import Verdict
from harness.results.folder import ResultsError, save_results
from reports.formats import read_run
from reports.render import terminal, vllm_result
from reports.views.compare import comparison_document, merged, run_names
from tests.reports.samples import INVALID, cell, engine, repeats, results, steady
from tokendyno.cli import main

VLLM_RESULT = Path(__file__).parents[1] / "vllm_result.json"


def shown(allowed=(), **runs):
    lines = terminal.render(comparison_document(runs, allowed)).splitlines()
    return "\n".join(" ".join(line.split()) for line in lines)


def test_workloads_that_differ_only_in_their_body_each_meet_their_namesake():
    def run(**hashes):
        found = results([replace(cell("a", 8, 100), workload=name) for name in hashes])
        workloads = (replace(each, hash=hashes[each.name]) for each in found.workloads)
        return replace(found, workloads=tuple(workloads))

    runs = {"old": run(greedy="1", sampled="1", chat="2"), "new": run(greedy="1", talk="2")}
    assert [c.workload for c in merged(runs).cells if c.engine == "new"] == ["greedy", "chat"]


def test_what_differs_is_listed_and_what_does_not_is_left_out():
    tuned = engine("a", version="2.0", command=("serve", "model", "--port", "9", "--seqs=64"))
    text = shown(
        allowed=["hardware"],
        before=results(steady("a", 8, 100)),
        after=results(steady("a", 8, 150), [tuned], environment={"gpus": ("Other GPU",) * 2}),
    )
    assert "after is fastest: 150 output tok/s at 8 streams, 1.50× before." in text
    for row in (
        "GPU Some GPU 2 × Other GPU",
        "engine version 1.0 2.0",
        "engine --seqs not given 64",
    ):
        assert row in text
    assert "--port" not in text
    assert "torch" not in text


@pytest.mark.parametrize("wrapper", ["", "env PYTHONPATH=old ", "taskset -c 0 "])
def test_the_module_that_python_runs_is_part_of_the_command_and_no_flag(wrapper):
    def started(program, model):
        command = (*program.split(), "-m", model)
        return results([cell("a", 8, 100)], [engine("a", command=command)])

    old, new = f"{wrapper}old/python3 -P -m pkg serve", "new/python3 -P -m pkg serve"
    text = shown(before=started(old, "small"), after=started(new, "large"))
    assert f"engine command {old} {new}" in text
    assert "engine -m small large" in text
    assert "engine -P" not in text


def test_an_engines_handicap_is_told_before_the_answer():
    slow = engine("a", handicaps=("This build lacks AVX.",))
    text = shown(before=results(steady("a", 8, 100), [slow]), after=results(steady("a", 8, 400)))
    assert text.index("a (in before): This build lacks AVX.") < text.index("after is fastest")


def test_each_engine_meets_its_namesake():
    text = shown(
        before=results([cell("a", 8, 100), cell("b", 8, 400)]),
        after=results([cell("a", 8, 200), cell("b", 8, 100)]),
    )
    assert "a on fixed 100 200 2.00" in text
    assert "b on fixed 400 100 0.25" in text


def test_different_work_is_not_compared_silently():
    text = shown(a=results([cell("a", 8, 100)]), b=results([cell("a", 8, 900)], workload_hash="x"))
    assert "the runs did not do the same work" in text
    assert "fastest" not in text


def test_runs_with_no_load_in_common_say_so():
    text = shown(a=results([cell("a", 8, 100)]), b=results([cell("a", 16, 900)]))
    assert "no workload and load in common" in text


def test_runs_are_named_by_as_much_of_their_paths_as_tells_them_apart():
    assert run_names([Path("x/a"), Path("x/b/results.json")]) == ["a", "b"]
    assert run_names([Path("x/run"), Path("y/run")]) == ["x/run", "y/run"]
    assert run_names([Path("x/run"), Path("x/run")]) == ["run (1)", "run (2)"]


def test_a_run_is_compared_with_a_result_of_vllms(tmp_path, capsys):
    save_results(tmp_path, results([cell("a", 8, 100)]))
    with pytest.raises(SystemExit) as stop:
        main(["compare", str(tmp_path), str(VLLM_RESULT)])
    text = " ".join(capsys.readouterr().out.split())
    assert stop.value.code == 0
    assert "vllm_result 400 4.00" in text
    assert "may not have done the same work" in text


def test_a_real_result_of_vllms_is_read(shared):
    (found,) = read_run(shared / "data/results/vllm_benchmark_serving_h100.json").cells
    assert (found.requests_ok, found.rate, found.concurrency) == (200, 3.6, None)
    assert found.output_tokens_per_s == pytest.approx(696.60, abs=0.005)
    assert found.ttft_ms.p50 == pytest.approx(244.09, abs=0.005)


def test_our_export_has_every_key_of_vllms():
    ours = json.loads(vllm_result.render(results([cell("a", 8, 400.0)])))
    theirs = json.loads(VLLM_RESULT.read_text())
    assert ours.keys() >= theirs.keys()
    for key in ("date", "num_prompts", "request_rate", "max_concurrency", "duration"):
        assert ours[key] == theirs[key]


def test_an_export_reads_back_with_its_repeats_and_verdicts(tmp_path):
    run = results([*repeats("a", 8, [100.0, 110.0]), cell("b", None, 50.0, rate=2.0, **INVALID)])
    (tmp_path / "out.json").write_text(vllm_result.render(run))

    def facts(cell):
        figures = (cell.output_tokens_per_s, cell.e2e_ms.p99)
        return cell.engine, cell.concurrency, cell.rate, cell.repeat, cell.verdict, figures

    assert [*map(facts, read_run(tmp_path / "out.json").cells)] == [*map(facts, run.cells)]


def test_a_result_with_many_failures_is_invalid(tmp_path):
    entry = json.loads(VLLM_RESULT.read_text()) | {"completed": 80}
    del entry["failed"]
    (tmp_path / "old.json").write_text(json.dumps([entry], indent=2), encoding="utf-16")
    (found,) = read_run(tmp_path / "old.json").cells
    assert (found.requests_failed, found.verdict) == (20, Verdict.INVALID)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "cut short"),
        (lambda text: text.replace("400.0", '"fast"'), "damaged"),
        (lambda text: text.replace('"completed"', '"done"'), "no 'completed'"),
    ],
)
def test_a_damaged_result_gets_a_clear_message(tmp_path, damage, message):
    (tmp_path / "bad.json").write_text(damage(VLLM_RESULT.read_text()))
    with pytest.raises(ResultsError, match=message):
        read_run(tmp_path / "bad.json")
