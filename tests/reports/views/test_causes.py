"""The sentence on why one engine is slower, in `bench`, `compare` and `profile`."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from harness.results.folder import load_results
from harness.results.run import Command
from harness.results.telemetry import ServerUse, Telemetry
from reports.render import terminal
from reports.render.screen import one_screen
from reports.views.compare import comparison_document
from reports.views.report import run_document
from tests.reports.samples import profile, repeats, results

STORED_RUN = Path(__file__).parents[3] / "docs/results/qwen3-8b-fp8"


def screen(document):
    return " ".join(terminal.render(one_screen(document)).split())


def runs(engine, speeds, **server):
    return repeats(engine, 16, speeds, telemetry=Telemetry(server=ServerUse(**server)))


WIDE, NARROW = runs("wide", [400, 401, 402], batch=15.5), runs("narrow", [99, 100, 101], batch=2.0)
BATCH = "because it runs 2.0 requests at once on average, against 15.5"


def test_bench_and_compare_blame_a_smaller_batch():
    text = screen(run_document(results([*WIDE, *NARROW])))
    assert f"narrow is slower than wide at 16 streams {BATCH}, and a request takes" in text
    text = screen(comparison_document({"old": results(WIDE), "new": results(NARROW)}))
    assert f"new is slower than old at 16 streams {BATCH}" in text


def test_preemptions_come_before_the_batch_that_they_shrink():
    short = runs("short", [99, 100, 101], batch=2.0, preemptions=40)
    wide = runs("wide", [400, 401, 402], batch=15.5, preemptions=0)
    assert "because it runs out of KV memory" in screen(run_document(results([*wide, *short])))


def test_a_tie_or_mere_noise_gets_no_cause():
    for speeds in ([400, 401, 402], [100, 450, 300]):
        other = runs("other", speeds, batch=15.4)
        assert "slower than" not in screen(run_document(results([*WIDE, *other])))


def test_profile_blames_the_batch_and_not_the_idle_time():
    wide = replace(profile("wide", 30_000), batch=15.5, output_tokens=800)
    narrow = replace(profile("narrow", 30_000), batch=2.0, output_tokens=200)
    text = screen(run_document(results([], profiles=(wide, narrow), made_by=Command.PROFILE)))
    assert "narrow is slower than wide" in text and f"(4.00× the time per token) {BATCH}" in text


@pytest.mark.parametrize(("weights", "advised"), [("bfloat16", True), ("fp8", False)])
def test_a_stored_run_is_told_to_try_fp8_only_if_it_has_not(weights, advised):
    run = load_results(STORED_RUN)
    engines = tuple(
        replace(each, precision=replace(each.precision, weights=weights, kv=weights))
        for each in run.environment.engines
    )
    run = replace(run, environment=replace(run.environment, engines=engines))
    assert ("such as FP8" in " ".join(terminal.render(run_document(run)).split())) == advised


def test_where_the_time_goes_is_not_given_as_its_cause():
    text = screen(run_document(results([*WIDE, *runs("other", [99, 100, 101], batch=15.4)])))
    assert "other is slower than wide at 16 streams: a request takes" in text
