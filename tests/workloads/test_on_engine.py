import pytest

from harness.results.folder import load_results
from tests.workloads.samples import FILES
from tokendyno.cli import main


def bench(folder, workload, *flags):
    with pytest.raises(SystemExit) as exit:
        main(
            [
                *("bench", "--model", "synthetic:tiny", "--engine", "ref", "--workload", workload),
                *("--concurrency", "1", "--repeats", "1", "--no-telemetry", "--out", str(folder)),
                *flags,
            ]
        )
    assert not exit.value.code
    [cell] = load_results(folder).cells
    return cell


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # Spinning threads crawl on a busy machine.


def test_a_real_engine_finds_the_traces_own_reuse_and_no_more(tmp_path):
    cell = bench(tmp_path, f"{FILES / 'mooncake.jsonl'} scale=0.25 output_cap=2", "--requests", "8")
    assert cell.input_tokens == 2 * (275 + 175 + 400 + 175)
    # In each lap: one block of the trace, two blocks, and a whole prompt in cache blocks of 16.
    assert cell.cached_tokens == 2 * (128 + 256 + 160)


def test_a_recorded_agent_replays_with_nearly_its_ideal_hit_rate(shared, tmp_path):
    trace = shared / "data/agent-traces/trace_0277.json"
    cell = bench(tmp_path, f"{trace} scale=0.02 output_cap=2 think_cap=0")
    assert (cell.requests_ok, cell.sessions.completed) == (53, 1)
    assert cell.sessions.ideal_cache_hit_share == pytest.approx(0.8729, abs=0.001)
    assert cell.sessions.cache_hit_share == pytest.approx(0.8729, abs=0.025)
    assert "ideal hits" in (tmp_path / "report.md").read_text()
