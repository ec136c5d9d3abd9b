import json
import shutil
from pathlib import Path

import pytest

from harness.engines.registry import dialects
from harness.telemetry.rows import (
    FILE_NAME,
    GpuSample,
    GpuTenancy,
    HostSample,
    Samples,
    ServerSample,
    read_samples,
    write_samples,
)
from harness.telemetry.scrape import read_series
from harness.telemetry.summary import cost_per_million_tokens, summarise, timeline
from tokendyno_errors import UsageError

SECOND = 10**9
FORMAT_1 = Path(__file__).with_name("format-1")


def cell(*rows, seconds=1):
    return Samples(rows, 10 * SECOND, int((10 + seconds) * SECOND))


def at(seconds):
    return round((10 + seconds) * SECOND)


def scrapes(*pages):
    return [ServerSample(time_ns=at(seconds), series=series) for seconds, series in pages]


def test_idle_time_around_a_short_cell_does_not_dilute_its_activity():
    # Busy throughout, seen by samples whose first and last each lie half outside the cell.
    shares = {-0.25: 0.0, 0.25: 0.5, 0.75: 1.0, 1.25: 0.5}
    rows = [
        GpuSample(time_ns=at(time), index=0, busy=share, sm_activity=share / 2, utilisation=0.2)
        for time, share in shares.items()
    ]
    gpu = summarise(cell(*rows), 1).gpu
    assert (gpu.utilisation, gpu.sm_activity) == pytest.approx((1.0, 0.5))


def test_nvmls_utilisation_stands_in_where_gpm_contradicts_itself():
    rows = [
        GpuSample(time_ns=at(time), index=0, busy=0.0, sm_activity=0.5, utilisation=0.7)
        for time in (0, 0.5, 1)
    ]
    assert summarise(cell(*rows), 1).gpu.utilisation == pytest.approx(0.7)


def test_several_gpus_average_their_shares_and_add_up_the_rest():
    rows = [
        GpuSample(time_ns=at(time), index=index, utilisation=share, energy_j=300.0 * time)
        for time in (0, 1)
        for index, share in enumerate([0.4, 0.8])
    ]
    telemetry = summarise(cell(*rows), 1000)
    gpu = telemetry.gpu
    assert (gpu.count, gpu.utilisation, gpu.energy_j_per_token) == pytest.approx((2, 0.6, 0.6))
    assert cost_per_million_tokens(1.8, telemetry, 1000) == pytest.approx(1.0)
    assert cost_per_million_tokens(None, telemetry, 1000) is None


def test_power_comes_from_the_energy_counter_because_the_gauge_trails():
    rising = [(time, 100 + 500 * time) for time in (0, 0.5, 1)]
    gauge = [GpuSample(time_ns=at(t), index=0, utilisation=1.0, power_w=w) for t, w in rising]
    counted = [
        GpuSample(time_ns=at(t), index=0, utilisation=1.0, power_w=w, energy_j=600.0 * t)
        for t, w in rising
    ]
    assert summarise(cell(*counted), 1).gpu.power_w == pytest.approx(600)
    assert summarise(cell(*gauge), 1).gpu.power_w == pytest.approx(350)


def test_activity_that_shows_after_the_load_still_counts():
    shares = {0: 0.0, 0.15: 0.0, 1.0: 1.0, 1.15: 1.0, 1.3: 0.0}
    rows = [GpuSample(time_ns=at(t), index=0, busy=s, sm_activity=s) for t, s in shares.items()]
    assert summarise(cell(*rows), 1).gpu.sm_activity == pytest.approx(1.0)


def test_what_no_sample_saw_is_none_with_a_reason():
    rows = [GpuSample(time_ns=at(time), index=0, power_w=100.0) for time in (-1, 2)]
    telemetry = summarise(cell(*rows, GpuTenancy(index=0, confirmed=True)), None)
    assert telemetry.gpu.power_w is None
    assert {"gpu.power_w", "processes", "host", "server"} <= set(telemetry.unavailable)
    assert timeline(cell()) is None


def test_others_are_the_machines_busy_time_less_the_runs():
    rows = [HostSample(time_ns=at(t), cores=4, busy_s=3.0 * t, own_s=1.0 * t) for t in (-1, 3)]
    host = summarise(cell(*rows), 1).host
    assert (host.busy_cores, host.others_cores) == pytest.approx((3, 2))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            {"ref:steps_total": 50, "ref:batch_sum_total": 50},
            {"ref:steps_total": 150, "ref:batch_sum_total": 850},
        ),
        (
            {"vllm:request_inference_time_seconds_sum": 5},
            {"vllm:request_inference_time_seconds_sum": 21},
        ),
        (
            {"llamacpp:n_decode_total": 100, "llamacpp:n_busy_slots_per_decode": 1},
            {"llamacpp:n_decode_total": 200, "llamacpp:n_busy_slots_per_decode": 4.5},
        ),
    ],
    ids=["ref", "vllm", "llamacpp"],
)
def test_the_batch_needs_no_scrape_inside_the_cell(before, after):
    samples = cell(*scrapes((-0.1, before), (2.1, after)), seconds=2)
    assert summarise(samples, 1).server.batch == pytest.approx(8)


