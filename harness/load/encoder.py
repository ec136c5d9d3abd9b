"""Encodes a workload's requests for one server, well before they are due."""

import msgspec

from harness.load.payloads import Payloads
from harness.load.schedule import Schedule
from harness.load.spec import LoadError
from harness.load.target import Target
from harness.load.worker_commands import Expected, Turn
from harness.protocols.registry import protocols_of
from workloads.body import Json, is_structured
from workloads.request import Request
from workloads.workload import Workload

# A reply is cut off past this. A token takes about 250 bytes, or 2,000 with twenty logprobs.
REPLY_BASE_BYTES = 1 << 20
REPLY_BYTES_PER_OUTPUT_TOKEN = 4_096
REPLY_BYTES_PER_INPUT_TOKEN = 256
REPLY_BYTES_PER_EMBEDDING = 512 << 10
UNLIMITED_TOKENS = 32_768
MAX_CHOICES = 1_024


class Encoder:
    def __init__(self, target: Target, workload: Workload, schedule: Schedule, nonce: str) -> None:
        self._target = target
        self._workload = workload
        self._schedule = schedule
        self.payloads = Payloads(target, workload, nonce)
        self.protocols = protocols_of(workload.requests, target.endpoint)
        self.templated = any(protocol.templated for protocol in self.protocols)
        self.exact = self.payloads.exact
        self.choices = _whole_number(target, "n")
        self._most_choices = max(self.choices, _whole_number(target, "beam_width"))

    def turn(self, index: int) -> Turn:
        request = self._workload.at(index)
        protocol, fields = self.payloads.protocol(request), self.payloads.fields(request, index)
        tokens = self._schedule.cancel_after(index)
        return Turn(
            index=index,
            url=self._target.url_of(protocol),
            body=msgspec.json.encode(fields),
            expected=Expected(
                protocol=protocol.name,
                streamed=protocol.generates and bool(fields.get("stream")),
                vectors=len(request.inputs),
                structured=request.body is not None and is_structured(fields),
            ),
            offset_ns=self._schedule.offset_ns(index),
            max_reply_bytes=self._max_reply_bytes(request, fields),
            cancel_after=None if tokens is None else protocol.opening_events + tokens,
            think_ns=request.think_ms * 1_000_000,
            agent=request.agent,
        )

    def _max_reply_bytes(self, request: Request, fields: Json) -> int:
        unlimited = request.body is not None and request.body.unlimited
        asked = fields["n"] if isinstance(fields.get("n"), int) else 1
        choices = min(max(self._most_choices, asked), MAX_CHOICES)
        tokens = UNLIMITED_TOKENS if unlimited else request.output_tokens * choices
        return (
            REPLY_BASE_BYTES
            + REPLY_BYTES_PER_OUTPUT_TOKEN * tokens
            + REPLY_BYTES_PER_INPUT_TOKEN * request.input_tokens
            + REPLY_BYTES_PER_EMBEDDING * len(request.inputs)
        )


def _whole_number(target: Target, name: str) -> int:
    value = target.body.get(name)
    if value is None:
        return 1
    if not isinstance(value, int) or not 1 <= value <= MAX_CHOICES:
        raise LoadError(
            f"The extra body's {name!r} must be from 1 to {MAX_CHOICES:,}, not {value!r}."
        )
    return value
