"""A plan for production gives the same server whatever load it is later put under."""

import subprocess
import sys

import pytest

from harness.engines.engine import whole_command
from harness.paths import private
from harness.plan.production import for_production
from harness.plan.reading import make_plan
from harness.plan.schedule import make_schedule
from harness.plan.tables import plan_text
from harness.size.options import sizing_schedule
from reports.views.bench.setup import shell_line
from tokendyno_errors import UsageError

ENGINES = ["ref", "vllm", "sglang", "llamacpp", "ollama"]
LOAD = {"model": "synthetic:qwen3-0.6b", "input_len": 16, "output_len": 8, "concurrency": 8}


def deployed(**flags):
    tried = make_schedule(make_plan(flags=LOAD | {"engines": ENGINES} | flags))
    return for_production(tried.plan, tried.steps)


def commands(schedule):
    return {each.label: whole_command(each, schedule.limits_of(each)) for each in schedule.engines}


def test_another_command_with_another_load_starts_the_same_servers(tmp_path):
    first, file = deployed(), tmp_path / "tuned.toml"
    file.write_text(plan_text(first.plan, tmp_path))
    sized = make_plan(file, {"rate": 100, "slo": "ttft.p99=1s", "endpoint": "messages"})
    benched = make_plan(file, {"workloads": ["shared-prefix"], "concurrency": 64})
    assert commands(sizing_schedule(sized, check=False)) == commands(first)
    assert commands(make_schedule(benched)) == commands(first)
    llamacpp = " ".join(commands(first)["llamacpp"])
    assert "--parallel 8 --ctx-size 32768" in llamacpp and "faithful" in llamacpp


@pytest.mark.parametrize(
    ("flags", "context"), [({}, 4096), ({"context": 1024}, 1024), ({"input_len": 5000}, 8192)]
)
def test_the_context_is_fit_for_production_and_holds_the_workload(flags, context):
    assert deployed(engines=["ref"], **flags).plan.production.context == context


def test_a_later_request_that_outgrows_the_context_is_refused_unless_it_is_raised(tmp_path):
    file = tmp_path / "tuned.toml"
    file.write_text(plan_text(deployed(engines=["ref"], context=1024).plan, tmp_path))
    with pytest.raises(UsageError, match="1,024"):
        make_schedule(make_plan(file, {"input_len": 1500}))
    raised = make_schedule(make_plan(file, {"input_len": 1500, "context": 2048}))
    assert raised.limits.context == 2048


def test_a_pinned_accepted_length_cannot_be_deployed():
    with pytest.raises(UsageError, match="cannot be deployed"):
        deployed(engines=["ref --speculative ngram"], accept_length=2)


def test_a_shell_gives_the_printed_variables_their_measured_values(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KEY", "a key")
    show = "import os; print(*(os.environ[name] for name in 'ABC'), sep='|')"
    command = "env", f"A={tmp_path}/a b", "B=x${KEY}", "C=$(echo ran)", sys.executable, "-c", show
    line = shell_line([private(word) for word in command])
    shown = subprocess.run(line, shell=True, capture_output=True, text=True, check=True).stdout
    assert shown.strip() == f"{tmp_path}/a b|xa key|$(echo ran)"