def test_a_restarted_servers_counters_give_nothing():
    pages = scrapes((0, {"vllm:num_preemptions_total": 9}), (1, {"vllm:num_preemptions_total": 0}))
    assert summarise(cell(*pages), 1).server.preemptions is None


def test_reads_the_real_servers_pages(shared):
    vllm = read_series((shared / "captures/vllm-0.32.0/metrics.txt").read_text(), dialects())
    llamacpp = read_series(
        (shared / "captures/llama.cpp-b9222/metrics.txt").read_text(), dialects()
    )
    assert vllm["vllm:prefix_cache_hits_total"] == 512
    assert vllm["vllm:request_inference_time_seconds_sum"] > 0
    assert len(vllm) == 8
    assert llamacpp["llamacpp:n_decode_total"] == 740


def test_labels_add_up_shares_average_and_garbage_is_skipped():
    page = (
        'vllm:num_requests_running{engine="0"} 3\r\nvllm:num_requests_running{engine="1"} 4\n'
        'vllm:kv_cache_usage_perc{engine="0"} 0.25\nvllm:kv_cache_usage_perc{engine="1"} 0.75\n'
        "vllm:num_requests_waiting NaN\nref:running{oops\nref:waiting many\nref:\n<html>"
    )
    assert read_series(page, dialects()) == {
        "vllm:num_requests_running": 7,
        "vllm:kv_cache_usage_perc": 0.5,
    }


def test_a_stored_file_of_format_1_gives_its_figures_and_is_written_back_alike(tmp_path):
    samples = read_samples(FORMAT_1)
    telemetry = summarise(samples, 1000)
    assert telemetry.gpu.dram_activity == pytest.approx(0.6)
    assert telemetry.processes[0].busiest_thread_cores == pytest.approx(0.9)
    assert (telemetry.server.kv_usage, telemetry.server.cache_hit_share) == (0.25, 0.5)
    assert telemetry.server.counters["prompt_tokens"] == 200
    write_samples(samples, tmp_path)
    assert read_samples(tmp_path) == samples


def test_a_newer_or_damaged_file_gets_a_message(tmp_path):
    path = Path(shutil.copy(FORMAT_1 / FILE_NAME, tmp_path))
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UsageError, match="damaged"):
        read_samples(tmp_path)
    path.write_text(json.dumps({"row": "header", "format": 2, "start_ns": 0, "end_ns": 1}))
    with pytest.raises(UsageError, match="newer"):
        read_samples(tmp_path)


def test_speculation_comes_from_the_growth_of_counters_or_from_gauges():
    def counted(drafts, drafted, accepted):
        names = ("drafts", "draft_tokens", "accepted_tokens")
        counts = zip(names, (drafts, drafted, accepted), strict=True)
        return {f"vllm:spec_decode_num_{name}_total": count for name, count in counts}

    def told(first, last):
        server = summarise(cell(*scrapes((0, first), (0.5, last), (1, last))), 1).server
        return server.acceptance_rate, server.tokens_per_step

    assert told(counted(10, 50, 50), counted(110, 550, 200)) == (0.3, 2.5)
    assert told(counted(10, 50, 50), counted(10, 50, 50)) == (None, None)
    gauges = {"sglang:spec_accept_rate": 0.5, "sglang:spec_accept_length": 3.0}
    assert told(gauges, gauges) == (0.5, 3.0)
    assert told(dict.fromkeys(gauges, 0.0), dict.fromkeys(gauges, 0.0)) == (None, None)


def test_a_counter_of_sglang_is_zero_until_it_appears():
    idle = {"sglang:num_running_reqs": 0}
    prompts = idle | {"sglang:prompt_tokens_total": 100}
    hits = prompts | {"sglang:cached_tokens_total": 25, "sglang:num_retracted_requests_total": 2}
    server = summarise(cell(*scrapes((0, idle), (0.5, hits), (1, hits))), 1).server
    assert (server.cache_hit_share, server.preemptions) == (0.25, 2)
    server = summarise(cell(*scrapes((0, idle), (1, prompts))), 1).server
    assert (server.cache_hit_share, server.preemptions) == (0, 0)


def test_throttling_is_the_share_of_the_cells_own_periods():
    fields = {"cores": 64, "busy_s": 0, "own_s": 0, "quota_cores": 2}
    rows = [
        HostSample(time_ns=at(0), periods=100, throttled_periods=90, **fields),
        HostSample(time_ns=at(1), periods=110, throttled_periods=94, **fields),
    ]
    host = summarise(cell(*rows), 1).host
    assert (host.quota_cores, host.throttled_share) == (2, 0.4)
