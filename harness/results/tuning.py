"""Holds what a search for an engine's best settings tried, and what it found."""

from enum import StrEnum

from msgspec import Struct

from harness.results.metrics import Estimate

Choice = tuple[str, ...]  # A flag with its value, or NAME=VALUE for the environment.
Setting = tuple[Choice, ...]  # What is changed from the defaults, which are ().


class Stage(StrEnum):
    SEARCH = "search"
    RERUN = "rerun"  # The leaders again, since the best of many noisy trials is too good.
    ABLATION = "ablation"  # The winner, less one flag.
    CONFIRMATION = "confirmation"  # Half of a pair.


class Ending(StrEnum):
    MEASURED = "measured"
    DROPPED = (
        "dropped"  # We stopped it: it was far behind, time ran out, or the client fell behind.
    )
    FAILED = "failed"  # It did not start, hung, gave an invalid cell, or answered wrongly.


class Trial(Struct, frozen=True, kw_only=True):
    """One measurement of one setting."""

    setting: Setting
    stage: Stage
    ending: Ending
    engine: str = ""  # With `repeat`, this names its cells.
    repeat: int = 0
    value: float | None = None  # Of the objective.
    # The value, made so that higher is better. A dropped trial has a guess, or else 0.
    score: float = 0.0
    reason: str | None = None  # Why it was not measured.
    limits: tuple[str, ...] = ()  # The bounds that its diagnosis names.
    fresh_start: bool = True  # False: its engine stayed loaded for all the pairs.
    start_s: float = 0.0  # To start the engine, check it and warm it up.
    load_s: float = 0.0
    ended_s: float = 0.0  # How long the search had then taken.

    @property
    def cost_s(self) -> float:
        return self.start_s + self.load_s


class Contribution(Struct, frozen=True, kw_only=True):
    flag: Choice
    gain: float | None  # The objective with it ÷ without. None if that was not measured.
    kept: bool
    needed: bool = False  # Without it the winner fails, or its objective is 0.


class SloOutcome(Struct, frozen=True, kw_only=True):
    """Whether the recommended setting met the SLO in a confirming trial."""

    met: bool | None  # None: unknown.
    reason: str
    rate: float | None = None  # Of the trial, if it was an open loop.
    requests: int = 0
    duration_s: float | None = None
    confirming_s: float | None = None  # The shortest trial that could confirm it.


class Tuning(Struct, frozen=True, kw_only=True):
    engine: str
    flags: tuple[str, ...] = ()  # What to add to the defaults.
    command: tuple[str, ...] = ()  # The whole command line.
    gain: Estimate | None = None  # Of `challenger` ÷ the defaults, so under 1 for a latency.
    confirmed: bool = False
    finished: bool = False  # Until then, all of this is of the best trial so far.
    setting: Setting = ()  # `flags`, one by one.
    challenger: str | None = None  # The label of the setting that was set against the defaults,
    baseline: str | None = None  # and theirs. If they do not run, that of the first that does.
    pairs: int = 0
    restarted: bool = True  # Each half of each pair had an engine process of its own.
    contributions: tuple[Contribution, ...] = ()
    slo: SloOutcome | None = None  # None without an SLO, and until the search has ended.
    objective: str
    max_kl: float | None = None
    budget_s: float
    work: str  # A hash of the load and the SLO, which a resumed search must keep.
    settings: int  # How many the space holds.
    trials: tuple[Trial, ...] = ()
