import math
from collections import Counter
from statistics import correlation, fmean

import pytest

from tests.workloads.samples import FILES, lengths, load, save
from tokendyno_errors import UsageError, WorkloadError
from workloads.build import build
from workloads.generate.presets import PRESETS
from workloads.spec import WorkloadSpec, parse_spec, parse_window


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("count", [1, 5, 300])
def test_a_preset_gives_exactly_the_count_asked_for(name, count):
    workload = load(name, count)
    assert len(workload.requests) == count
    assert min(min(pair) for pair in lengths(workload)) >= 1


@pytest.mark.parametrize("name", ["mixed", "parallel", "high-variance", "chat", "code"])
def test_four_requests_do_the_same_mean_work_as_256(name):
    few, many = load(name, 4), load(name, 256)
    assert few.input_tokens / 4 == pytest.approx(many.input_tokens / 256, abs=0.6)
    assert few.output_tokens / 4 == pytest.approx(many.output_tokens / 256, abs=0.6)


def test_mixed_is_uniform_with_independent_lengths_and_no_trend():
    workload = load("mixed")
    inputs, outputs = zip(*lengths(workload), strict=True)
    assert (len(inputs), workload.temperature) == (256, 0.6)
    for each in (inputs, outputs):
        assert 100 <= min(each) < 105 and 1019 < max(each) <= 1024
        assert all(abs(fmean(each[at : at + 16]) - 562) < 60 for at in range(0, 256, 16))
    assert abs(correlation(inputs, outputs)) < 0.1


@pytest.mark.parametrize("cap", [32, 128, 512, 1536])
def test_high_variance_is_an_exponential_cut_off_at_the_cap(cap):
    workload = load("high-variance", output_cap=cap)
    inputs, outputs = zip(*lengths(workload), strict=True)
    weights = {length: math.exp(-length / 128) for length in range(1, cap + 1)}
    mean = sum(length * weight for length, weight in weights.items()) / sum(weights.values())
    assert set(inputs) == {512} and max(outputs) <= cap
    assert fmean(outputs) == pytest.approx(mean, rel=0.01)


def test_a_turn_follows_the_last_and_holds_its_prompt_and_answer():
    requests = load("multi-turn", 8).requests
    assert [request.after for request in requests] == [None, 0, 1, 2, None, 4, 5, 6]
    for request in requests:
        if request.after is not None:
            assert 32 <= request.input_tokens - requests[request.after].total_tokens <= 224


def test_even_a_small_noisy_neighbour_has_its_noisy_tenant():
    requests = load("noisy-neighbour", 4).requests
    assert sorted(each.tenant for each in requests) == ["noisy", "quiet-1", "quiet-2", "quiet-3"]


@pytest.mark.parametrize("name", ["shared-prefix", "multi-turn"])
def test_scaling_down_keeps_the_reuse(name):
    whole, small = load(name), load(name, scale=0.125)
    assert small.input_tokens == pytest.approx(whole.input_tokens / 8, rel=0.01)
    assert small.reuse_share == pytest.approx(whole.reuse_share, abs=0.01)
    assert whole.reuse_share > 0.5


def test_fixed_and_ranged_lengths_name_their_workload():
    workload = build(WorkloadSpec(input_len="100-1,024", output_len=16), 3)
    assert workload.name == "100-1024 in / 16 out"
    assert sorted(lengths(workload)) == [(254, 16), (562, 16), (870, 16)]


def test_the_hash_follows_the_work_and_not_the_name():
    def hash_of(text, seed=0):
        return build(parse_spec(text), 8, seed=seed).hash

    assert hash_of("mixed") == hash_of(
        "fixed input_len=100-1024 output_len=100-1024 temperature=0.6"
    )
    others = ["mixed temperature=0", "mixed ignore_eos=false", "mixed scale=0.5", "mixed"]
    assert len({*map(hash_of, others), hash_of("mixed", seed=1)}) == 5


def test_a_users_mix_has_its_weights_tenants_and_priorities():
    workload = load("mix.toml")
    kinds = Counter((each.request_class, each.tenant, each.priority) for each in workload.requests)
    assert kinds == {
        ("support", "acme", None): 18,
        ("support", "globex", None): 18,
        ("summary", "batch", 10): 4,
    }
    assert (workload.temperature, workload.reusable_tokens) == (0.7, 35 * 1024)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("weight", "wieght", r"'wieght' in classes\[0\]. Did you mean 'weight'"),
        ("sigma", "sigm", "Did you mean 'sigma'"),
        ("median", "mean", "takes no mean"),
        ('"20-200"', '"200-20"', "class 1: '200-20' is not a length"),
        ("weight = 9", "weight = 0", r"classes\[0\].weight"),
        ("requests = 40", "requests = ", "not valid TOML.*line 2"),
    ],
)
def test_a_mistake_in_a_mix_is_named(tmp_path, old, new, message):
    path = save(tmp_path, (FILES / "mix.toml").read_text().replace(old, new), "mix.toml")
    with pytest.raises(UsageError, match=message):
        load(path)


def test_settings_follow_a_name_that_may_hold_spaces():
    spec = parse_spec("my trace.csv speedup=2 Output-Cap=32 input_column='Tokens in'")
    assert spec == WorkloadSpec(
        name="my trace.csv", speedup=2, output_cap=32, input_column="Tokens in"
    )
    assert spec.title == "my trace.csv output_cap=32 speedup=2"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mixd", "Did you mean 'mixed'"),
        ("gone.csv", "There is no file gone.csv"),
        ("mixed scael=2", "Did you mean 'scale'"),
        ("mixed scale=0", "Cannot use scale=0"),
        ("mixed scale=nan", "Cannot use scale=nan"),
        ("mixed scale=100000", "over 16,777,216 tokens"),
        ("mixed overflow=cut", "Choose from: refuse, clip, scale, drop"),
        ("mixed input_len=0", "not a length"),
        ("mixed input_len=lots", "128 or as 100-1024"),
        ("mixed window=0-5", "window applies only to a trace"),
        ("mixed turns=all", "turns applies only to"),
    ],
)
def test_a_mistake_in_a_spec_is_named(text, message):
    with pytest.raises(WorkloadError, match=message):
        build(parse_spec(text))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("60-120", (60, 120)),
        ("10-15m", (600, 900)),
        ("30s-1.5m", (30, 90)),
        ("2h-", (7200, math.inf)),
        ("45s", (0, 45)),
    ],
)
def test_windows(text, seconds):
    assert parse_window(text) == seconds
