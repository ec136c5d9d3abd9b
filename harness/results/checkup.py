"""Holds the answer of a checkup, which `bench URL` gives a running server."""

from msgspec import Struct, field

from harness.results.findings import Diagnosis


class Checkup(Struct, frozen=True, kw_only=True):
    engine: str
    budget_s: float
    token_limit: int
    tokens_sent: int = 0  # Prompts and replies, at most.
    own_workload: bool = False  # The user chose the requests. Otherwise the checkup sized them:
    input_len: int | None = None
    output_len: int | None = None
    one_user_tokens_per_s: float | None = None  # After the first token, with no other request.
    peak_tokens_per_s: float | None = None
    peak_streams: int | None = None
    take_off_streams: int | None = None  # From here on, more streams mostly add latency.
    ended: str = ""  # Why the load went no higher.
    diagnosis: tuple[Diagnosis, ...] = ()  # Each fault that a setting would mend.
    limit: Diagnosis | None = None  # What else stops the throughput from growing. It is no fault.
    ruled_out: tuple[str, ...] = ()  # The bounds of faults that were looked for and not found.
    unchecked: dict[str, str] = field(default_factory=dict)  # The other bounds, each with why.
    see_more: str = ""  # How to let the checkup read the server's own figures.
