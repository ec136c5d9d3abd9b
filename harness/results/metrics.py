"""Holds what the client measured in one cell. A figure that was not measured is None, never 0."""

from msgspec import Struct, field

CONFIDENCE = 0.95  # Of every interval.


class Estimate(Struct, frozen=True):
    """A figure with its 95% interval. One sample gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def half_width(self) -> float | None:
        return None if self.low is None or self.high is None else (self.high - self.low) / 2


class Distribution(Struct, frozen=True, kw_only=True):
    count: int = 0
    mean: float | None = None
    std: float | None = None
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None
    max: float | None = None


class Excess(Struct, frozen=True, kw_only=True):
    """The samples that were over one limit of an SLO."""

    over: int
    clustering: float = 1.0  # About how many were over together. It is 1 if each came by itself.


class Failure(Struct, frozen=True, kw_only=True):
    """Failed requests with one cause."""

    cause: str
    count: int
    sample: str


class Group(Struct, frozen=True, kw_only=True):
    """The figures of one tenant, or of one class of request."""

    name: str
    requests_ok: int
    requests_failed: int
    output_tokens_per_s: float | None
    ttft_ms: Distribution
    tpot_ms: Distribution
    e2e_ms: Distribution
    goodput_per_s: float | None = None
    worst_wait_ms: float | None = None


class Sessions(Struct, frozen=True, kw_only=True):
    """The figures of a load whose requests are turns of sessions."""

    started: int
    completed: int  # Every turn was sent, and succeeded.
    time_ms: Distribution  # Of each completed one: how long it had a request in flight.
    first_ttft_ms: Distribution  # Of an agent's first turn, be it the main one or a sub-agent.
    later_ttft_ms: Distribution
    cache_hit_share: float | None  # Of prompt tokens, by the server's usage.
    ideal_cache_hit_share: float | None  # With an unlimited cache, and no two prompts at once.
    idle_share: float  # Of the cell: the time with no request in flight.


class Metrics(Struct, frozen=True, kw_only=True):
    requests_ok: int = 0
    requests_failed: int = 0
    requests_cancelled: int = 0
    failures: tuple[Failure, ...] = ()
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    token_source: str | None = None  # "usage", or "tokenizer" where we counted the text.
    duration_s: float | None = None
    requests_per_s: float | None = None
    goodput_per_s: float | None = None
    input_tokens_per_s: float | None = None
    output_tokens_per_s: float | None = None
    total_tokens_per_s: float | None = None
    steady_output_tokens_per_s: float | None = None
    late_tokens_per_s: float | None = None  # Per request, over the last fifth of the load.
    steady_window_s: float | None = None
    achieved_concurrency: float | None = None  # Mean requests in flight, ramp and tail included.
    most_streaming: int | None = None  # The most requests that got tokens at one time.
    running_limit: int | None = None  # The same, if others had to wait for one of those to end.
    tokens_per_chunk: float | None = None
    ttft_ms: Distribution = Distribution()
    tpot_ms: Distribution = Distribution()
    itl_ms: Distribution = Distribution()
    e2e_ms: Distribution = Distribution()
    stall_ms: Distribution = Distribution()  # Each request's longest gap between chunks.
    tenants: tuple[Group, ...] = ()
    classes: tuple[Group, ...] = ()
    fairness: float | None = None  # Jain's index over tenants.
    worst_wait_ms: float | None = None  # For a first token, whether or not it ever came.
    inputs_per_s: float | None = None  # Of embeddings, which have no figures of output.
    valid_reply_share: float | None = None  # Of replies that had to be a tool call or JSON.
    replies: dict[str, int] = field(default_factory=dict)  # How many of those got each grade.
    acceptance_rate: float | None = None  # Of drafted tokens, in speculative decoding.
    tokens_per_step: float | None = None
    sessions: Sessions | None = None
    over_limit: dict[str, Excess] = field(default_factory=dict)  # By limit, as "ttft.p99=500ms".

    @property
    def headline(self) -> str:
        """The name of the figure by which engines are ranked and gated."""
        return "output_tokens_per_s" if self.inputs_per_s is None else "input_tokens_per_s"

    @property
    def headline_rate(self) -> float | None:
        rate: float | None = getattr(self, self.headline)
        return rate
