"""Paths as a run records them. Runs get shared, so they say little about whose machine it was."""

import os
import re
from pathlib import Path


def private(text: str) -> str:
    """The text with this machine's cache, working and home folders named by their roles."""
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
    """A path as a file in `folder` can name it. What is not a path, such as a Hub id, stays."""
    path = Path(name)
    if not path.is_absolute() and not (os.sep in name and path.exists()):
        return name
    path, here = Path(os.path.abspath(path)), Path.cwd()
    if path.is_relative_to(here) and folder.resolve().is_relative_to(here):
        relative = os.path.relpath(path, folder.resolve())
        return relative if relative.startswith("../") else f"./{relative}"
    return from_home(str(path))


def from_home(name: str) -> str:
    """With ~ for the home folder, if it lies there."""
    path = Path(name)
    return f"~/{path.relative_to(Path.home())}" if path.is_relative_to(Path.home()) else name


def slug(text: str) -> str:
    """A file name that recalls the text, whatever the text holds."""
    return re.sub(r"[^a-z0-9.]+", "-", text.lower()).strip("-.")[:60] or "x"
