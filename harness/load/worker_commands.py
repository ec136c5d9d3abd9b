"""Defines the commands that the harness sends to a worker, and the answers, in MessagePack."""

from itertools import groupby

from msgspec import Struct

from harness.protocols.stream import DecodedStream


class Expected(Struct, array_like=True, frozen=True, gc=False):
    """The kind of reply that a request should get."""

    protocol: str
    streamed: bool
    vectors: int  # How many embeddings it must hold.
    structured: bool  # The request had tools or a schema, so the reply is graded.


class Turn(Struct, array_like=True, tag=True, gc=False):
    """One request, ready to send."""

    index: int
    url: str
    body: bytes
    expected: Expected
    offset_ns: int  # When it is due, from the start of the load.
    max_reply_bytes: int
    cancel_after: int | None  # Hang up after this many events.
    think_ns: int  # The pause between the end of the turn before it and its start.
    agent: int  # 0 is the main agent.


class LaterTurn(Struct, array_like=True, tag=True, gc=False):
    """A turn of a large session, which is encoded only when the worker asks for it."""

    index: int
    agent: int


# A session's turns, sent one after another except for sub-agents'. Most sessions have one turn.
Conversation = list[Turn | LaterTurn]


def stages_of(conversation: Conversation) -> list[list[Conversation]]:
    """Divide a session into stages. In each, one agent or several sub-agents take their turns."""
    return [
        [list(own) for _, own in groupby(turns, key=lambda turn: turn.agent)]
        for _, turns in groupby(conversation, key=lambda turn: turn.agent > 0)
    ]


def first_turns(stage: list[Conversation]) -> Conversation:
    return [turn for own in stage for turn in own[:1]]


class Result(Struct, array_like=True, gc=False):
    """One request, decoded. Times are on the worker's clock."""

    index: int
    due_ns: int
    sent_ns: int
    end_ns: int
    status: int
    reply: DecodedStream


class Clock(Struct, tag=True):
    """Asks for a Time."""


class Time(Struct):
    now_ns: int
    host: str
    version: str


class Prepare(Struct, tag=True, kw_only=True):
    """Sets up a load."""

    headers: dict[str, str]
    proxy: str | None = None
    keep_alive: bool
    timeout_s: float
    stream_offsets_ns: list[int]  # When each stream of a closed loop starts. Empty in an open one.
    stream_slots: list[int]  # The server's slot for each, if they are pinned.
    stop_offset_ns: int | None
    spool_folder: str | None
    stops_at_rate_limit: bool = False


class Start(Struct, tag=True):
    at_ns: int


class Feed(Struct, tag=True):
    """Adds to the backlog, and asks for a Totals."""

    conversations: list[Conversation]
    last: bool
    stop: bool = False  # Send no more; what is in flight runs to its end.
    turns: list[Turn] = []  # Those that the worker asked for.


class Totals(Struct, kw_only=True):
    """A worker's running totals. Nothing is decoded yet, so each read counts as a token."""

    done: bool = False
    gave_up: bool = False
    rate_limited: bool = False  # It stopped at an HTTP 429.
    backlog: int = 0
    backlog_bytes: int = 0
    wanted: list[int] = []  # The later turns that it will soon need, the most urgent first.
    ended: int = 0
    errors: int = 0
    reads: int = 0
    timed: int = 0  # Ended requests that the two sums below cover.
    ttft_sum_ns: int = 0
    tpot_sum_ns: int = 0
    cpu_s: float = 0.0
    wall_s: float = 0.0
    loop_lag_ms: float = 0.0
    max_loop_lag_ms: float = 0.0


class Collect(Struct, tag=True):
    """Asks for the next Batch. An empty one is the last."""


class Batch(Struct):
    results: list[Result]
    cpu_s: float


Command = Clock | Prepare | Start | Feed | Collect
