"""--quant, and when a plan measures fidelity."""

import pytest

from harness.plan.preview import preview
from harness.plan.reading import make_plan
from harness.plan.schedule import make_schedule
from harness.plan.schema import PlanError
from harness.plan.tables import plan_text

SMALL = {"model": "synthetic:tiny", "input_len": 8, "output_len": 8, "concurrency": 2}


def scheduled(engines, **flags):
    return make_schedule(make_plan(flags=SMALL | {"engines": engines} | flags))


def labels(schedule):
    return [engine.label for engine in schedule.engines]


def test_each_engine_gets_the_variants_that_it_can_take_and_the_rest_are_named():
    engines = ["vllm", "llamacpp", "prod=http://127.0.0.1:1"]
    schedule = scheduled(engines, quant=["FP8, KV:q4_0", "fp8+kv-fp8,fp8"])
    commands = {engine.label: " ".join(engine.command) for engine in preview(schedule).engines}
    assert list(commands) == [
        *("vllm", "vllm fp8", "vllm fp8+kv-fp8"),
        *("llamacpp", "llamacpp kv-q4_0", "prod"),
    ]
    assert commands["vllm fp8+kv-fp8"].endswith("--quantization fp8 --kv-cache-dtype fp8")
    assert commands["llamacpp kv-q4_0"].endswith("--cache-type-k q4_0 --cache-type-v q4_0")
    assert schedule.notes[:3] == (
        "vllm has no variant for kv-q4_0: it has no such format.",
        "llamacpp has no variant for fp8, fp8+kv-fp8: it has no such format.",
        "prod has no variant for fp8, kv-q4_0, fp8+kv-fp8: it is a running server.",
    )


def test_what_is_quantised_already_is_not_quantised_again():
    schedule = scheduled(["awq=vllm -q awq"], quant="fp8,kv-fp8")
    assert labels(schedule) == ["awq", "awq kv-fp8"]
    assert "awq has no variant for fp8: its weights are awq already." in schedule.notes


def test_a_missing_quantiser_costs_only_its_variants(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    schedule = scheduled(["llamacpp"], quant="Q5_1")
    assert labels(schedule) == ["llamacpp"] and not schedule.measures_fidelity
    assert "llama-quantize, which comes with llama.cpp, is not on PATH" in schedule.notes[0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"quant": "Q4_KM"}, "no scheme 'Q4_KM'.*Q4_K_M"),
        ({"quant": "Q8_0+fp8"}, "Put a comma"),
        ({"quant": "fp8", "reference": "vllm fp9"}, "Did you mean 'vllm fp8'"),
    ],
)
def test_a_mistake_is_named(flags, message):
    with pytest.raises(PlanError, match=message):
        scheduled(["vllm"], **flags)


def test_a_variant_takes_its_engines_workloads_and_a_stored_plan_reads_back(tmp_path):
    (tmp_path / "plan.toml").write_text(
        'engines = ["vllm", "ref"]\n[[workloads]]\nname = "chat"\nengines = ["vllm"]'
    )
    plan = make_plan(tmp_path / "plan.toml", {"quant": "fp8,kv-fp8"})
    assert plan.workloads[0].engines == ("vllm", "vllm fp8", "vllm kv-fp8")
    (tmp_path / "plan.toml").write_text(plan_text(plan, tmp_path))
    assert make_plan(tmp_path / "plan.toml") == plan


@pytest.mark.parametrize(
    ("engines", "flags", "measured"),
    [
        (["ref", "llamacpp"], {}, False),
        (["ref", "llamacpp"], {"fidelity": True}, True),
        (["ref", "llamacpp"], {"reference": "ref"}, True),
        (["ref", "llamacpp -ctk q8_0"], {}, True),
        (["ref", "half=ref --dtype bfloat16"], {}, True),
        (["ref", "half=ref --dtype bfloat16 --random-weights"], {}, False),
        (["vllm"], {"quant": "fp8"}, True),
        (["vllm"], {"quant": "fp8", "fidelity": False, "reference": "vllm"}, False),
    ],
)
def test_fidelity_is_measured_where_precisions_differ_and_has_room(engines, flags, measured):
    schedule = scheduled(engines, **flags)
    assert schedule.measures_fidelity is measured
    assert schedule.limits.context == (768 if measured else 16)
