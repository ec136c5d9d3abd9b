import pytest

from tests.workloads.samples import FILES, arrivals, lengths, load, save
from tokendyno_errors import WorkloadError
from workloads.build import build
from workloads.frozen import freeze, thaw
from workloads.generate.prompts import Prompts
from workloads.spec import WorkloadSpec


def test_a_window_starts_at_its_first_request_and_a_speedup_shortens_the_gaps():
    workload = load("azure.csv", window="1.5-10", speedup=3)
    assert (lengths(workload), arrivals(workload)) == ([(1250, 100), (80, 7)], [0, 0.75])
    assert workload.notes == ("The window holds 2 of 4 requests.",)


def test_an_empty_window_says_how_long_the_trace_is():
    with pytest.raises(WorkloadError, match=r"4 requests span 10\.0 seconds"):
        load("azure.csv", window="1m-2m")


def test_a_count_takes_the_earliest_requests_of_an_unsorted_file(tmp_path):
    workload = load(save(tmp_path, "time_s,isl,osl\n9,90,1\n1,10,1\n5,50,1\n"), 2)
    assert (lengths(workload), arrivals(workload)) == ([(10, 1), (50, 1)], [0, 4])


def test_nothing_is_changed_to_fit_unless_the_user_says_how():
    spec = WorkloadSpec(name=str(FILES / "azure.csv"))
    assert build(spec, context=4353).notes == ()
    with pytest.raises(
        WorkloadError, match=r"1 of 4 requests exceed .* needs 4,353.*overflow=clip"
    ):
        build(spec, context=4352)


@pytest.mark.parametrize(
    ("overflow", "expected", "note"),
    [
        ("clip", [(300, 40), (500, 100), (80, 7), (300, 300)], "Clipped 2 of 4"),
        ("drop", [(300, 40), (80, 7)], "Dropped 2 of 4"),
        ("scale", [(41, 6), (172, 14), (11, 1), (551, 49)], "changed 4 of 4"),
    ],
)
def test_each_policy_fits_and_reports_what_it_changed(overflow, expected, note):
    workload = load("azure.csv", context=600, overflow=overflow)
    assert lengths(workload) == expected
    assert note in workload.notes[0]


def test_a_replay_starts_with_the_first_request_that_is_not_dropped(tmp_path):
    trace = save(tmp_path, "time_s,isl,osl\n0,900,1\n60,10,1\n62.5,50,1\n")
    assert arrivals(load(trace, context=100, overflow="drop")) == [0, 2.5]
    assert arrivals(load(trace, 2, context=20, overflow="drop")) == [0, 1]


def test_scaling_the_public_mooncake_trace_keeps_its_reuse(shared):
    path = shared / "data/requests/mooncake_conversation_7000.jsonl"
    workload = load(path, context=4096, overflow="scale")
    assert workload.longest_context <= 4096
    assert workload.reuse_share == pytest.approx(0.3534, abs=0.002)


def test_every_count_is_scaled_by_the_same_factor():
    fitted = {"context": 600, "overflow": "scale"}
    assert lengths(load("azure.csv", 1, **fitted)) == [(41, 6)]
    few, many = load("chat", 4, **fitted), load("chat", 256, **fitted)
    assert few.input_tokens / 4 == pytest.approx(many.input_tokens / 256, rel=0.02)


def test_a_turn_whose_predecessor_is_gone_waits_for_nothing():
    assert [each.after for each in load("bailian.jsonl", window="0.5-").requests] == [None, None]
    requests = load("multi-turn", context=600, overflow="drop").requests
    followers = [(index, each.after) for index, each in enumerate(requests) if each.after]
    assert followers and all(after == index - 1 for index, after in followers)


@pytest.mark.parametrize("name", ["prompts.txt", "sharegpt.json"])
def test_clipping_real_prompts_cuts_their_text(smollm2, name):
    whole = load(name, tokenizer=smollm2, output_len=2)
    clipped = load(name, tokenizer=smollm2, output_len=2, context=10, overflow="clip")
    assert whole.longest_context > 10
    for before, after in zip(whole.requests, clipped.requests, strict=True):
        assert before.own_text.startswith(after.own_text)
        assert len(Prompts(smollm2, 0).ids(after, 0)) == after.input_tokens <= 8


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz"])
@pytest.mark.parametrize("name", ["mix.toml", "bailian.jsonl", "batch.jsonl"])
def test_a_frozen_workload_thaws_to_the_same(tmp_path, name, suffix):
    workload, path = load(name, 7), tmp_path / f"frozen{suffix}"
    freeze(workload, path)
    assert thaw(path) == load(path) == workload


def test_the_first_frozen_format_still_reads_and_hashes_alike():
    assert thaw(FILES / "frozen-1.jsonl").hash == load("bailian.jsonl").hash == "022bbf56337d1b79"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"output_tokens":8', '"output_tokens":9'), "match its hash"),
        (lambda text: "".join(text.splitlines(True)[:-1]), "its 2 requests, of 3"),
        (lambda text: text[:-20], "damaged"),
        (lambda text: text.replace('workload":1', 'workload":2'), "format 2.*Upgrade"),
    ],
)
def test_a_frozen_file_that_changed_is_refused(tmp_path, change, message):
    with pytest.raises(WorkloadError, match=message):
        load(save(tmp_path, change((FILES / "frozen-1.jsonl").read_text()), "frozen.jsonl"))
