"""The figures here are made up, each to show one limit."""

import pytest

from harness.engines.registry import adapter_of
from harness.precision import Precision
from harness.results.engines import EngineRecord
from harness.results.findings import Diagnosis, Verdict
from harness.results.run import Cell
from harness.results.telemetry import Ceiling, GpuUse, HostUse, ProcessUse, ServerUse, Telemetry
from harness.verdict.diagnosis import bound_by_setting, diagnose, up_to_date
from tests.reports.samples import cell


def process(cores, front_end):
    return ProcessUse(
        name="", cpu_cores=cores, busiest_thread_cores=cores, memory_bytes=1, front_end=front_end
    )


def diagnosis(
    kind="vllm",
    streams=64,
    gpu=(0.97, 0.7, 0.1),
    front_ends=(0.3,),
    cores=(1.0,),
    slots=256,
    command=(),
    cell=None,
    precision=None,
    **server,
):
    """`gpu` is utilisation, DRAM activity and tensor activity. A core spins, as real ones do."""
    names = ("utilisation", "dram_activity", "tensor_activity")
    telemetry = Telemetry(
        gpu=GpuUse(**dict(zip(names, gpu, strict=False))),
        processes=(
            *(process(each, True) for each in front_ends),
            *(process(each, False) for each in cores),
        ),
        server=ServerUse(**{"batch": streams * 0.95, "queue": 0.0} | server),
    )
    fields = {"concurrency": streams, "rate": None, "verdict": Verdict.VALID} | (cell or {})
    measured = Cell(
        engine=kind,
        workload="w",
        repeat=0,
        achieved_concurrency=streams,
        telemetry=telemetry,
        **fields,
    )
    settings = {"slots": str(slots)} if slots else {}
    return diagnose(
        measured,
        EngineRecord(
            label=kind, kind=kind, settings=settings, command=command, precision=precision
        ),
        adapter_of(kind).advice,
    )


def bounds(**case):
    return [each.bound for each in diagnosis(**case)]


def test_a_full_api_thread_beside_an_idle_gpu_is_the_front_end():
    (found,) = diagnosis(streams=256, gpu=(0.55, 0.3, 0.2), front_ends=[0.98], batch=130.0)
    assert found.bound == "front_end"
    assert "98% of a core while the GPU idled 45%" in found.message
    assert "--api-server-count 4" in found.advice


def test_the_front_end_can_starve_a_gpu_that_stays_busy_with_small_batches():
    (found,) = diagnosis(streams=256, front_ends=[0.98], batch=110.0)
    assert found.bound == "front_end"
    assert "held only 110 of the 256" in found.message


def test_a_full_front_end_that_keeps_up_comes_second():
    assert bounds(front_ends=[0.9]) == ["memory_bandwidth", "front_end"]
    assert bounds(front_ends=[0.9], gpu=(0.4, 0.1, 0.0)) == ["host", "front_end"]


def test_more_api_servers_are_advised_than_are_already_full():
    (found,) = diagnosis(gpu=(0.5,), front_ends=[0.0, 0.9, 0.9, 0.9, 0.9], batch=None)
    assert "--api-server-count 8" in found.advice


def test_a_server_of_one_process_with_an_idle_gpu_is_bound_by_the_host():
    (found,) = diagnosis("llamacpp", gpu=(0.27, 0.15, 0.03), front_ends=[1.0], cores=[])
    assert found.bound == "host"
    assert "idled 73%" in found.message
    assert "llama-batched-bench" in found.advice


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, ["memory_bandwidth"]),
        ({"gpu": (0.99, 0.2, 0.75)}, ["compute"]),
        ({"gpu": (0.99, 0.35, 0.4)}, ["compute"]),
        ({"gpu": (0.4, 0.1, 0.01)}, ["host"]),
        ({"gpu": (0.95, 0.25, 0.02)}, ["unclear"]),
        ({"gpu": (), "front_ends": [], "cores": []}, ["unclear"]),
        ({"preemptions": 12}, ["kv_capacity", "memory_bandwidth"]),
        (
            {"batch": 20.0, "queue": 44.0, "peak_kv_usage": 0.99},
            ["kv_capacity", "memory_bandwidth"],
        ),
        ({"slots": 16, "batch": 15.5, "queue": 48.0}, ["batch_limit", "memory_bandwidth"]),
        (
            {"slots": None, "batch": 15.5, "peak_batch": 16.0, "queue": 48.0},
            ["batch_limit", "memory_bandwidth"],
        ),
        (
            {"kind": "ref", "command": ("--batching", "static"), "batch": 30.0, "queue": 34.0},
            ["batch_limit", "memory_bandwidth"],
        ),
        ({"cell": {"verdict": Verdict.INVALID}}, []),
    ],
)
def test_each_limit(case, expected):
    assert bounds(**case) == expected


