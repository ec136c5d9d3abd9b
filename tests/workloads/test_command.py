import json

import pytest

from tests.workloads.samples import FILES, load, save
from tokendyno.cli import main
from workloads.generate.presets import PRESETS


@pytest.fixture
def run(capsys):
    def run(*words, code=0):
        with pytest.raises(SystemExit) as exit:
            main(["workload", *map(str, words)])
        captured = capsys.readouterr()
        assert (exit.value.code or 0) == code, captured.err
        return captured.err if code else captured.out

    return run


def test_no_argument_lists_every_preset_with_its_purpose(run):
    output = run()
    assert all(name in output and mix.description in output for name, mix in PRESETS.items())


def test_json_is_of_the_file_as_read_with_the_fitted_workload_beside_it(run):
    summary = json.loads(run(FILES / "azure.csv", "context=600", "overflow=drop", "--json"))
    keys = ("requests", "input_tokens", "output_tokens", "duration_s")
    assert [summary[key] for key in keys] == [4, 5630, 500, 10]
    assert [summary["fitted"][key] for key in keys] == [2, 380, 47, 3.75]


@pytest.mark.parametrize("name", [*PRESETS, FILES / "azure.csv", FILES / "prompts.txt"])
def test_histograms_hold_every_request(run, name):
    summary = json.loads(run(name, "--json"))
    for side in ("input_lengths", "output_lengths"):
        assert sum(each["requests"] for each in summary[side]["histogram"]) == summary["requests"]


def test_the_view_has_reuse_and_the_rate_over_time(run):
    lines = [line.split() for line in run(FILES / "mooncake.jsonl").splitlines()]
    assert ["reusable", "prefix", "54.54%"] in lines
    assert ["0:02", "0"] in lines
    assert ["0:03", "1.33"] in [line[:2] for line in lines]


def test_names_from_a_file_stay_text(run, tmp_path):
    output = run(save(tmp_path, "tenant,isl,osl\n[red]a,1,1\n\x1b[31mb,1,1\n"))
    assert "[red]a" in output and "\x1b" not in output


def test_freezing_writes_what_would_be_sent_and_never_over_another_file(run, tmp_path):
    frozen = tmp_path / "frozen.jsonl"
    run("chat", "scale=0.5", "--requests", 5, "--freeze", frozen)
    assert load(frozen).hash == load("chat", 5, scale=0.5).hash
    trace = save(tmp_path, "isl,osl\n1,1\n")
    assert "is not a frozen workload" in run(trace, "--freeze", trace, code=2)
    assert trace.read_text() == "isl,osl\n1,1\n"
