"""Detects a user's module that has the same name as one of our packages, and so hides it."""

import sys
from importlib.util import find_spec
from pathlib import Path

from tokendyno.exits import ExitCode

PACKAGES = ("harness", "reports", "workloads")


def refuse_if_shadowed() -> None:
    """Stop with one clear message, in place of an ImportError from deep inside a run."""
    shadows = [f"{path} hides {name}" for name in PACKAGES if (path := _shadow_of(name))]
    if not shadows:
        return
    message = (
        f"tokendyno needs its own packages harness, reports and workloads, but "
        f"{' and '.join(shadows)}. Rename yours, or run from a folder that does not hold it."
    )
    if not _is_the_command():
        raise ImportError(message)
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(ExitCode.BAD_INPUT)


def _shadow_of(name: str) -> Path | None:
    """Find a module that hides this package, without running it."""
    spec = find_spec(name)
    if not spec or not spec.origin:
        return None
    found = Path(spec.origin)
    found = found.parent if found.stem == "__init__" else found
    return None if found.resolve() == (Path(__file__).parents[1] / name).resolve() else found


def _is_the_command() -> bool:
    """Return whether Python was started as the tokendyno command, by script or with -m."""
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module, which it names here.
        return sys.orig_argv[-len(sys.argv)].endswith("tokendyno")
    return any(Path(program).name == "tokendyno" for program in sys.argv[:1])
