"""Locates the cache, and rewrites paths so that a stored run does not reveal the user's folders."""

import os
import re
from pathlib import Path

from tokendyno_errors import UsageError


def cache_dir() -> Path:
    """Create and return the cache folder, which holds slow-to-make files and is safe to delete."""
    xdg = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("TOKENDYNO_CACHE") or Path(xdg, "tokendyno"))
    folder = folder.expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(
            f"Cannot make the cache folder {folder}: {error.strerror}. "
            "Set TOKENDYNO_CACHE to a folder that you can write to."
        ) from error
    return folder


def private(text: str) -> str:
    """Replace the cache, working and home folders in a text with $TOKENDYNO_CACHE, . and ~."""
    places = {
        os.environ.get("TOKENDYNO_CACHE", ""): "$TOKENDYNO_CACHE",
        os.getcwd(): ".",
        str(Path.home()): "~",
    }
    for place in sorted(places, key=len, reverse=True):
        if os.path.isabs(place) and place != os.sep:
            whole = rf"(?<![\w./~-]){re.escape(place.rstrip(os.sep))}(?![\w.-])"
            text = re.sub(whole, places[place], text)
    return text


def portable(name: str, folder: Path) -> str:
    """Rewrite a path for a file kept in `folder`. Other names, such as Hub ids, are unchanged."""
    path = Path(name)
    if not path.is_absolute() and not (os.sep in name and path.exists()):
        return name
    path, here = Path(os.path.abspath(path)), Path.cwd()
    if path.is_relative_to(here) and folder.resolve().is_relative_to(here):
        relative = os.path.relpath(path, folder.resolve())
        return relative if relative.startswith("../") else f"./{relative}"
    return from_home(str(path))


def from_home(name: str) -> str:
    """Write the home folder as ~, if the path is inside it."""
    path = Path(name)
    return f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else name


def slug(text: str) -> str:
    """Make a safe file name that resembles the text."""
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-.")[:60] or "x"
