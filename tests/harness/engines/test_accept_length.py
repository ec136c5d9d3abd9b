"""Pinning the accepted length of speculative decoding."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.engines.adapters.vllm import Vllm
from harness.engines.flags import Flags
from harness.engines.limits import Limits
from harness.engines.spec import EngineSpec, adapter_for, check_specs, parse_spec
from harness.load.target import Target
from harness.results.engines import EngineRecord
from harness.results.metrics import Metrics
from harness.results.telemetry import ServerUse
from harness.verdict.rules.replies import pinned_acceptance
from tests.harness.engines.fakes import workload
from tokendyno_errors import SpecError

LIMITS = Limits(model="synthetic:tiny", accept_length=2.5)
NGRAM = {"method": "ngram_gpu", "num_speculative_tokens": 3}
PINNED = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}


def launch(text):
    return adapter_for(parse_spec(text), LIMITS).launch(Path("weights"), 8000)


def test_only_engines_that_speculate_are_pinned():
    assert Flags(launch("ref --speculative ngram").command).value("--accept-length") == "2.5"
    assert "--no-adaptive-drafts" in launch("ref --speculative ngram").command
    assert "--no-adaptive-drafts" not in launch("ref --speculative ngram --adaptive-drafts").command
    assert launch("sglang --speculative-algorithm NGRAM").env["SGLANG_SIMULATE_ACC_LEN"] == "2.5"
    for text in ("ref", "ref --speculative off", "vllm", "sglang --speculative-algorithm NONE"):
        found = launch(text)
        assert "accept" not in " ".join(found.command) and "SIMULATE" not in str(found.env)
    check_specs([parse_spec("llamacpp")], LIMITS, installed=False)


@pytest.mark.parametrize(
    ("flags", "config"),
    [
        (f"--speculative-config '{json.dumps(NGRAM)}'", NGRAM),
        (f"-sc='{json.dumps(NGRAM)}'", NGRAM),
        ("--speculative-config.method ngram_gpu -sc.num-speculative-tokens=3", NGRAM),
        ("--spec-method ngram_gpu --spec-tokens 3", {}),
    ],
)
def test_vllm_gets_one_config_however_the_user_spelled_it(flags, config):
    command = launch(f"vllm {flags}").command
    assert sum(word.startswith(("--speculative", "-sc")) for word in command) == 1
    assert json.loads(Flags(command).value("--speculative-config")) == config | PINNED


def test_pinned_ngram_on_vllm_gets_text_that_always_has_a_draft():
    def defaults(method, length):
        record = EngineRecord(label="vllm", kind="vllm", accept_length=length)
        spec = parse_spec(f"vllm --spec-method {method}")
        engine = SimpleNamespace(record=record, spec=spec, note=lambda text: None)
        return Vllm.adapt(engine, workload(), Target(url="", model="")).defaults

    assert len(defaults("ngram_gpu", 2.5)["allowed_token_ids"]) == 1
    assert defaults("ngram_gpu", None) == defaults("eagle3", 2.5) == {}


@pytest.mark.parametrize(
    "spec",
    [
        parse_spec("ref --speculative ngram --accept-length 2"),
        parse_spec("vllm -sc.method ngram -sc.synthetic_acceptance_length 2"),
        parse_spec("vllm -sc.method ngram -sc.synthetic_acceptance_rates [0.75,0.25]"),
        EngineSpec(
            kind="sglang",
            flags=("--speculative-algorithm", "NGRAM"),
            env={"SGLANG_SIMULATE_ACC_LEN": "2"},
        ),
    ],
)
def test_a_length_in_the_engines_own_settings_is_known_and_wins(spec):
    for limits in (LIMITS, Limits(model=LIMITS.model)):
        assert adapter_for(spec, limits).accept_length == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("llamacpp --spec-type ngram-simple", "llamacpp cannot pin"),
        ("http://127.0.0.1:9", "cannot tell whether"),
        ("vllm --spec-method ngram --spec-tokens 1", "at most 2 tokens"),
        ("sglang --speculative-algorithm NGRAM --speculative-num-draft-tokens 2", "at most 2"),
        ("sglang --speculative-algorithm EAGLE3 --speculative-num-steps 1", "at most 2"),
    ],
)
def test_an_engine_that_cannot_be_pinned_stops_the_run(text, cause):
    specs = [parse_spec("ref --speculative ngram"), parse_spec(text)]
    with pytest.raises(SpecError, match=cause):
        check_specs(specs, LIMITS, installed=False)


@pytest.mark.parametrize(
    ("accepted", "per_step", "code"),
    [
        (600, 2.5, "pinned_acceptance"),
        (60, 2.5, "accept_length_missed"),  # It drafted in few steps, and its mean hides that.
        (None, 2.45, "pinned_acceptance"),
        (None, 1.3, "accept_length_missed"),
    ],
)
def test_a_pinned_cell_says_so_and_is_suspect_if_its_steps_were_shorter(accepted, per_step, code):
    metrics = Metrics(requests_ok=4, output_tokens=1004, tokens_per_step=per_step)
    finding = pinned_acceptance(2.5, metrics, ServerUse(accepted_tokens=accepted))
    assert finding.code == code and "not the model's" in finding.message
