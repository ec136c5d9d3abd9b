import shlex
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from tokendyno_errors import install_command

ROOT = Path(__file__).parents[1]


def test_install_advice_names_this_python_and_the_extras_own_packages():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    words = shlex.split(install_command("ray"))
    assert sys.executable in words and words[-1:] == extras["ray"]


def test_a_clone_that_is_not_installed_is_told_to_install_itself(monkeypatch):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", missing)
    assert shlex.split(install_command("engine"))[-1] == f"{ROOT}[engine]"
