"""Holds the deployment that `recommend` chose, and the candidates that it chose among."""

from typing import Literal

from msgspec import Struct

from harness.results.tuning import Setting, Trial

RECOMMENDED_PLAN = "recommended.toml"


class Recommendation(Struct, frozen=True, kw_only=True):
    engine: str  # Its label in the plan.
    precision: str | None  # None: tokendyno cannot read it from the command or the server.
    command: tuple[str, ...]  # Of one replica. Empty for a running server.
    replicas: int
    cost_per_hour: float | None
    # Only "measured" is confirmed. "unverified": the SLO is, but the answers could not be judged.
    basis: Literal["measured", "predicted", "unverified"]
    cost_per_million_tokens: float | None = None  # Output tokens.
    flags: tuple[str, ...] = ()  # What tuning added.
    measured_as: str = ""  # The label of its cells, probes and sizing.
    unconfirmed: str = ""


class Candidate(Struct, frozen=True, kw_only=True):
    """One engine at one precision, with the best setting that was found for it."""

    engine: str
    origin: str  # The engine that it is a lower precision of, or else itself.
    measured_as: str
    setting: Setting = ()
    precision: str | None = None
    quantised: bool = False
    gpus: int = 1  # Per replica. Without a GPU, a replica counts as one.
    # The requests per second within the SLO on one replica, in short probes. None: not measured.
    rate: float | None = None
    failed_rate: float | None = None  # The lowest probe above `rate`.
    e2e_ms: float | None = None  # The median at `rate`.
    miss: str = ""  # The limits that it missed where it came closest, if no rate passed,
    miss_ratio: float | None = None  # and its worst figure ÷ that limit.
    answers: Literal["acceptable", "unknown", "wrong"] = "unknown"
    answers_reason: str = ""
    failure: str = ""  # Why it could not be measured or sized.
    has_grid: bool = False
    tuned: bool = False
    wanted_tuning: bool = False  # It might have won, but the budget held no trial.
    lost: str = ""  # Why it is not the recommendation.
    trials: tuple[Trial, ...] = ()


class Selection(Struct, frozen=True, kw_only=True):
    """What `recommend` was asked, and how far it has got. A resumed run goes on from here."""

    rate: float
    output_tokens_per_s: float  # That the requests ask for at that rate.
    rate_source: Literal["given", "trace", "watch"]
    slo: str
    max_kl: float | None = None
    gpu_price: float | None = None
    budget_s: float
    spent_s: float = 0.0
    sizing_s: dict[str, float] = {}  # The time that each candidate's sizing was given.
    work: str  # A hash of the load, the SLO and the limit on KL.
    candidates: tuple[Candidate, ...] = ()  # The best first.
