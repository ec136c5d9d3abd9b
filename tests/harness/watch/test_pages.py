"""Other engines' pages, as they wrote them."""

import re
from pathlib import Path

import pytest

from benchmarks.watch import series_of
from harness.engines.registry import adapter_of, dialects
from harness.metrics.slo import parse_slo
from harness.results.engines import EngineRecord
from harness.telemetry.rows import ServerSample
from harness.telemetry.scrape import read_series
from harness.watch.decide import summarise
from harness.watch.tracker import Tracker
from harness.watch.workload import Watched, derive
from tests.harness.watch.simulated import Replica


def page(name):
    return (Path(__file__).parent / "pages" / f"{name}.txt").read_text()


def at_start(text):
    return re.sub(r" \S+$", " 0", text, flags=re.MULTILINE)


def watch(kind, *pages, slo="ttft.p50=1s"):
    first, *rest = (
        ServerSample(time_ns=at * 10**10, series=read_series(text, dialects(), traffic=True))
        for at, text in enumerate(pages)
    )
    tracker = Tracker(adapter_of(kind).dialect, first, parse_slo(slo))
    for sample in rest:
        tracker.take(sample)
    done = tracker.settled()
    derived, _ = derive([Watched(done.whole)]) or (None, "")
    return summarise(done, EngineRecord(label=kind, kind=kind)), derived


def test_simulated_time_reads_refs_page_as_the_scraper_does():
    text = Replica(7).page()
    scraped = read_series(text, dialects(), traffic=True)
    assert scraped.items() <= series_of(text).items()
    assert scraped["ref:request_prompt_tokens_bucket{200.0}"] == 7


def test_vllm():
    seen, derived = watch("vllm", at_start(page("vllm")), page("vllm"), slo="ttft.max=20s")
    assert (seen.requests_per_s, seen.output_tokens_per_s) == (2.6, 16.9)
    assert (derived.rate, derived.input_len, derived.output_len) == (2.6, 2375 / 26, 154 / 26)
    assert (seen.ttft_ms.mean, seen.tpot_ms.mean) == pytest.approx((1358.4, 150.5), abs=0.1)
    assert seen.server.cache_hit_share == 512 / 2391
    assert seen.slo.met_share == 1 and not seen.warnings and not seen.notes


def test_vllms_failed_requests_are_named_and_prevent_a_yes():
    failing = page("vllm").replace('"error",model_name="smol"} 0.0', '"error",model_name="smol"} 3')
    seen, _ = watch("vllm", at_start(failing), failing, slo="ttft.max=20s")
    assert seen.slo.unknown_share == 1 and seen.warnings[0].startswith("3 of its requests failed")


def test_sglang_agrees_with_the_client_that_loaded_it():
    seen, derived = watch("sglang", page("sglang-before"), page("sglang-after"))
    assert (seen.requests, seen.server.batch, seen.server.kv_usage) == (
        456,
        63,
        pytest.approx(0.44),
    )
    # The client's means, over 1,002 requests of which none failed.
    assert (derived.input_len, derived.output_len) == pytest.approx((250.1, 100.2), rel=0.01)
    assert (seen.ttft_ms.mean, seen.tpot_ms.mean) == pytest.approx((44.4, 10.1), rel=0.05)
    assert seen.slo.met_share == 1 and not seen.warnings and seen.tpot_ms.p50 is None


def test_sglangs_counters_count_from_zero_when_they_first_appear():
    seen, _ = watch("sglang", page("sglang-idle"), page("sglang-idle"), page("sglang-before"))
    assert (seen.requests, seen.restarts, seen.slo.idle_s) == (316, 0, 10)


def test_a_series_that_every_rank_of_sglang_repeats_counts_once():
    one = page("sglang-after")
    ranked = [line for line in one.splitlines() if 'tp_rank="0"' in line]
    two = one + "\n".join(ranked).replace('tp_rank="0"', 'tp_rank="1"')
    assert ranked and watch("sglang", two, two)[0].server.batch == 63


@pytest.mark.parametrize(("limit", "outcome"), [("8s", "met"), ("20ms", "unknown")])
def test_sglangs_tpot_is_judged_only_by_bounds_on_its_gaps(limit, outcome):
    seen, _ = watch("sglang", page("sglang-before"), page("sglang-after"), slo=f"tpot={limit}")
    assert getattr(seen.slo, f"{outcome}_share") == 1


def test_sglang_restarts_with_no_counters_at_all():
    seen, _ = watch("sglang", page("sglang-after"), page("sglang-idle"), page("sglang-before"))
    assert (seen.restarts, seen.requests) == (1, 316)


def test_llamacpp_has_token_rates_and_no_request_rate():
    seen, derived = watch("llamacpp", at_start(page("llamacpp")), page("llamacpp"))
    assert (seen.requests_per_s, seen.output_tokens_per_s, seen.ttft_ms.mean) == (None, 69, None)
    assert seen.tpot_ms.mean == pytest.approx(91_344 / 690)
    assert seen.slo.unknown_share == 1 and "counts no requests" in seen.notes[0]
    assert (derived.rate, derived.lengths_assumed) == (None, True)
    assert derived.input_len / derived.output_len == pytest.approx(1525 / 690, rel=0.01)
