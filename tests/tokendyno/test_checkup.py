"""`bench URL` and `bench --budget` against the mock, as a user runs them."""

import pytest

import tokendyno
from harness.checkup.options import bench_options, is_url
from harness.mock.behaviour import Behaviour, Fault
from harness.mock.process import mock_server
from harness.plan.reading import make_plan
from harness.run.destination import Invocation
from tokendyno_errors import UsageError

URL = "http://127.0.0.1:1"
QUIET = {"telemetry": False, "budget": "10m"}  # The token limit ends these, and not the clock.


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    monkeypatch.setattr("reports.formats.write_report", lambda folder: None)


def test_one_slot_behind_chat_alone_is_found_from_the_url(tmp_path):
    behaviour = Behaviour(slots=1, ttft_ms=1, itl_ms=3, routes=("/v1/chat/completions",))
    with mock_server(behaviour) as server:
        run = tokendyno.run(server.url, input_len=16, output_len=32, out=tmp_path, **QUIET)
        used = sum(each.input_tokens + each.output_tokens for each in server.log())
        again = tokendyno.run(out=tmp_path, resume=True)
    checkup = run.results.checkup
    assert "batch_limit" in [each.bound for each in checkup.diagnosis]
    assert used <= checkup.tokens_sent <= checkup.token_limit
    assert run.results.agreement == () and run.results.complete
    screen = " ".join(tokendyno.report(run, summary=True).split())
    assert "One user gets" in screen and "runs 1 request at a time" in screen
    assert again.results.cells == run.results.cells
    (stated,) = make_plan(tmp_path / "plan.toml").workloads
    assert stated.concurrency[:3] == (1, 2, 4) and stated.endpoint == "chat"


def test_nothing_is_sent_after_the_first_429(tmp_path):
    behaviour = Behaviour(ttft_ms=0, itl_ms=0, fault=Fault.RATE_LIMIT, fault_every=14)
    with mock_server(behaviour) as server:
        checkup = tokendyno.run(server.url, out=tmp_path, **QUIET).results.checkup
        log = server.log()
    assert [each.bound for each in checkup.diagnosis] == ["rate_limit"]
    assert "429" in checkup.ended and "prefix_cache" in checkup.unchecked
    assert 14 <= len(log) <= 15  # The other stream may have had one on its way.


def test_a_budget_ends_a_stated_load_that_would_take_an_hour(tmp_path):
    with mock_server(Behaviour(ttft_ms=0, itl_ms=1)) as server:
        load = {"concurrency": 1, "duration": "1h", "telemetry": False}
        results = tokendyno.run(server.url, budget="1s", out=tmp_path, **load).results
    assert not results.complete and results.checkup is None
    assert any("budget of 1s ran out" in note for note in results.notes)


def kind(by_url=False, budget=None, token_limit=None, **flags):
    asked = Invocation(None, {"engines": [URL]} | flags)
    options = bench_options(asked, by_url, budget, token_limit)
    return "checkup" if options.checkup else "stated", options.budget.total_s


def test_only_one_server_with_no_load_gets_a_checkup():
    never = float("inf")
    assert kind(True) == kind(model="m") == kind(True, workloads=["chat"]) == ("checkup", 300)
    assert kind(concurrency=8) == kind(True, rate=2) == ("stated", never)
    assert kind(tags={"commit": "a"}) == kind(workloads=["chat"]) == ("stated", never)
    assert kind(engines=["ref"]) == kind(engines=[URL, "ref"]) == ("stated", never)
    assert kind(True, repeats=5) == ("stated", 300)
    with pytest.raises(UsageError, match="token limit is only for a URL"):
        kind(True, token_limit=10_000, concurrency=8)


def test_a_url_is_told_from_a_plan():
    assert all(map(is_url, [URL, "localhost:8080", f"prod={URL}/v1?a=b", "[::1]:8000/v1"]))
    assert not any(map(is_url, ["plan.toml", "runs/12:30.toml", "synthetic:qwen3-0.6b", None]))
