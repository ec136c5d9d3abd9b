import gzip
import json
import tracemalloc

import pytest
from msgspec.structs import replace

from harness.profiling.trace_summary import summarise_trace
from reports.views.trace import overview
from tests.harness.profiling.traces import STEP, span, write
from tokendyno_errors import ProfileError
from workloads import json_stream


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def test_overlap_counts_once_and_for_the_kernel_that_began_first(path):
    summary = summarise_trace(write(path))
    assert (summary.kernel_count, summary.kernel_time_us) == (3, 55)
    assert (summary.busy_us, summary.span_us) == (60, 100)
    assert summary.class_time_us == {"matmul": 30, "norm": 10, "sampling": 10, "copy": 10}
    assert (summary.graph_share, summary.tensor_core_share) == (45 / 55, 30 / 55)
    assert not summary.flash_attention
    assert [(gap.at_us, gap.time_us, gap.after, gap.before) for gap in summary.gaps] == [
        (60, 30, "add_rms_norm_kernel", "sample_final_kernel"),
        (10, 10, "Memcpy HtoD (Pinned -> Device)", "nvjet_sm90_tst_64x8"),
    ]


def test_a_gap_follows_the_kernel_that_ended_last(path):
    events = [span("kernel", *each) for each in [("a", 0, 50), ("b", 10, 5), ("c", 70, 1)]]
    (gap,) = summarise_trace(write(path, events)).gaps
    assert (gap.after, gap.time_us) == ("a", 20)


def steady(count=100, **details):
    return [span("kernel", "gemm", 100 * index, 90, **details) for index in range(count)]


@pytest.mark.parametrize("count", [3, 150])
@pytest.mark.parametrize(
    "times",
    [
        {"ts": 0, "dur": 0},
        {"ts": 0, "dur": 90},
        {"ts": -5, "dur": 90},
        {"ts": 0, "dur": 1e12 + 500},
        {"dur": 2**64 / 1000},
        {"dur": -3},
    ],
    ids=str,
)
def test_an_event_that_cannot_have_happened_is_set_aside_and_counted(path, times, count):
    expected = summarise_trace(write(path, steady()))
    impossible = [span("kernel", "lost", 500, 90) | times] * count
    assert (expected.span_us, expected.busy_us) == (9990, 9000)
    found = summarise_trace(write(path, impossible + steady()))
    assert found == replace(expected, damaged_events=count)


@pytest.mark.parametrize("times", [{"ts": 2**64 / 1000}, {"ts": 3e11}, {"dur": 2**32 / 1000}])
def test_so_is_one_far_from_the_rest_or_one_that_outlasts_its_stream(path, times):
    summary = summarise_trace(write(path, [*steady(), *[span("kernel", "x", 550, 9) | times] * 3]))
    assert (summary.span_us, summary.damaged_events) == (9990, 3)


def test_a_long_kernel_on_a_stream_of_its_own_and_a_start_at_zero_are_possible(path):
    events = [*steady(), span("kernel", "nccl", 0, 5e6, tid=8)]
    summary = summarise_trace(write(path, [each | {"ts": each["ts"] - 1e12} for each in events]))
    assert (summary.span_us, summary.damaged_events) == (5e6, 0)


def test_a_trace_of_only_untimed_kernels_is_refused(path):
    with pytest.raises(ProfileError, match="failed to time"):
        summarise_trace(write(path, [span("kernel", "x", -1e12, 0)] * 3))


@pytest.mark.parametrize("named", ["by device", "by process"])
def test_two_gpus_that_take_turns_are_each_half_busy(path, named):
    events = [
        span("kernel", "gemm", 100 * at, 100, device=at % 2 * (named == "by device"))
        | {"pid": at % 2}
        for at in range(100)
    ]
    summary = summarise_trace(write(path, events))
    assert (summary.span_us, summary.busy_us, summary.class_time_us) == (1e4, 5e3, {"matmul": 5e3})
    assert [(each.kernel_count, each.busy_us) for each in summary.devices] == [(50, 5e3)] * 2
    assert "2 GPUs were busy for 50%" in overview(summary).text


