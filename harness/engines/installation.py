"""Finds the version of an installed engine, and runs its program for short queries."""

import os
import subprocess
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

TIMEOUT_S = 120


def package_version(package: str, program: str) -> str | None:
    """Read a package's version from the program's environment, without importing it."""
    # A virtual environment's python is a link out of it, and pipx's programs are links into one.
    roots = (Path(program).absolute().parent.parent, Path(program).resolve().parent.parent)
    sites = [str(site) for root in roots for site in root.glob("lib/python*/site-packages")]
    found = next(iter(metadata.distributions(name=package, path=sites)), None)
    return found.version if found else None


def unless_set(defaults: Mapping[str, str]) -> dict[str, str]:
    """Return the environment defaults that the user has not set."""
    return {name: value for name, value in defaults.items() if name not in os.environ}


def output_of(*command: str, env: Mapping[str, str] | None = None) -> str:
    """Return the command's standard output, or "" if it cannot be run or hangs."""
    try:
        return subprocess.run(
            command,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
