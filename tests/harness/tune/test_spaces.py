"""The flags that each kind of engine offers to `tune`."""

from types import SimpleNamespace

import pytest

from harness.budget import Budget
from harness.engines.engine import whole_command
from harness.run.destination import Invocation
from harness.tune.options import precision_with, tuned_plan, with_setting
from harness.tune.run import plan_tuner
from tests.tokendyno.manual import COMMANDS
from tokendyno_errors import UsageError

LOAD = {"model": "synthetic:tiny", "input_len": 8, "output_len": 8, "concurrency": [2, 8]}


def tuner_of(engine, max_kl=None, **flags):
    asked = Invocation(None, LOAD | {"engines": [engine]} | flags)
    return plan_tuner(asked, Budget(60), None, max_kl)


def choices(engine, **flags):
    (search,) = tuner_of(engine, **flags).searches.values()
    return [choice for each in search.space.dimensions for choice in each.choices if choice]


def names(engine, **flags):
    return {choice[0] for choice in choices(engine, **flags)}


@pytest.mark.parametrize("kind", ["ref", "vllm", "llamacpp", "ollama", "sglang"])
def test_each_choice_reaches_the_command_line_once(kind, monkeypatch):
    monkeypatch.setattr("harness.engines.adapters.llamacpp.output_of", lambda *words, env: "")
    schedule = tuner_of(kind).schedule
    offered = choices(kind)
    assert len(offered) >= 4
    for choice in offered:
        command = whole_command(with_setting(schedule.engines[0], (choice,), "x"), schedule.limits)
        assert " ".join(choice) in " ".join(command)
        assert [word.partition("=")[0] for word in command].count(choice[0].partition("=")[0]) == 1


def test_the_reference_engine_takes_every_flag_that_it_offers_on_a_gpu(monkeypatch):
    gpu = SimpleNamespace(lacks_bfloat16=False)
    monkeypatch.setattr("harness.engines.spec.gpus", lambda environment: [gpu])
    offered = choices("ref", max_kl=0.1)
    assert ("--block-size", "32") in offered
    for choice in offered:
        assert COMMANDS["serve"].make_context("serve", ["model", *choice]).params


def test_the_users_own_flags_stay_fixed():
    assert {"--max-num-seqs", "--policy", "--no-chunked-prefill"} <= names("ref")
    assert names("ref --policy=fair --chunked-prefill", slots=4) == {"--max-num-batched-tokens"}


def test_a_closed_loop_tries_no_batch_larger_than_its_streams():
    def batches(**flags):
        return [choice[1] for choice in choices("ref", **flags) if choice[0] == "--max-num-seqs"]

    assert batches() == ["2", "4"]
    assert len(batches(concurrency=None, rate=1)) == 3


def test_precision_is_searched_only_under_max_kl():
    lossy = {"--quantization", "--kv-cache-dtype"}
    assert names("ref", max_kl=0.01) - names("ref") == lossy
    assert names("ref", max_kl=0.01, quant="kv-fp8") & lossy == {"--kv-cache-dtype"}
    assert names("ref --kv-cache-dtype fp8", max_kl=0.01) & lossy == {"--quantization"}


def test_a_grids_value_that_no_engine_takes_costs_only_its_own_trial():
    schedule = tuner_of({"kind": "ref", "grid": {"dtype": ["float16", "float7"]}}).schedule
    found = [
        precision_with(schedule, *schedule.engines, (("--dtype", d),))
        for d in ("float16", "float7")
    ]
    assert (found[0].dtype, found[1]) == ("float16", None)


def test_a_tuned_plan_can_be_tuned_again():
    plan = tuner_of("ref", engines=["ref", "ref-tuned=ref --policy sjf"]).schedule.plan
    again = tuned_plan(plan, dict.fromkeys(("ref", "ref-tuned"), ((), (("--no-overlap",),))))
    assert len({engine.label for engine in again.engines}) == 4


def test_a_grid_replaces_the_space_however_large_it_is():
    grid = {f"flag_{index}": list(range(10)) for index in range(6)}
    (search,) = tuner_of({"kind": "ref", "grid": grid}).searches.values()
    assert search.space.size == 10**6


@pytest.mark.parametrize(
    ("engine", "flags", "cause"),
    [
        ("http://127.0.0.1:1", {}, "is a running server"),
        ({"command": "server {port}"}, {}, "List the flags to try"),
        ({"kind": "ref", "grid": {"overlap": [False]}}, {}, "List the flags to try"),
        ("ref", {"workloads": ["fixed", "chat"]}, "one workload"),
        ("ref", {"max_kl": -1.0}, "above 0"),
    ],
)
def test_what_cannot_be_tuned_is_refused(engine, flags, cause):
    with pytest.raises(UsageError, match=cause):
        tuner_of(engine, **flags)
