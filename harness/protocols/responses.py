"""Replies that are no chat stream: embeddings, whole completions, and the Responses API's events.

All but embeddings are rewritten as a chat stream, so that one decoder counts and judges them all.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from harness.protocols.outcome import Outcome
from harness.protocols.sse import EventParser
from harness.protocols.stream import MAX_TOKENS, DecodedStream, sample
from workloads.body import Json, as_object, dig, objects

Reads = Iterable[tuple[int, bytes]]  # Each with its time.

ITEM_BEGINS = "response.output_item.added"
ENDINGS = ("response.completed", "response.incomplete", "response.failed")
DELTAS = {
    "response.output_text.delta": "content",
    "response.refusal.delta": "refusal",
    "response.reasoning_text.delta": "reasoning",
    "response.reasoning_summary_text.delta": "reasoning",
}


class _Vector(Struct, gc=False):
    embedding: list[float] | str  # A string is base64.


class _Embeddings(Struct, gc=False):
    data: list[_Vector]
    usage: Json | None = None


def decode_embeddings(body: bytes, inputs: int) -> DecodedStream:
    try:
        reply = msgspec.json.decode(body, type=_Embeddings)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return DecodedStream(Outcome.MALFORMED_REPLY, sample(body) or "The body was empty.")
    if (vectors := sum(bool(each.embedding) for each in reply.data)) != inputs:
        return DecodedStream(Outcome.MALFORMED_REPLY, f"{vectors} vectors for {inputs} inputs.")
    tokens = dig(reply.usage, "prompt_tokens")
    counted = isinstance(tokens, int) and 0 < tokens <= MAX_TOKENS
    return DecodedStream(Outcome.OK, input_tokens=tokens if counted else None, output_tokens=0)


def from_whole(body: bytes, time_ns: int) -> Reads:
    """One event that holds it all. What is no JSON object is passed on, for the decoder to fail."""
    reply = as_object(body)
    if "output" in reply:
        calls = [_call(item, index) for index, item in enumerate(objects(reply["output"]))]
        message = {"content": _output_text(reply), "tool_calls": list(filter(None, calls))}
        reply = _ending(reply, message)
    for choice in objects(reply.get("choices")):
        choice.setdefault("delta", choice.pop("message", None))
        for index, call in enumerate(objects(dig(choice, "delta", "tool_calls"))):
            call["index"] = index
    return [(time_ns, _event(reply) if reply else body)]


def from_responses(reads: Reads) -> Iterator[tuple[int, bytes]]:
    parser, calls = EventParser(), 0
    for time_ns, data in reads:
        for _, payload in parser.feed(data):
            event = as_object(payload)
            kind, delta = str(event.get("type")), Json()
            if kind in DELTAS:
                delta = {DELTAS[kind]: event.get("delta")}
            elif kind == "response.function_call_arguments.delta":
                function = {"arguments": event.get("delta")}
                delta = {"tool_calls": [{"index": calls, "function": function}]}
            elif kind == ITEM_BEGINS and (call := _call(event.get("item"), calls + 1)):
                calls, delta = calls + 1, {"tool_calls": [call]}
            elif kind in ENDINGS:
                yield time_ns, _event(_ending(event.get("response"), {}))
            elif kind == "error" or event.get("error"):
                yield time_ns, _event({"error": event})
            if delta:
                yield time_ns, _event({"choices": [{"delta": delta}]})


def _call(item: Any, index: int) -> Json | None:
    if dig(item, "type") != "function_call":
        return None
    return {"index": index, "function": {key: item.get(key) for key in ("name", "arguments")}}


def _output_text(response: Json) -> str:
    messages = [item for item in objects(response["output"]) if item.get("type") == "message"]
    parts = [part for message in messages for part in objects(message.get("content"))]
    return "".join(str(part.get("text") or "") for part in parts)


def _ending(response: Any, delta: Json) -> Json:
    reason = {"incomplete": "length", "failed": "error"}.get(str(dig(response, "status")), "stop")
    return {
        "error": dig(response, "error"),
        "choices": [{"delta": delta, "finish_reason": reason}],
        "usage": {
            "prompt_tokens": dig(response, "usage", "input_tokens"),
            "completion_tokens": dig(response, "usage", "output_tokens"),
            "prompt_tokens_details": dig(response, "usage", "input_tokens_details"),
            "completion_tokens_details": dig(response, "usage", "output_tokens_details"),
        },
    }


def _event(fields: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(fields)