def test_prompts_that_wait_for_their_prefill_are_no_sign_of_a_full_engine():
    sized_to_the_load = {"slots": 64, "peak_batch": 64.0, "peak_kv_usage": 0.95}
    assert bounds(gpu=(0.99, 0.2, 0.8), batch=44.0, queue=20.0, **sized_to_the_load) == ["compute"]


def test_a_gpu_that_idles_for_want_of_requests_is_not_blamed_on_the_host():
    (found,) = diagnosis(streams=0.3, gpu=(0.2, 0.1, 0.0), cell={"concurrency": None, "rate": 1.0})
    assert found.bound == "unclear"
    assert "arrivals set the pace" in found.message


def test_without_counters_the_ceiling_is_the_evidence():
    ceiling = Ceiling(
        output_tokens_per_s=50, share=0.8, bandwidth_utilisation=0.75, flop_utilisation=0.1
    )
    (found,) = diagnosis("ref", gpu=(), cell={"ceiling": ceiling})
    assert found.bound == "memory_bandwidth"
    assert "an estimated 75%" in found.message


@pytest.mark.parametrize(
    ("cache", "words"),
    [(0.8, "caches are an estimated 80%"), (0.1, "weights are an estimated 90%")],
)
def test_a_bandwidth_bound_says_whose_bytes_they_are(cache, words):
    shares = {"bandwidth_utilisation": 0.75, "flop_utilisation": 0.1, "cache_read_share": cache}
    ceiling = Ceiling(output_tokens_per_s=50, share=0.8, **shares)
    (found,) = diagnosis(cell={"ceiling": ceiling})
    assert words in found.advice


def test_idle_time_within_the_counters_error_does_not_blame_the_host():
    idle = {"gpu": (0.6, 0.2, 0.05)}
    assert bounds(**idle, cell={"duration_s": 3.0}) == ["host"]
    (found,) = diagnosis(**idle, cell={"duration_s": 0.3})
    assert found.bound == "unclear"
    assert "too short" in found.message


@pytest.mark.parametrize(("used", "bound"), [(1.96, "cpu"), (1.0, "unclear")])
def test_full_cores_are_a_known_limit_in_a_stored_run_too(used, bound):
    host = HostUse(cores=2, busy_cores=used, others_cores=0)
    telemetry = Telemetry(processes=(process(used, False),), host=host)
    stored = Cell(
        engine="ref",
        workload="w",
        concurrency=4,
        rate=None,
        repeat=0,
        verdict=Verdict.VALID,
        telemetry=telemetry,
        diagnosis=(Diagnosis(bound="unclear", message="The limit is unclear."),),
    )
    (found,) = up_to_date(stored)
    assert (found,) == diagnose(stored, None)
    assert found.bound == bound
    assert ("it kept 2.0 of 2 cores busy" in found.message) == (bound == "cpu")


@pytest.mark.parametrize(("slots", "flag"), [(4, "OLLAMA_NUM_PARALLEL"), (64, None)])
def test_an_engine_with_no_counters_is_held_back_by_fewer_slots_than_streams(slots, flag):
    (limit,) = diagnosis(kind="ollama", gpu=(), slots=slots, batch=None, queue=None)
    assert (limit.bound == "batch_limit") == bool(flag) and (flag or "") in limit.advice


@pytest.mark.parametrize(
    ("kind", "flag"),
    [("vllm", "--cudagraph-capture-sizes"), ("sglang", "--cuda-graph-max-bs"), ("llamacpp", None)],
)
def test_an_idle_gpu_is_blamed_on_a_setting_where_the_engine_has_graphs_to_size(kind, flag):
    limits = diagnosis(kind=kind, gpu=(0.42, 0.2, 0.1))
    found = bound_by_setting(cell(kind, 64, 100, diagnosis=limits))
    assert flag in found.advice if flag else found is None


@pytest.mark.parametrize(
    "case",
    [{"gpu": (0.97, 0.1, 0.7)}, {"gpu": (0.97, 0.7, 0.1)}, {"preemptions": 9}],
    ids=["compute", "bandwidth", "KV"],
)
def test_an_fp8_engine_is_not_told_to_try_fp8(case):
    def suggests_it(precision):
        advice = diagnosis(precision=precision, **case)[0].advice.lower()
        return "fp8" in advice or "narrower" in advice

    assert suggests_it(Precision.of("bfloat16"))
    assert not suggests_it(Precision.of("bfloat16", "fp8", "fp8"))


def test_only_flags_that_are_in_use_are_to_be_left_out():
    def advice(*command):
        return diagnosis("ref", gpu=(0.4, 0.1, 0.1), command=command)[0].advice

    assert advice("ref", "--no-graphs") == "Leave out --no-graphs."
    assert "--" not in advice("ref")


def test_a_queue_is_no_batch_limit_if_every_stream_got_in():
    assert "batch_limit" not in bounds(slots=None, batch=54.0, peak_batch=64.0, queue=9.0)
