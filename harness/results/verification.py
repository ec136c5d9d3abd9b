"""What `verify` found: whether an engine's answers are right under load, and the evidence."""

from enum import StrEnum
from typing import Literal

from msgspec import Struct


class Condition(StrEnum):
    """The situations in which engines are known to go wrong."""

    BATCH = "batch"
    CACHE_HIT = "cache_hit"
    PREEMPTION = "preemption"
    CANCEL = "cancel"


class FaultKind(StrEnum):
    CROSSTALK = "crosstalk"
    NOT_FINITE = "not_finite"  # A logprob is NaN, infinite or null.
    GARBAGE = "garbage"
    EARLY_END = "early_end"
    ERROR = "error"
    LOST_RECALL = "lost_recall"
    OTHER_OUTPUT = "other_output"  # Greedy output under load is unlike the output alone.
    INVALID_OUTPUT = "invalid_output"  # Of requests with tools or a schema.
    DIED = "died"


class WrongReply(Struct, frozen=True, kw_only=True):
    request: str  # The start and the end of its body.
    expected: str
    reply: str
    request_file: str | None = None  # The whole body, relative to the run folder.


class Fault(Struct, frozen=True, kw_only=True):
    kind: FaultKind
    message: str
    conditions: tuple[Condition, ...] = ()  # Those that nearly all of its replies met.
    beyond_tokens: int | None = None  # Prompts up to this length were spared.
    example: WrongReply | None = None


class Count(Struct, frozen=True):
    right: int = 0
    total: int = 0

    @property
    def share(self) -> float | None:
        return self.right / self.total if self.total else None


class Recall(Struct, frozen=True, kw_only=True):
    """How many probes of one length had their code repeated."""

    prompt_tokens: int
    midway: bool  # The code is in the middle of the prompt, and not at its start.
    alone: Count
    loaded: Count


class Coverage(Struct, frozen=True, kw_only=True):
    condition: Condition
    reached: bool | None  # None: the server does not tell.
    evidence: str
    probes: Count  # Those under load that met the condition.


class Verification(Struct, frozen=True, kw_only=True):
    engine: str
    workload: str
    load: str
    outcome: Literal["pass", "fail", "unknown"]
    reason: str
    probes: int = 0  # Sent under load.
    unanswered: int = 0  # Of those.
    crosstalk: int = 0  # Replies that held another request's code.
    recall_alone: float | None = None
    recall_loaded: float | None = None
    faults: tuple[Fault, ...] = ()
    # A pass would have caught, 95% of the time, a fault that hits this share of requests with:
    rarest_fault: float | None = None  # cross-talk or garbage,
    rarest_miss: float | None = None  # or any other wrong reply.
    depths: tuple[Recall, ...] = ()
    coverage: tuple[Coverage, ...] = ()
    valid_alone: Count | None = None  # The same requests with tools or a schema, sent both ways.
    valid_loaded: Count | None = None
    notes: tuple[str, ...] = ()

    @property
    def covered(self) -> str:
        """What a small dose of probes that found no fault has covered, in words."""
        if not self.probes:
            return f"There was no time for probes at {self.load}. Run tokendyno verify."
        if self.unanswered == self.probes:
            return f"Probes at {self.load} showed nothing. {self.reason}"
        found = f"{self.probes - self.unanswered:,} probes at {self.load} found no fault"
        if self.unanswered:
            found += f", and {self.unanswered:,} more were refused or ran out of time"
        if not self.recall_alone:
            return f"{found}. The model recalled no code, so they show little."
        deepest = max((each.prompt_tokens for each in self.depths if each.loaded.total), default=0)
        more = "" if self.outcome == "pass" else " That is no pass: for one, run tokendyno verify."
        return f"{found}. Their prompts had up to {deepest:,} tokens.{more}"
