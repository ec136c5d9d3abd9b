from dataclasses import dataclass

import pytest

from tokendyno.cli import main


@dataclass
class Ended:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    # On a busy machine the client's delays rival requests this short, and would spoil the cells.
    monkeypatch.setattr("harness.thresholds.LAG_FLOOR_MS", 1e9)
    monkeypatch.setattr("harness.thresholds.MIN_HELD_MS", 1e9)
    monkeypatch.setattr("reports.render.waits.UNNOTICED_S", 600)  # There, anything may be a wait.

    def run(*words):
        arguments = [str(word) for word in words]
        monkeypatch.setattr("sys.argv", ["tokendyno", *arguments])
        with pytest.raises(SystemExit) as ending:
            main(arguments)
        return Ended(ending.value.code, *capsys.readouterr())

    return run
