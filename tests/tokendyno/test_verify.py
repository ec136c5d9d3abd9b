import json
import shlex

import pytest

from tests.harness.verify.copier import copier
from tests.harness.verify.test_faulty_servers import babble, every, swap

SMALL = ("--input-len", "300", "--output-len", "24", "--concurrency", "1,8", "--no-telemetry")


def verify(cli, *servers, more=()):
    engines = [word for server in servers for word in ("--engine", server.url)]
    return cli("verify", *engines, *SMALL, "--probes", "30", "--out", "run", *more)


def stored(tmp_path):
    return json.loads((tmp_path / "run" / "results.json").read_text())["verification"]


def words(text):
    return " ".join(text.split())


def test_a_pass_says_what_it_rules_out_and_draws_recall(cli, tmp_path):
    with copier() as server:
        ended = verify(cli, server)
    (found,) = stored(tmp_path)
    assert (ended.code, found["outcome"], found["crosstalk"]) == (0, "pass", 0)
    assert found["recall_alone"] == found["recall_loaded"] == 1
    assert "passes at 8 streams" in words(ended.out)
    assert f"garbage in 1 of {1 / found['rarest_fault']:.0f} requests" in words(ended.out)
    assert "under load" in (tmp_path / "run" / "charts" / "recall-1.svg").read_text()


def test_a_fail_shows_the_request_and_a_command_that_repeats_it(cli, tmp_path, monkeypatch):
    with copier() as sound, copier(every(5, swap)) as faulty:
        ended = verify(cli, sound, faulty, more=["--full"])
        assert [each["outcome"] for each in stored(tmp_path)] == ["pass", "fail"]
        assert ended.code == 4
        example = stored(tmp_path)[1]["faults"][0]["example"]
        assert json.loads((tmp_path / "run" / example["request_file"]).read_text()) in faulty.bodies
        assert "cross-talk under load" in words(ended.out)
        report = (tmp_path / "run" / "report.md").read_text()
        assert example["reply"].strip() in report
        sent = len(sound.bodies)
        again = next(line for line in report.splitlines() if "verify plan.toml" in line)
        monkeypatch.chdir(tmp_path / "run")
        assert cli(*shlex.split(again)[1:]).code == 4
        assert len(sound.bodies) == sent


def test_unknown_exits_with_3_and_a_resumed_run_adds_to_it_alone(cli, tmp_path):
    with copier() as sound, copier(babble) as random_weights:
        assert verify(cli, sound, random_weights).code == 3
        before, sent = stored(tmp_path), len(sound.bodies)
        assert "already holds a run" in verify(cli, sound, random_weights).err
        refused = verify(cli, sound, random_weights, more=["--resume", "--seed", "5"])
        assert (refused.code, stored(tmp_path)) == (2, before)
        assert cli("verify", "--resume", "--out", "run").code == 3
        after = stored(tmp_path)
        assert (after[0], len(sound.bodies)) == (before[0], sent)
        assert after[1]["probes"] > before[1]["probes"]


def test_a_budget_that_is_too_short_is_unknown(cli, tmp_path):
    with copier() as server:
        assert verify(cli, server, more=["--budget", "1ms"]).code == 3
    assert "--budget" in stored(tmp_path)[0]["reason"]


def test_a_server_that_is_not_there_is_unknown(cli, tmp_path):
    with copier() as server:
        pass
    assert verify(cli, server).code == 3
    assert stored(tmp_path)[0]["recall_loaded"] is None


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--endpoint", "embeddings"], "embeddings"),
        (["--budget", "soon"], "budget"),
        (["--probes", "0"], "number of probes"),
    ],
)
def test_a_mistake_gets_one_message(cli, flags, cause):
    ended = cli("verify", "--engine", "ref", "--model", "synthetic:tiny", *flags)
    assert ended.code == 2
    assert cause in ended.err


def test_random_weights_get_no_time_to_reason_and_probes_fit_a_short_context(
    cli, tmp_path, monkeypatch
):
    monkeypatch.setattr("harness.verify.examiner.Examiner._try_form", None)
    load = ("--input-len", 8, "--output-len", 8, "--concurrency", 4, "--no-telemetry")
    monkeypatch.setattr("harness.verify.dose.ENOUGH_PAIRS", 1)
    cli("verify", "--model", "synthetic:tiny", "--engine", "ref", *load, "--out", "run")
    (found,) = stored(tmp_path)
    assert found["probes"] >= 30 and found["unanswered"] == 0
    assert "Random weights never do" in found["reason"]


def test_probes_fit_a_tight_context_although_words_take_many_tokens(cli, tmp_path, monkeypatch):
    """This tokenizer takes three tokens per word, so the server refuses the first trial probe."""
    monkeypatch.setattr("harness.verify.dose.ENOUGH_PAIRS", 1)
    load = ("--input-len", 1000, "--output-len", 16, "--concurrency", 4, "--no-telemetry")
    engine = ("--model", "synthetic:tiny", "--engine", "ref --max-model-len 1024")
    cli("verify", *engine, *load, "--out", "run")
    (found,) = stored(tmp_path)
    assert found["probes"] >= 30 and found["unanswered"] <= found["probes"] / 10
    assert max(depth["prompt_tokens"] for depth in found["depths"]) > 600
