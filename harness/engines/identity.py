"""Holds what a running server reports about itself, and reads such JSON safely."""

from typing import Any

from msgspec import Struct

Json = dict[str, Any]


class Identity(Struct, frozen=True, kw_only=True):
    """A server's description of itself. A field is None if the server does not report it."""

    version: str | None = None
    context: int | None = None  # Of one request.
    slots: int | None = None
    dtype: str | None = None  # Or the quantisation of its weights.
    source: str | None = None  # What it loaded: a path, a Hub id or a digest.
    device: str | None = None


def as_count(value: object) -> int | None:
    """Return the value if it is a positive integer. A server's JSON may hold anything."""
    return value if isinstance(value, int) and value > 0 else None


def as_text(value: object) -> str | None:
    return str(value) if value else None


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
