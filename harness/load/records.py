"""Defines and reads a cell's raw records, from which every figure can be recomputed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from harness.load.spec import Load
from harness.protocols.outcome import Outcome
from tokendyno_errors import UsageError

FORMAT = 1
HEADER_FILE = "load.json"
REQUESTS_FILE = "requests.npy"
CHUNKS_FILE = "chunks.npy"

UNKNOWN = -1  # A time that never came, or a count that nobody gave.

REQUEST = np.dtype(
    [
        ("request", "<i8"),  # Its index in the load, which may go round the workload.
        ("tenant", "<i4"),  # An index into Header.tenants.
        ("request_class", "<i4"),  # An index into Header.classes.
        ("worker", "<i2"),
        ("outcome", "<i2"),
        ("status", "<i2"),  # HTTP.
        ("choices", "<i2"),
        ("due_ns", "<i8"),  # In a closed loop, this is when its stream became free.
        ("sent_ns", "<i8"),
        ("first_token_ns", "<i8"),
        ("last_token_ns", "<i8"),
        ("end_ns", "<i8"),
        ("asked_input_tokens", "<i4"),
        ("asked_output_tokens", "<i4"),  # Over all choices. UNKNOWN: the model decides.
        ("input_tokens", "<i4"),
        ("output_tokens", "<i4"),
        ("cached_tokens", "<i4"),
        ("retokenised", "?"),  # output_tokens is our count of the text, not the server's usage.
        # Older records lack the columns from here on, which then read as UNKNOWN.
        ("finished_ns", "<i8"),  # When generation was over, at the latest.
        ("least_input_tokens", "<i4"),  # What the prompt's text holds, however it is tokenised.
        ("least_output_tokens", "<i4"),  # The streamed text contradicts a usage under this.
        ("most_output_tokens", "<i4"),  # It also contradicts a usage over this.
        ("hidden_tokens", "<i4"),  # Reasoning that output_tokens counts, and was not streamed.
        ("unexplained_chunks", "<i4"),  # Empty chunks before the first text.
        ("inputs", "<i4"),  # How many texts it had to embed.
        ("refusal", "<i2"),  # Why it failed, as an index into Header.refusals.
        ("grade", "i1"),  # Of a reply that had to be a tool call or JSON.
        ("drafted_tokens", "<i4"),  # Tokens that speculative decoding proposed.
        ("accepted_tokens", "<i4"),  # How many of those were accepted.
        # These four are known only where some request follows another.
        ("session", "<i8"),  # The place of its session's first request.
        ("session_turns", "<i4"),  # That session's turns, including any that were not sent.
        ("turn", "<i4"),  # How many turns its own agent had before it.
        ("reusable_tokens", "<i4"),  # Prompt tokens that an unlimited cache would hit.
    ]
)

# Chunks that carried tokens. Those of one choice of one request lie together, in order of time.
CHUNK = np.dtype([("request", "<u4"), ("choice", "<u2"), ("tokens", "<u4"), ("time_ns", "<i8")])

Table = NDArray[Any]  # A structured array.


class WorkerHealth(Struct, frozen=True, kw_only=True):
    host: str
    cpu_s: float = 0.0  # CPU time during the load.
    wall_s: float = 0.0  # How long the load lasted.
    decode_cpu_s: float = 0.0  # CPU time of decoding, after the load.
    loop_lag_ms: float = 0.0  # How long a byte that came at a random moment waited, on average.
    max_loop_lag_ms: float = 0.0
    clock_offset_ns: int = 0  # Its clock minus ours. The records are already corrected.
    clock_uncertainty_ns: int = 0
    lost: str | None = None  # Why the worker was lost, if it was.


class Header(Struct, frozen=True, kw_only=True):
    """The facts that hold for the cell as a whole."""

    format: int = FORMAT
    load: Load
    nonce: str = ""
    start_ns: int
    end_ns: int
    streams: int = 0  # A closed loop's concurrency, or fewer if it had too few requests.
    ramp_ns: int = 0  # A closed loop's first requests were spread over this long.
    chat: bool = False  # The server's template adds tokens to each prompt.
    prompt_overhead: int = 0  # Tokens of a template that asked_input_tokens already include.
    exact_prompts: bool = True  # False: asked_input_tokens are estimates.
    ignore_eos: bool = True
    beams: bool = False  # Beam search, whose replies come whole.
    intended_reuse: float | None = 0.0  # Share of prompt tokens that a cache should hit, if known.
    estimated_reuse: float = 0.0  # The same for real text, where it is not known.
    refusals: tuple[str, ...] = ()  # Features that preflight found the server not to take.
    tenants: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    samples: dict[str, str] = field(default_factory=dict)  # One failure's text for each cause.
    workers: tuple[WorkerHealth, ...] = ()


@dataclass(frozen=True)
class Records:
    """One cell's raw records. All times are time.monotonic_ns() on the harness's host."""

    header: Header
    requests: Table  # Of REQUEST, sorted by request.
    chunks: Table  # Of CHUNK, mapped from disk.

    @property
    def start_ns(self) -> int:
        return self.header.start_ns

    @property
    def end_ns(self) -> int:
        return self.header.end_ns

    @property
    def ok(self) -> Table:
        """Select the requests that succeeded."""
        succeeded: Table = self.requests[self.requests["outcome"] == Outcome.OK]
        return succeeded

    @property
    def sent(self) -> Table:
        """Select the requests that are known to have left the client."""
        left: Table = self.requests[self.requests["sent_ns"] != UNKNOWN]
        return left

    def starts_ns(self, requests: Table) -> NDArray[np.int64]:
        """Give the start times. An open loop uses due times, to count waits in the client."""
        return requests["sent_ns" if self.header.load.concurrency else "due_ns"]

    def chunk_blocks(self, overlap: int = 0, size: int = 1 << 17) -> Iterator[Table]:
        """Yield the chunks in blocks, so that a long run's are never all in memory."""
        for start in range(0, len(self.chunks), size):
            yield self.chunks[start : start + size + overlap]


class _Version(Struct):
    format: int


def read_records(folder: Path) -> Records:
    try:
        text = (folder / HEADER_FILE).read_bytes()
        version = msgspec.json.decode(text, type=_Version).format
        if version > FORMAT:
            raise UsageError(
                f"The records in {folder} have format {version}, and this tokendyno reads up to "
                f"{FORMAT}. Upgrade it."
            )
        header = msgspec.json.decode(text, type=Header)
        requests = _with_every_column(np.load(folder / REQUESTS_FILE))
        chunks = np.load(folder / CHUNKS_FILE, mmap_mode="r")
    except (OSError, EOFError, ValueError, msgspec.DecodeError) as error:
        raise UsageError(f"The raw records in {folder} cannot be read: {error}") from error
    return Records(header, requests, chunks)


def _with_every_column(stored: Table) -> Table:
    requests = np.full(len(stored), UNKNOWN, REQUEST)
    for column in set(stored.dtype.names or ()) & set(REQUEST.names or ()):
        requests[column] = stored[column]
    return requests
