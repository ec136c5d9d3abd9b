"""Reads kv-cache-tester's traces of coding agents, where each record is a whole session."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tokendyno_errors import WorkloadError
from workloads.readers.columns import Row, RowError, quote, seconds, token_count
from workloads.readers.fields import Fields, label, listing
from workloads.readers.length_traces import Keyed, block_tokens, hash_ids
from workloads.request import Request
from workloads.text import read_head

BLOCK_TOKENS = 64
THINK_CAP_S = 60  # Recorded pauses include the hours in which the user was away.
SCOPES = ("local", "global", "per_context")
_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")
_REQUESTS = re.compile(r'"requests"\s*:\s*\[', re.IGNORECASE)


def traces_in(folder: Path) -> tuple[list[Path], list[str]]:
    """List a folder's agent traces by name, with a note that names any other files in it."""
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise WorkloadError(f"Cannot read {folder}: {error.strerror}.") from error
    traces = [path for path in paths if _is_trace(path)]
    if not traces:
        raise WorkloadError(f"{folder} is a folder with no agent traces in it. Give a file.")
    others = [path.name for path in paths if path not in traces]
    return traces, [f"Files left out as not agent traces: {listing(others)}."] if others else []


def _is_trace(path: Path) -> bool:
    is_json = path.name.lower().endswith(_SUFFIXES) and path.is_file()
    return is_json and _REQUESTS.search(read_head(path)) is not None


def read_agent_trace(row: Row, fields: Fields) -> Iterator[Keyed]:
    for request in _Session(row, fields).turns(row.take(["requests"]), agent=0):
        yield None, request


@dataclass
class _Pause:
    """The time since an agent's last reply, and how much of it went to sub-agents."""

    reply_end_s: float | None = None
    delegated_s: float = 0.0

    def until(self, moment_s: float | None) -> float:
        if moment_s is None or self.reply_end_s is None:
            return 0.0
        return max(moment_s - self.reply_end_s, 0.0)


class _Session:
    def __init__(self, trace: Row, fields: Fields) -> None:
        self._fields = fields
        self._number = fields.new_key()
        self._agents = count(1)
        size = token_count(trace.take(["blocksize"]) or BLOCK_TOKENS, "block_size")
        self._block_size = fields.spec.block_size or size
        self._scope = label(trace.take(["hashidscope"]) or "per_context").lower()
        if self._scope not in SCOPES:
            raise RowError(f"hash_id_scope is {quote(self._scope)}. It can be {listing(SCOPES)}.")
        self._blocks = fields.shared_blocks if self._scope == "global" else self._new_blocks()

    def turns(self, entries: object, agent: int, start_s: float = 0.0) -> Iterator[Request]:
        """Yield the requests of one agent and its sub-agents. The first waits for `start_s`."""
        if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
            raise RowError(f"requests is {quote(entries)}, which is not a list of requests.")
        blocks = self._new_blocks() if self._scope == "per_context" else self._blocks
        pause = _Pause()
        for number, entry in enumerate(map(Row.of, entries), start=1):
            try:
                if label(entry.take(["type"])).lower() == "subagent" or "requests" in entry:
                    yield from self._delegate(entry, agent, pause)
                else:
                    yield self._request(entry, agent, blocks, start_s + self._think_s(entry, pause))
                    start_s = 0.0
            except RowError as error:
                raise RowError(f"request {number:,}: {error}") from error
            self._fields.ignore(entry, under="requests[].")

    def _delegate(self, marker: Row, parent: int, pause: _Pause) -> Iterator[Request]:
        """Yield a sub-agent's requests, with any nested ones. The marker's `t` is its end time."""
        end_s, duration_s = _seconds(marker, "t"), _seconds(marker, "durationms", per_s=1e3)
        start_s = pause.until(None if end_s is None or duration_s is None else end_s - duration_s)
        if entries := marker.take(["requests"]):
            waited_s = pause.until(end_s) if duration_s is None else start_s + duration_s
            pause.delegated_s = max(pause.delegated_s, waited_s)
            yield from self.turns(entries, parent or next(self._agents), start_s)

    def _think_s(self, entry: Row, pause: _Pause) -> float:
        """Return the pause before a request, less the wait for sub-agents, which is replayed."""
        start_s, think_s = _seconds(entry, "t"), _seconds(entry, "thinktime")
        think_s = (pause.until(start_s) if think_s is None else think_s) - pause.delegated_s
        reply_s = _seconds(entry, "apitime") or 0.0
        pause.reply_end_s, pause.delegated_s = None if start_s is None else start_s + reply_s, 0.0
        return max(think_s, 0.0)

    def _request(self, entry: Row, agent: int, blocks: dict[int, int], think_s: float) -> Request:
        input_tokens, output_tokens = (token_count(entry.take([key]), key) for key in ("in", "out"))
        ids, tally, spec = hash_ids(entry), self._fields.tally, self._fields.spec
        if output_tokens == 0:
            tally["Empty replies, replayed as one token: {:,}."] += 1
        if spec.think_cap is None and think_s / spec.speedup > THINK_CAP_S:
            tally[f"Think times cut to {THINK_CAP_S} s (think_cap sets another): {{:,}}."] += 1
        return Request(
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            request_class="sub-agent" if agent else "main agent",
            think_ms=round(think_s * 1e3),
            session=self._number,
            agent=agent,
            blocks=tuple(blocks[id_] for id_ in ids),
            block_tokens=block_tokens(len(ids), input_tokens, self._block_size, BLOCK_TOKENS),
        )

    def _new_blocks(self) -> dict[int, int]:
        """Start a scope of hash ids, in which each id gets a block number of its own."""
        return defaultdict(self._fields.new_key)


def _seconds(entry: Row, key: str, per_s: float = 1.0) -> float | None:
    value = entry.take([key])
    return None if value is None else seconds(value, entry.names[key], per_s=per_s)
