"""Holds what `tokendyno doctor` found on this machine."""

from enum import StrEnum

from msgspec import Struct


class State(StrEnum):
    FOUND = "found"
    WEAK = "weak"  # It works, but would give misleading figures.
    MISSING = "missing"


class Check(Struct, frozen=True):
    name: str
    state: State
    detail: str
    advice: str = ""


class Checkup(Struct, frozen=True, kw_only=True):
    machine: tuple[Check, ...]
    engines: tuple[Check, ...]
    extras: tuple[Check, ...]
