import json

import pytest

from harness.answers.agreement import Answer, Answers, ChosenToken
from harness.run.agreement_check import SUFFIX, agreements, store_answers, stored_answers


def store(folder, label, weights, token):
    answer = Answer(token, (ChosenToken(token, {"cat": -9.0, "dog": -9.0, token: -0.1}),))
    answers = Answers(engine=label, weights=weights, answers=(answer,))
    (folder / "engines").mkdir(exist_ok=True)
    store_answers(folder / "engines" / f"{label}{SUFFIX}", answers)


@pytest.mark.parametrize(
    ("spelling", "agrees"),
    [("~/weights", False), ("./weights/", False), ("~/other", None), ("~/weights, fp8", None)],
)
def test_wrong_answers_count_however_the_same_folder_is_spelt(
    tmp_path, monkeypatch, spelling, agrees
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    store(tmp_path, "before", f"{tmp_path}/weights", "cat")
    store(tmp_path, "after", spelling, "dog")
    (found,) = agreements(list(stored_answers(tmp_path).values()))
    assert found.agrees is agrees
    assert str(tmp_path) not in (tmp_path / f"engines/before{SUFFIX}").read_text()


def test_a_model_outside_the_home_folder_is_not_named_and_still_matches_an_older_run(tmp_path):
    store(tmp_path, "now", "/srv/customer/weights", "dog")
    store(tmp_path, "other", "/srv/another/weights", "cat")
    stored = (tmp_path / f"engines/now{SUFFIX}").read_text()
    assert "customer" not in stored
    older = json.loads(stored) | {"engine": "older", "weights": "/srv/customer/weights"}
    (tmp_path / f"engines/older{SUFFIX}").write_text(json.dumps(older))
    found = stored_answers(tmp_path)
    assert found["now"].weights == found["older"].weights != found["other"].weights
