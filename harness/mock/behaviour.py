"""Describes what the mock is told to do, and what it logs about each request."""

from enum import StrEnum

from msgspec import Struct


class Fault(StrEnum):
    HTTP_ERROR = "http-error"  # 500, quoting the request's Authorization header as some proxies do.
    RATE_LIMIT = "rate-limit"  # 429.
    DROP = "drop"  # Closes the connection without a reply.
    ERROR_EVENT = "error-event"  # Halfway, under HTTP 200.
    END_EARLY = "end-early"  # Halfway, cleanly, with no finish reason.
    DISCONNECT = "disconnect"  # Halfway.
    HANG = "hang"  # Halfway.
    GARBAGE = "garbage"  # Halfway: an event that is not JSON.
    ENDLESS_LINE = "endless-line"
    ENDLESS_BODY = "endless-body"
    NO_TOKENS = "no-tokens"
    SHORT_OUTPUT = "short-output"  # Half the tokens, and a proper ending.
    LONG_OUTPUT = "long-output"  # Twice the tokens.
    SHORT_PROMPT = "short-prompt"  # Counts half the prompt.
    WARM_CACHE = "warm-cache"  # Counts the whole prompt as cached.
    NO_USAGE = "no-usage"


class Behaviour(Struct, frozen=True, kw_only=True):
    """The mock's settings. It serves slots ÷ (ttft + (tokens − 1) × itl) requests per second."""

    ttft_ms: float = 50.0
    itl_ms: float = 10.0
    slots: int = 0  # Requests served at once; the rest queue. 0 is no limit.
    tokens_per_chunk: int = 1
    cold_start_ms: float = 0.0  # Nothing is served for this long after the first request.
    fault: Fault | None = None
    fault_every: int = 1  # The fault hits each request whose number is a multiple of this.
    model: str = "mock"
    tokenizer: str | None = None  # A tokenizer.json to count text with. Else a word is a token.
    refuse: tuple[str, ...] = ()  # A body with one of these keys, at any depth, gets HTTP 400.
    routes: tuple[str, ...] = ()  # If any are given, the other APIs get HTTP 404.
    log_bodies: bool = False


class Served(Struct, kw_only=True):
    """One request, as the server saw it. Times are time.monotonic_ns()."""

    arrived_ns: int
    input_tokens: int
    prompt_crc: int
    options: dict[str, object]  # The body, less its prompt.
    route: str = ""
    body: dict[str, object] | None = None  # The whole of it, with log_bodies.
    fault: Fault | None = None
    first_token_ns: int | None = None
    last_token_ns: int | None = None
    output_tokens: int = 0
    finished: bool = False
