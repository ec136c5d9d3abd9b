"""The exception tree for users' mistakes, whose root is `tokendyno.UsageError`.

Every package raises these, so this module is outside the import layers and imports none of them.
"""

import errno
import re
import shlex
import sys
from collections.abc import Collection
from difflib import get_close_matches
from importlib import metadata, util
from pathlib import Path

# Why a write can fail at any moment, and what the machine's owner can do about it.
WRITE_FAILURES = {
    errno.ENOSPC: "Free some space, or write somewhere else.",
    errno.EDQUOT: "Free some space, or write somewhere else.",
    errno.EFBIG: "Raise the limit on a file's size with `ulimit -f`.",
    errno.EROFS: "Write somewhere else: --out for a run, $TOKENDYNO_CACHE for models.",
    errno.EIO: "Check the disk, or write somewhere else.",
}


class UsageError(Exception):
    """A mistake that the user can correct. The message names the cause and what to try."""


class CheckpointError(UsageError):
    """The model cannot be found, read, written or exported."""


class WorkloadError(UsageError):
    """A workload that cannot be found, read or fitted."""


class SpecError(UsageError):
    """An engine's specification is invalid."""


class PreflightError(UsageError):
    """A server is up, but cannot do the work as asked."""


class WriteError(UsageError):
    """Writing to the disk failed, so no further measurement could be saved."""


class ResumeError(UsageError):
    """A run cannot be resumed, because the conditions have changed since it was started."""


class ProfileError(UsageError):
    """A profile could not be taken, or a trace could not be read."""


def suggest(word: str, known: Collection[str]) -> str:
    """Return a sentence that offers the known word nearest to a misspelt one, or lists them all."""
    nearest = get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."


def install_command(extra: str) -> str:
    """Return a command that adds an extra to this Python, however tokendyno was installed.

    tokendyno is not on PyPI, so the command names the clone, or else the extra's own packages.
    """
    pip = [sys.executable, "-m", "pip", "install"]
    if util.find_spec("pip") is None:  # uv makes environments without it.
        pip = ["uv", "pip", "install", "--python", sys.executable]
    home = Path(__file__).parent
    if (home / "pyproject.toml").exists() and not home.name.endswith("-packages"):
        return shlex.join([*pip, "-e", f"{home}[{extra}]"])
    required = (
        line for each in metadata.distributions(name="tokendyno") for line in each.requires or ()
    )
    wanted = (line for line in required if re.search(rf"extra == .{extra}.$", line))
    return shlex.join([*pip, *dict.fromkeys(line.partition(";")[0].strip() for line in wanted)])
