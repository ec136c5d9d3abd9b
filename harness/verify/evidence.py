"""The graded replies of one engine under one load, which are all that the decision reads."""

import re
from enum import StrEnum

from msgspec import Struct

from harness.protocols.outcome import PASSING_STATUSES, Outcome
from harness.results.verification import Condition
from harness.verify.probes import Depth, ProbeWriter, holds
from harness.verify.sender import Received

# Control characters, bytes that are not UTF-8, or one character over and over. Sound models
# draw rules and leaders, and a weak one that loses its place in a code may repeat a digit.
GARBAGE = re.compile(r"[\x00-\x08\x0e-\x1f\ufffd]|([^\s\d\-=_*#.~])\1{7}|^(\d)\2{15}")
REPETITION = re.compile(r"(.{2,16}?)\1{7}\s*$", re.DOTALL)
BUSY = (Outcome.TIMEOUT, Outcome.CONNECTION_ERROR)


class Symptom(StrEnum):
    CROSSTALK = "crosstalk"  # Twelve digits of another probe's code.
    MIXED = "mixed"  # Eight digits of one, which chance can explain once in thousands of misses.
    NOT_FINITE = "not_finite"
    GARBAGE = "garbage"
    EARLY_END = "early_end"
    CUT_SHORT = "cut_short"  # It stopped within a code that was right so far.
    ERROR = "error"
    WRONG_CODE = "wrong_code"
    UNANSWERED = "unanswered"  # The server was too busy, or refused the request.


class Reply(Struct, kw_only=True, omit_defaults=True):
    loaded: bool
    depth: Depth | None = None  # None: one of the workload's own requests.
    symptom: Symptom | None = None  # None: it is right.
    conditions: set[Condition] = set()
    prompt_tokens: int | None = None
    # Whether the request was right every time that it was sent again alone. None: it was not.
    right_alone: bool | None = None
    # These are kept only where there is a symptom.
    request: str = ""
    expected: str = ""
    text: str = ""


class Pair(Struct, frozen=True):
    """One request, sent both alone and under load."""

    request: str
    alone: str
    loaded: str


class Graded(Struct, frozen=True):
    """Whether a request with tools or a schema had a valid reply, alone and under load."""

    alone: bool
    loaded: bool
    pair: Pair | None = None  # Kept where only the reply under load is invalid.


class Evidence(Struct, kw_only=True):
    engine: str
    workload: str
    load: str
    streams: int
    longest_context: int  # Of the workload.
    replies: list[Reply] = []  # Of every probe, and of the workload's requests that went wrong.
    pairs: list[Pair] = []  # Of the probes that were sent both ways, and missed under load.
    graded: list[Graded] = []
    repeatable: bool = False  # The same request alone gets the same text, without long reasoning.
    hurried: bool = False  # The model may need room to reason, and there was no time for that.
    logprobs: bool = False  # The server was asked for them, and gave them.
    peak_batch: int = 0
    cancelled: int = 0
    cache_hits: int | None = None  # Probes under load that the server's usage says were cached.
    cached_share: float | None = None  # Of a round's prompt tokens, by the server's metrics.
    preemptions: int | None = None
    finished_round: bool = False  # Every depth and condition has had its probes at least once.
    obstacle: str | None = None  # Why nothing could be sent.
    died: str | None = None


def probe_symptom(got: Received, code: str, writer: ProbeWriter, bare: bool) -> Symptom | None:
    """Grade the reply to a probe. If it is `bare`, the code is the first thing that is due."""
    if symptom := _plain_symptom(got, code, writer):
        return symptom
    if got.outcome is Outcome.CANCELLED:
        return None
    if got.outcome in (Outcome.ENDED_EARLY, Outcome.NO_TOKENS):
        return Symptom.EARLY_END
    if got.outcome is not Outcome.OK:
        refused = got.status in PASSING_STATUSES or 400 <= (got.status or 0) < 500
        return Symptom.UNANSWERED if refused or got.outcome in BUSY else Symptom.ERROR
    if writer.foreign_code(got.text, code, groups=2):
        return Symptom.MIXED
    if GARBAGE.search(got.answer[:-1]):  # The limit may cut the last character in two.
        return Symptom.GARBAGE
    if holds(got.answer, code):
        return None
    # The model's first try at the code counts. After a miss, it may begin the record again.
    written = (got.answer if bare else got.answer.split('="', 1)[-1]).strip()
    if not got.answer.strip():
        return Symptom.EARLY_END
    if got.stopped and written and code.startswith(written):
        return Symptom.CUT_SHORT
    nonsense = not re.search(r"\d", written) and (bare or REPETITION.search(got.answer))
    return Symptom.GARBAGE if nonsense else Symptom.WRONG_CODE


def neighbour_symptom(got: Received, due_tokens: int | None, writer: ProbeWriter) -> Symptom | None:
    """Grade the reply to one of the workload's requests, whose right text nobody knows."""
    if symptom := _plain_symptom(got, "", writer):
        return symptom
    # Ollama ends a stream on purpose when the model repeats itself.
    broke_off = got.outcome is Outcome.ENDED_EARLY and not REPETITION.search(got.text[-256:])
    short = (
        got.outcome is Outcome.OK and due_tokens and (got.output_tokens or due_tokens) < due_tokens
    )
    return Symptom.EARLY_END if broke_off or short else None


def _plain_symptom(got: Received, code: str, writer: ProbeWriter) -> Symptom | None:
    if writer.foreign_code(got.text, code, groups=3):
        return Symptom.CROSSTALK
    return Symptom.NOT_FINITE if got.not_finite else None
