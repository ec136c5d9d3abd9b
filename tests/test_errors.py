import shlex
import sys
import tomllib
from pathlib import Path

from tokendyno_errors import install_command

ROOT = Path(__file__).parents[1]


def test_a_clone_is_told_to_install_its_own_extra():
    words = shlex.split(install_command("ray"))
    assert sys.executable in words and words[-2:] == ["-e", f"{ROOT}[ray]"]


def test_an_install_from_a_wheel_or_a_git_url_is_told_the_extras_packages(tmp_path, monkeypatch):
    monkeypatch.setattr("tokendyno_errors.__file__", str(tmp_path / "tokendyno_errors.py"))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    words = shlex.split(install_command("ray"))
    assert sys.executable in words and words[-1:] == project["optional-dependencies"]["ray"]
