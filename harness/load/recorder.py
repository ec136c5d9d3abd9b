"""Writes decoded results into a cell's folder as they come, in the format of records.py."""

import io
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
from numpy.lib import format as npy

from harness.answers.structured_output import grade
from harness.keys import redacted, secrets_of, without_quotes
from harness.load.encoder import Encoder
from harness.load.records import (
    CHUNK,
    CHUNKS_FILE,
    HEADER_FILE,
    REQUEST,
    REQUESTS_FILE,
    UNKNOWN,
    Header,
    Records,
    Table,
    read_records,
)
from harness.load.schedule import Schedule
from harness.load.target import Target
from harness.load.worker_commands import Result
from harness.protocols.chunks import MORE_SHARE, upper_bound
from harness.protocols.outcome import PASSING_STATUSES, Outcome
from harness.protocols.stream import DecodedStream
from workloads.body import Json
from workloads.generate.vocabulary import load_tokenizer
from workloads.request import Request
from workloads.usage import MAX_TOKENS
from workloads.workload import Workload

SAMPLE_CHARACTERS = 300


class Recorder:
    def __init__(self, folder: Path, target: Target, workload: Workload, encoder: Encoder) -> None:
        self._folder = folder
        self._target = target
        self._workload = workload
        self._payloads = encoder.payloads
        self._choices = encoder.choices
        self._prompts_counted = encoder.exact and not encoder.templated
        self._tables: list[Table] = []
        self._chunk_count = 0
        self._samples: dict[str, str] = {}
        self._tenants = _numbered({request.tenant for request in workload.requests})
        self._classes = _numbered({request.request_class for request in workload.requests})
        folder.mkdir(parents=True, exist_ok=True)
        # Earlier records here may still be mapped, and truncating their file would be fatal.
        (folder / CHUNKS_FILE).unlink(missing_ok=True)
        self._write_chunks_header("wb")

    def add(self, results: list[Result], worker: int, clock_offset_ns: int) -> None:
        rows = self._blank_rows([result.index for result in results], worker)
        with (self._folder / CHUNKS_FILE).open("ab") as file:
            for row, result in zip(rows, results, strict=True):
                chunks = self._fill(row, result, clock_offset_ns)
                file.write(chunks.tobytes())
                self._chunk_count += len(chunks)
        self._tables.append(rows)

    def add_missing(self, indexes: list[int], worker: int, outcome: Outcome, why: str) -> None:
        """Add rows for requests that have no result, so that a load never shrinks unnoticed."""
        if indexes:
            rows = self._blank_rows(indexes, worker)
            rows["outcome"] = outcome
            self._tables.append(rows)
            self._samples.setdefault(outcome.cause(0), why)

    def finish(self, header: Header, schedule: Schedule) -> Records:
        requests = np.concatenate([np.empty(0, REQUEST), *self._tables])
        requests = requests[np.argsort(requests["request"])]
        if len(schedule.conversations) < schedule.count:
            _place_in_sessions(requests, self._workload, schedule)
        last_end_ns = int(requests["end_ns"].max(initial=UNKNOWN))
        header = msgspec.structs.replace(
            header,
            end_ns=last_end_ns if last_end_ns > header.start_ns else header.end_ns,
            beams=bool(self._target.body.get("beam_width")),
            refusals=self._target.refused,
            tenants=tuple(self._tenants),
            classes=tuple(self._classes),
            samples=self._samples,
        )
        self._write_chunks_header("r+b")
        np.save(saved := io.BytesIO(), requests)  # On a full disk, numpy's own error has no errno.
        (self._folder / REQUESTS_FILE).write_bytes(saved.getbuffer())
        (self._folder / HEADER_FILE).write_bytes(msgspec.json.format(msgspec.json.encode(header)))
        return read_records(self._folder)

    def _write_chunks_header(self, mode: str) -> None:
        """Write the array's header. numpy pads it, so it can be rewritten as the array grows."""
        header = {"descr": CHUNK.descr, "fortran_order": False, "shape": (self._chunk_count,)}
        with (self._folder / CHUNKS_FILE).open(mode) as file:
            npy.write_array_header_1_0(file, header)  # type: ignore[no-untyped-call, unused-ignore]

    def _blank_rows(self, indexes: list[int], worker: int) -> Table:
        requests = [self._workload.at(index) for index in indexes]
        rows = np.full(len(indexes), UNKNOWN, REQUEST)
        rows["request"] = indexes
        rows["tenant"] = [self._tenants[request.tenant] for request in requests]
        rows["request_class"] = [self._classes[request.request_class] for request in requests]
        rows["asked_input_tokens"] = [request.input_tokens for request in requests]
        rows["least_input_tokens"] = [self._least_input_tokens(request) for request in requests]
        rows["asked_output_tokens"] = [
            UNKNOWN if each.body and each.body.open_ended else each.output_tokens * self._choices
            for each in requests
        ]
        rows["inputs"] = [len(request.inputs) or UNKNOWN for request in requests]
        rows["worker"], rows["choices"] = worker, self._choices
        rows["status"], rows["retokenised"] = 0, False
        return rows

    def _least_input_tokens(self, request: Request) -> int:
        """Give a lower bound on the prompt's tokens: each word is at least one."""
        if request.body:
            return min(len(" ".join(request.body.prose()).split()), request.input_tokens)
        if (text := request.own_text) is None:
            return request.input_tokens - (self._target.prompt_overhead or 0)
        return min(len(text.split()), request.input_tokens)

    def _fill(self, row: np.void, result: Result, clock_offset_ns: int) -> Table:
        reply = result.reply
        row["outcome"], row["status"] = reply.outcome, result.status
        row["due_ns"] = result.due_ns - clock_offset_ns
        row["sent_ns"] = result.sent_ns - clock_offset_ns
        row["end_ns"] = result.end_ns - clock_offset_ns
        if reply.choices > self._choices:  # Beams, or a logged body's own `n`.
            asked = row["asked_output_tokens"] // self._choices * reply.choices
            row["asked_output_tokens"], row["choices"] = max(asked, UNKNOWN), reply.choices
        if reply.outcome > Outcome.CANCELLED:
            self._fill_cause(row, result)
        if reply.messages:
            row["grade"] = grade(self._asked(result.index), reply.messages, reply.output_tokens)
        self._fill_counts(row, reply)
        chunks = _chunks(result.index, reply, _streamed_tokens(row), clock_offset_ns)
        if reply.finished_ns is not None:
            row["finished_ns"] = reply.finished_ns - clock_offset_ns
            row["first_token_ns"] = reply.times_ns[0] - clock_offset_ns
            row["last_token_ns"] = reply.times_ns[-1] - clock_offset_ns
        return chunks

    def _fill_cause(self, row: np.void, result: Result) -> None:
        outcome, refusals, refused = result.reply.outcome, self._target.refused, ""
        said_no = outcome in (Outcome.HTTP_ERROR, Outcome.ERROR_EVENT)
        if refusals and said_no and result.status not in PASSING_STATUSES:
            protocol = self._payloads.protocol(self._workload.at(result.index))
            present = dict(protocol.features(self._asked(result.index)))
            if refused := next((name for name in refusals if name in present), ""):
                row["refusal"] = refusals.index(refused)
        if (cause := outcome.cause(result.status, refused)) not in self._samples:
            self._samples[cause] = self._redacted(result.reply.detail, result.index)

    def _asked(self, index: int) -> Json:
        return self._payloads.fields(self._workload.at(index), index)

    def _fill_counts(self, row: np.void, reply: DecodedStream) -> None:
        if reply.input_tokens is not None:
            row["input_tokens"] = reply.input_tokens
        elif self._prompts_counted:
            row["input_tokens"] = row["asked_input_tokens"]
        if reply.cached_tokens is not None:
            row["cached_tokens"] = reply.cached_tokens
        if reply.drafted_tokens and reply.accepted_tokens is not None:
            row["drafted_tokens"] = reply.drafted_tokens
            row["accepted_tokens"] = min(reply.accepted_tokens, reply.drafted_tokens)
        row["least_output_tokens"] = reply.least_tokens
        row["hidden_tokens"] = reply.hidden_tokens
        row["unexplained_chunks"] = reply.unexplained_chunks
        if reply.output_tokens is not None:
            row["output_tokens"] = reply.output_tokens
            row["most_output_tokens"] = self._most_tokens(reply, reply.output_tokens)
        elif reply.outcome is Outcome.OK and self._target.tokenizer:
            row["output_tokens"], row["retokenised"] = sum(map(self._count, reply.texts)), True
            row["least_output_tokens"] = UNKNOWN

    def _most_tokens(self, reply: DecodedStream, claimed: int) -> int:
        """Give an upper bound on the output, if there are too few chunks to confirm the usage."""
        streamed, chunks = claimed - reply.hidden_tokens, len(reply.times_ns)
        if reply.vouched or not chunks or streamed <= MORE_SHARE * chunks:
            return UNKNOWN
        # Amid the text, an empty chunk may hold as many special tokens as any other chunk holds.
        written, empty = sum(map(bool, reply.sizes)), reply.empty_chunks - reply.unexplained_chunks
        unseen = reply.unexplained_chunks + streamed * empty // max(written + empty, 1)
        count = self._count if self._target.tokenizer else None
        return min(reply.hidden_tokens + upper_bound(reply.texts, unseen, count), MAX_TOKENS)

    def _count(self, text: str) -> int:
        assert self._target.tokenizer is not None
        return len(load_tokenizer(self._target.tokenizer).encode(text, add_special_tokens=False))

    def _redacted(self, text: str, index: int) -> str:
        """Shorten an error, and remove the keys and the user's prompt, which servers may quote."""
        target = self._target
        text = redacted(text, secrets_of(target.request_headers(), url=target.request_url))
        text = without_quotes(text, self._workload.at(index).own_texts)
        return " ".join(text.split())[:SAMPLE_CHARACTERS]


