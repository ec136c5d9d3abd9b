"""OpenAI's Responses API."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from harness.protocols.base import GREETING, TOOL_EXCHANGE, ApiProtocol, Feature
from harness.protocols.chat import content_parts, plain_text
from harness.protocols.chunks import Chunk
from harness.protocols.stream import Decoder, Timings
from harness.protocols.tool_calls import Call, arguments_text
from workloads.body import Json, dig, limit_key, objects

TEXT = "response.output_text.delta"
REASONING = ("response.reasoning_text.delta", "response.reasoning_summary_text.delta")
ARGUMENTS = "response.function_call_arguments.delta"
OTHER_TEXT = ("response.refusal.delta", "response.custom_tool_call_input.delta")
FINISH_REASONS = {"completed": "stop", "incomplete": "length", "failed": "error"}


class _Item(Struct, gc=False):
    type: str = ""
    name: str | None = None
    arguments: Any = None
    content: Any = None


class _Response(Struct, gc=False):
    status: str | None = None
    output: list[_Item] | None = None
    usage: Json | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    delta: Any = None
    item: _Item | None = None
    response: _Response | None = None
    timings: Timings | None = None
    error: Any = None


_parse_event = msgspec.json.Decoder(_Event, strict=False).decode


class ResponsesDecoder(Decoder):
    _calls = 0  # Not every server numbers its items, so arguments go to the latest call.

    def take_event(self, payload: bytes, time_ns: int) -> None:
        event = _parse_event(payload)
        kind, delta = event.type, event.delta
        if event.timings:
            self.timings = event.timings
        if isinstance(delta, str):
            self._take_delta(kind, delta, time_ns)
        elif kind == "response.output_item.added" and event.item:
            self._begin_item(event.item, time_ns)
        elif (status := kind.removeprefix("response.")) in FINISH_REASONS:
            self._end(event.response or _Response(), status, payload, time_ns)
        elif kind == "error" or event.error:
            self.fail(payload)

    def take_whole(self, body: bytes) -> None:
        response = msgspec.json.decode(body, type=_Response, strict=False)
        for item in response.output or ():
            self._begin_item(item, 0)
            for part in objects(item.content):
                kind = REASONING[0] if item.type == "reasoning" else TEXT
                self._take_delta(kind, str(part.get("text") or part.get("refusal") or ""), 0)
        self._end(response, "completed", body, 0)

    def _take_delta(self, kind: str, text: str, time_ns: int) -> None:
        if kind == TEXT:
            if self.assembler:
                self.assembler.message().content += text
        elif kind in REASONING:
            self.reasoned |= bool(text)
        elif kind == ARGUMENTS:
            if self.assembler:
                self.assembler.add_to_call(self._calls, None, text)
        elif kind not in OTHER_TEXT:
            return
        self.chunks.append(Chunk(time_ns, 0, text, False, None))

    def _begin_item(self, item: _Item, time_ns: int) -> None:
        if item.type == "function_call":
            self._calls += 1
            self.called_tools = True
            text = (item.name or "") + arguments_text(item.arguments)
            self.chunks.append(Chunk(time_ns, 0, text, False, None))
            if self.assembler:
                self.assembler.add_to_call(self._calls, item.name, item.arguments)

    def _end(self, response: _Response, status: str, payload: bytes, time_ns: int) -> None:
        """Read the finished response. Clients take its calls, and not those of the deltas."""
        self.done, self.usage = True, response.usage or self.usage
        if response.error:
            self.fail(payload)
        self.finish(FINISH_REASONS.get(response.status or status, "error"), payload)
        self.chunks.append(Chunk(time_ns, 0, "", True, None))
        calls = [item for item in response.output or () if item.type == "function_call"]
        if self.assembler and calls:
            self.assembler.message().calls = [
                Call(item.name or "", arguments_text(item.arguments)) for item in calls
            ]


class Responses(ApiProtocol):
    name = "responses"
    route = "/v1/responses"
    decoder = ResponsesDecoder
    limit_fields = ("max_output_tokens",)
    least_limit = 16
    opening_events = 4

    def from_chat(self, fields: Json) -> Json:
        body = {key: value for key, value in fields.items() if value is not None}
        body.pop("stream_options", None)
        body["input"] = [item for each in objects(body.pop("messages")) for item in _items(each)]
        if key := limit_key(body):
            body["max_output_tokens"] = body.pop(key)
        if "tools" in body:
            body["tools"] = [_unnested(tool, "function") for tool in objects(body["tools"])]
        if isinstance(body.get("tool_choice"), dict):
            body["tool_choice"] = _unnested(body["tool_choice"], "function")
        if isinstance(body.get("response_format"), dict):
            body["text"] = {"format": _unnested(body.pop("response_format"), "json_schema")}
        if "reasoning_effort" in body:
            body["reasoning"] = {"effort": body.pop("reasoning_effort")}
        return body

    def prompt_features(self, fields: Json) -> Iterator[Feature]:
        for item in objects(fields.get("input")):
            if item.get("type") == "function_call_output":
                yield "tool results", self.from_chat({"messages": TOOL_EXCHANGE})
            for part in objects(item.get("content")) if item.get("role") == "user" else ():
                content = [part, {"type": "input_text", "text": GREETING["content"]}]
                yield f"{part.get('type')} parts", {"input": [{"role": "user", "content": content}]}


def _unnested(holder: Json, key: str) -> Json:
    """Move the fields that chat keeps under `key` up beside the type."""
    inner = holder.get(key)
    return {"type": holder.get("type")} | inner if isinstance(inner, dict) else holder


def _items(message: Json) -> Iterator[Json]:
    """Turn one chat message into input items."""
    role, content = message.get("role"), message.get("content")
    if role == "tool":
        call_id = message.get("tool_call_id")
        yield {"type": "function_call_output", "call_id": call_id, "output": plain_text(content)}
    elif isinstance(content, list) and role != "assistant":
        yield {"type": "message", "role": role, "content": list(map(_part, content_parts(content)))}
    elif content or not message.get("tool_calls"):
        yield {"type": "message", "role": role, "content": plain_text(content)}
    for call in objects(message.get("tool_calls")):
        function = {key: dig(call, "function", key) for key in ("name", "arguments")}
        yield {"type": "function_call", "call_id": call.get("id")} | function


def _part(part: Json) -> Json:
    if part.get("type") == "image_url":
        url = dig(part, "image_url", "url") or part.get("image_url")
        detail = dig(part, "image_url", "detail") or "auto"
        return {"type": "input_image", "image_url": url, "detail": detail}
    return part | {"type": "input_text"} if part.get("type") == "text" else part


PROTOCOL = Responses()
