"""Encodes a workload's requests for one server, well before they are due."""

import msgspec

from harness.load.schedule import Schedule
from harness.load.spec import LoadError
from harness.load.target import Target
from harness.load.worker_commands import Expected, Turn
from harness.protocols import embeddings
from harness.protocols.base import ApiProtocol
from harness.protocols.registry import PROTOCOLS, protocol_of, protocols_of
from workloads.body import LIMIT_KEYS, Body, Json, is_structured, limit_key
from workloads.generate.prompts import Prompts
from workloads.request import Request
from workloads.workload import Workload

# A reply is cut off past this. A token takes about 250 bytes, or 2,000 with twenty logprobs.
REPLY_BASE_BYTES = 1 << 20
REPLY_BYTES_PER_OUTPUT_TOKEN = 4_096
REPLY_BYTES_PER_INPUT_TOKEN = 256
REPLY_BYTES_PER_EMBEDDING = 512 << 10
UNLIMITED_TOKENS = 32_768
MAX_CHOICES = 1_024

# Of a log's own fields, only these give way to ours. A user's --body overrides any.
OVERRIDDEN = ("model", "stream", "temperature")


class Payloads:
    """Builds the JSON fields of each request, from generated text or from a log."""

    def __init__(self, target: Target, workload: Workload, nonce: str) -> None:
        self._target = target
        self._workload = workload
        salted = target.cache_salt and workload.has_own_text
        self._salt = nonce if salted and not target.salt_in_prompt else None
        self._salt_in_prompt = salted and target.salt_in_prompt
        self._prompts = Prompts(
            target.tokenizer, nonce, target.prompt_overhead, self._salt_in_prompt
        )
        self._as_ids = (
            target.protocol.takes_token_ids
            and target.prompt_form == "ids"
            and not (workload.has_own_text and target.tokenizer is None)
        )

    @property
    def exact(self) -> bool:
        """Say whether each prompt is known to have its request's length."""
        if self._workload.has_own_text or any(each.images for each in self._workload.requests):
            return False
        return self._as_ids or self._prompts.exact_text

    def protocol(self, request: Request) -> ApiProtocol:
        return protocol_of(request, self._target.endpoint)

    def fields(self, request: Request, index: int) -> Json:
        protocol = self.protocol(request)
        if request.body is None:
            generated = self._generated(request, index, protocol)
            fields = laid_over(self._common(request, protocol), generated)
            fields = laid_over(fields, self._engine_defaults(protocol))
        elif request.body.verbatim:
            fields = request.body.fields()
        else:
            fields = self._adapted(request, request.body, protocol)
        return laid_over(fields, self._target.body)

    def _common(self, request: Request, protocol: ApiProtocol) -> Json:
        fields: Json = {"model": self._target.model}
        if protocol.generates:
            fields |= self._target.stream_fields(protocol)
            if self._workload.temperature is not None:
                fields["temperature"] = self._workload.temperature
        if self._workload.ignore_eos and not (request.body and request.body.open_ended):
            fields["ignore_eos"] = True
        if self._salt:
            fields["cache_salt"] = self._salt
        return fields

    def _engine_defaults(self, protocol: ApiProtocol) -> Json:
        """Give the fields that this kind of server needs in order to generate as the others do."""
        return self._target.defaults if protocol.generates else {}

    def _generated(self, request: Request, index: int, protocol: ApiProtocol) -> Json:
        prompts = self._prompts
        labels = {"user": request.tenant or None, "priority": request.priority}
        if request.inputs:
            return embeddings.PROTOCOL.batch_fields(prompts.inputs(request, index)) | labels
        if protocol.templated:
            fields = protocol.from_chat({"messages": prompts.messages(request, index)} | labels)
        else:
            write = prompts.ids if self._as_ids else prompts.text
            fields = protocol.prompt_fields(write(request, index)) | labels
        return fields | {self._target.limit_field(protocol): request.output_tokens}

    def _adapted(self, request: Request, body: Body, protocol: ApiProtocol) -> Json:
        fields = body.marked(self._prompts.lap_mark(request), tools=self._salt_in_prompt)
        if body.route != protocol.name:
            fields = protocol.from_chat(PROTOCOLS[body.route].as_chat(fields) or fields)
        ours = laid_over(self._common(request, protocol), self._engine_defaults(protocol))
        for key, value in ours.items():
            own = fields.get(key)
            if own is None or key in OVERRIDDEN:
                fields[key] = value
            elif key in protocol.usage_fields and isinstance(own, dict):
                fields[key] = own | value
            elif key == "cache_salt":  # Requests that shared a cache in the log still do.
                fields[key] = f"{own}/{value}"
        if not body.unlimited:
            if self._target.renames_limit:
                fields = {key: value for key, value in fields.items() if key not in LIMIT_KEYS}
            fields[limit_key(fields) or self._target.limit_field(protocol)] = request.output_tokens
        return fields


class Encoder:
    """Turns each request into what a worker needs: its bytes, its time and its expected reply."""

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


def laid_over(fields: Json, top: Json) -> Json:
    """Merge two sets of fields. A None in `top` drops the field, and one in `fields` stays."""
    return {key: value for key, value in (fields | top).items() if top.get(key, True) is not None}
