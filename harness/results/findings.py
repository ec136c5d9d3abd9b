"""Holds whether a cell can be trusted, and what limited its speed."""

from enum import StrEnum

from msgspec import Struct

# It ends the name of a workload from which the requests that some engine refused were left out.
SERVED_BY_ALL = " (served by all)"


class Verdict(StrEnum):
    VALID = "valid"
    SUSPECT = "suspect"
    INVALID = "invalid"


class Severity(StrEnum):
    NOTE = "note"  # Marks a figure, and leaves the verdict alone.
    SUSPECT = "suspect"  # The figures need a caveat.
    INVALID = "invalid"  # The figures do not describe the work asked for.


class Finding(Struct, frozen=True, kw_only=True):
    code: str
    severity: Severity
    message: str
    advice: str = ""
    figures: tuple[str, ...] = ()  # Those that it marks, such as "ttft_ms" or "ttft_ms.p99".

    def marks(self, figure: str) -> bool:
        return figure in self.figures or figure.partition(".")[0] in self.figures


class Diagnosis(Struct, frozen=True, kw_only=True):
    """One limit on a cell's speed."""

    # memory_bandwidth, compute, host, front_end, kv_capacity, batch_limit, cpu or unclear.
    # A checkup adds prefix_cache, long_prompts and rate_limit.
    bound: str
    message: str
    advice: str = ""