@pytest.mark.parametrize("letter", ["x", "é"])
def test_a_value_is_read_up_to_the_limit_and_no_further(path, monkeypatch, letter):
    monkeypatch.setattr("workloads.text.MAX_RECORD_BYTES", 1000)

    def read(size_bytes):
        value = letter * ((size_bytes - 2) // len(letter.encode()))
        path.write_text(json.dumps({"note": value, "traceEvents": STEP}, ensure_ascii=False))
        return summarise_trace(path)

    assert read(1000).kernel_count == 3
    with pytest.raises(ProfileError, match="is over"):
        read(1002)


def old_spelling(text):
    for new, old in [
        ('"kernel"', '"Kernel"'),
        ("gpu_memcpy", "Memcpy"),
        ("cuda_runtime", "Runtime"),
    ]:
        text = text.replace(new, old)
    return text.replace('"correlation": 1', '"bandwidth": N/A, "correlation": 1').encode()


SAVED_AS = {
    "gzip": lambda text: gzip.compress(text.encode()),
    "bom and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "old spelling": old_spelling,
    "bare list": lambda _: json.dumps(STEP).encode(),
    "open list": lambda _: json.dumps(STEP).encode()[:-1] + b",\n",
    "keys after": lambda _: json.dumps({"traceEvents": STEP, "more": [1.5, {"]": "}"}]}).encode(),
    "odd events": lambda _: json.dumps(
        [*STEP, 5, {"ph": "X", "cat": "kernel"}, span("kernel", "x", 0, float("nan"))]
    ).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_form_of_a_trace_reads_alike(path, form):
    expected = summarise_trace(write(path))
    path.write_bytes(SAVED_AS[form](path.read_text()))
    damaged = 2 if form == "odd events" else 0
    assert summarise_trace(path) == replace(expected, damaged_events=damaged)


def test_where_the_chunks_end_does_not_matter(path, monkeypatch):
    expected = summarise_trace(write(path, base=1.2345e15, tokendyno_output_tokens=123456))
    for size in range(1, 40):
        monkeypatch.setattr(json_stream, "CHUNK_CHARS", size)
        assert summarise_trace(path) == expected


def test_memory_does_not_follow_the_size_of_the_file(path):
    write(path, [span("kernel", "k" * 2000, index, 1) for index in range(15_000)])
    tracemalloc.start()
    summary = summarise_trace(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert summary.kernel_count == 15_000
    assert peak < path.stat().st_size / 4


def test_an_operator_does_not_count_the_operators_that_it_calls(path):
    events = [
        span("cpu_op", "aten::addmm", 5, 80),
        span("cpu_op", "aten::copy_", 5, 10),
        span("cpu_op", "aten::wrapper", 0, 100),
        span("cpu_op", "aten::silu", 100, 20),
    ]
    summary = summarise_trace(write(path, events))
    assert summary.device == "cpu"
    assert summary.class_time_us == {"matmul": 70, "other": 20, "activation": 20, "copy": 10}


def test_a_gpu_trace_without_kernels_is_an_error_and_not_an_idle_gpu(path):
    write(path, STEP[:1], deviceProperties=[{"name": "NVIDIA H100"}])
    with pytest.raises(ProfileError, match="holds no kernels"):
        summarise_trace(path)
    assert summarise_trace(path, operators=True).kernels[0].name == "aten::mm"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[: len(data) // 2], "not a whole trace"),
        (lambda data: data[:-5], "not a whole trace"),
        (lambda data: gzip.compress(data)[:-40], "cut-off gzip"),
        (lambda data: b"\x1b[31ma,b\n1,2\n", r"line 1, at '\\x1b"),
        (lambda data: b"[" * 100_000, "not a whole trace"),
        (lambda data: b'{"cells": []}', "no kernels and no operators"),
    ],
)
def test_a_broken_file_gets_a_message(path, damage, words):
    path.write_bytes(damage(write(path).read_bytes()))
    with pytest.raises(ProfileError, match=words):
        summarise_trace(path)


@pytest.mark.parametrize(
    ("name", "figures", "tokens"),
    [
        ("h100_qwen1.5-0.5b.json.gz", (1465, 45_432.7, 45_647.3, 49_652.8), None),
        ("vllm_decode_graph.json.gz", (425, 10_674.5, 10_717.7, 10_743.2), 32),
        ("vllm_h200_qwen3-0.6b.pt.trace.json.gz", (3437, 12_109.9, 12_089.9, 87_492.6), 64),
        ("vllm_h200_mistral-7b.pt.trace.json.gz", (3901, 43_744.0, 43_652.0, 94_114.3), 64),
    ],
)
def test_real_traces_give_their_published_figures(shared, name, figures, tokens):
    summary = summarise_trace(shared / "data/profiles" / name)
    found = summary.kernel_count, summary.kernel_time_us, summary.busy_us, summary.span_us
    assert found == pytest.approx(figures, abs=0.15)
    assert summary.output_tokens == tokens
    assert summary.flash_attention
    assert sum(summary.class_time_us.values()) == pytest.approx(summary.busy_us)
    if name.startswith("vllm"):
        other_us = sum(each.time_us for each in summary.kernels if each.kernel_class == "other")
        assert other_us < 0.05 * summary.kernel_time_us
        assert summary.graph_share > 0.8