def _place_in_sessions(requests: Table, workload: Workload, schedule: Schedule) -> None:
    """Fill in each request's session and turn. Every lap of an endless load is like the first."""
    lap = np.empty((schedule.count, 3), np.int64)
    for session in schedule.conversations:
        turns = Counter[int]()
        for index in session:
            agent = workload.at(index).agent
            lap[index] = session[0], len(session), turns[agent]
            turns[agent] += 1
    places = requests["request"] % schedule.count
    firsts, requests["session_turns"], requests["turn"] = lap[places].T
    requests["session"] = requests["request"] - places + firsts
    requests["reusable_tokens"] = np.take(workload.reusable, requests["request"], mode="wrap")


def _numbered(names: set[str]) -> dict[str, int]:
    return {name: number for number, name in enumerate(sorted(names))}


def _streamed_tokens(row: np.void) -> int:
    """Count the streamed tokens: the usage, kept within the bounds that the text sets."""
    tokens, most = int(row["output_tokens"]), int(row["most_output_tokens"])
    if most != UNKNOWN:
        tokens = min(tokens, most)
    return max(tokens - int(row["hidden_tokens"]), int(row["least_output_tokens"]))


def _chunks(index: int, reply: DecodedStream, tokens: int, clock_offset_ns: int) -> Table:
    count = len(reply.times_ns)
    chunks = np.empty(count, CHUNK)
    chunks["request"], chunks["choice"] = index, reply.choice_indexes
    chunks["time_ns"] = reply.times_ns
    chunks["time_ns"] -= clock_offset_ns
    if reply.running_tokens:
        chunks["tokens"] = np.diff(reply.running_tokens, prepend=0)
    elif tokens <= count:
        chunks["tokens"] = 1
    elif count:  # Give each chunk one token, and share out the rest by text length.
        ends = np.cumsum(np.maximum(reply.sizes, 1))
        chunks["tokens"] = 1 + np.diff(np.rint(ends / ends[-1] * (tokens - count)), prepend=0)
    return chunks[np.argsort(chunks["choice"], kind="stable")] if reply.choices > 1 else chunks
