import shutil
import subprocess

import pytest

from harness.environment import commit_of


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_run_names_the_commit_of_a_checkout_and_its_uncommitted_changes(tmp_path):
    def git(*words):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words]
        return subprocess.check_output(command, cwd=tmp_path, text=True)

    (tmp_path / ".venv").mkdir()
    (tmp_path / "code.py").write_text("1")
    git("init", "--quiet")
    git("add", "code.py")
    git("commit", "--quiet", "--no-gpg-sign", "--message", "First")
    git("tag", "--annotate", "v1", "--message", "A tag is no hash")
    commit = git("rev-parse", "HEAD")[:12]
    assert commit_of(tmp_path) == commit
    assert commit_of(tmp_path / ".venv") == ""  # An install inside a user's own repository.
    (tmp_path / "code.py").write_text("2")
    assert commit_of(tmp_path) == f"{commit}-dirty"
