"""Anthropic's Messages API."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct

from harness.protocols.base import GREETING, TOOL_EXCHANGE, ApiProtocol, Feature
from harness.protocols.chat import content_parts, plain_text
from harness.protocols.chunks import Chunk
from harness.protocols.stream import Decoder
from harness.protocols.tool_calls import Call, arguments_text
from harness.urls import same_origin
from workloads.body import Json, as_object, dig, limit_key, objects
from workloads.usage import read_usage

API_VERSION = "2023-06-01"
DEFAULT_LIMIT = 1_024  # The API requires a limit, which a logged chat may lack.
FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}
DATA_URL = re.compile(r"data:([^;,]+)[^,]*;base64,")


class _Piece(Struct, gc=False):
    """A content block, or a delta of one or of the message."""

    type: str = ""
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    name: str | None = None
    input: Any = None
    stop_reason: str | None = None


class _Message(Struct, gc=False):
    content: list[_Piece] | None = None
    stop_reason: str | None = None
    usage: Json | None = None
    error: Any = None


class _Event(Struct, gc=False):
    type: str = ""
    index: int | None = None
    delta: _Piece | None = None
    content_block: _Piece | None = None
    message: _Message | None = None
    usage: Json | None = None
    error: Any = None


_parse_event = msgspec.json.Decoder(_Event, strict=False).decode


class MessagesDecoder(Decoder):
    def __init__(self, graded: bool = False) -> None:
        super().__init__(graded)
        self._calls: dict[int | None, Call] = {}  # By the index of their block.
        self._streamed_calls: set[int | None] = set()

    def ignores_event(self, name: bytes) -> bool:
        if name == b"message_stop":  # The client may hang up before its data is whole.
            self.done = True
        return name in (b"message_stop", b"ping")

    def take_event(self, payload: bytes, time_ns: int) -> None:
        event = _parse_event(payload)
        kind, delta = event.type, event.delta
        if delta and kind == "content_block_delta":
            self._take_delta(delta, event.index, time_ns)
        elif event.content_block:
            self._begin_block(event.content_block, event.index, time_ns)
        elif kind == "message_start" and event.message and event.message.usage:
            # Its output is only a placeholder so far.
            self.usage = event.message.usage | {"output_tokens": None, "total_tokens": None}
        elif kind == "message_delta":
            self._end(delta.stop_reason if delta else None, event.usage, payload, time_ns)
        elif kind == "error" or event.error:
            self.fail(payload)

    def take_whole(self, body: bytes) -> None:
        message = msgspec.json.decode(body, type=_Message, strict=False)
        if message.error:
            self.fail(body)
        for index, block in enumerate(message.content or ()):
            self._begin_block(block, index, 0)
        self._end(message.stop_reason, message.usage, body, 0)

    def _begin_block(self, block: _Piece, index: int | None, time_ns: int) -> None:
        if block.name is not None:  # A call. Those that the server runs itself are not graded.
            self.called_tools = True
            text = block.name + arguments_text(block.input or None)
            self.chunks.append(Chunk(time_ns, 0, text, False, None))
            if self.assembler and block.type == "tool_use":
                self._streamed_calls.discard(index)
                key = len(self.chunks)
                self._calls[index] = self.assembler.add_to_call(key, block.name, block.input)
        elif block.text or block.thinking:
            self._take_delta(block, index, time_ns)

    def _take_delta(self, delta: _Piece, index: int | None, time_ns: int) -> None:
        if (text := delta.text) is not None:
            if self.assembler:
                self.assembler.message().content += text
        elif text := delta.thinking:
            self.reasoned = True
        elif text := delta.partial_json:
            if call := self._calls.get(index):
                # The pieces replace the input that the block began with, which is usually {}.
                call.arguments = call.arguments + text if index in self._streamed_calls else text
                self._streamed_calls.add(index)
        else:
            return  # A signature or a citation is no generated token.
        self.chunks.append(Chunk(time_ns, 0, text, False, None))

    def _end(self, reason: str | None, usage: Json | None, payload: bytes, time_ns: int) -> None:
        if usage:
            self._update_usage(usage)
        if reason:
            self.finish(FINISH_REASONS.get(reason, reason), payload)
            self.chunks.append(Chunk(time_ns, 0, "", True, None))

    def _update_usage(self, usage: Json) -> None:
        """Take the final counts. Some servers write 0 for a prompt that they counted earlier."""
        if read_usage(usage).prompt is None:
            usage = {name: count for name, count in usage.items() if name.startswith("output")}
        self.usage |= {name: count for name, count in usage.items() if count is not None}


class Messages(ApiProtocol):
    name = "messages"
    route = "/v1/messages"
    decoder = MessagesDecoder
    has_ignore_eos = False
    opening_events = 2
    last_line = re.compile(rb"^event: ?message_stop", re.MULTILINE)
    last_word = b"message_stop"
    key_env = "ANTHROPIC_API_KEY"
    own_api = "https://api.anthropic.com"
    base_url_env = "ANTHROPIC_BASE_URL"

    def auth_headers(self, url: str, key: str) -> dict[str, str]:
        headers = {"anthropic-version": API_VERSION} | ({"x-api-key": key} if key else {})
        # vLLM and SGLang look for a bearer token on every route.
        return (
            headers if same_origin(url, self.own_api) else headers | super().auth_headers(url, key)
        )

    def from_chat(self, fields: Json) -> Json:
        body = {key: value for key, value in fields.items() if value is not None}
        body.pop("stream_options", None)
        system, body["messages"] = _conversation(objects(body["messages"]))
        if system:
            body["system"] = system
        body["max_tokens"] = body.pop(key) if (key := limit_key(body)) else DEFAULT_LIMIT
        if stop := body.pop("stop", None):
            body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
        if user := body.pop("user", None):
            body["metadata"] = {"user_id": user}
        if "tools" in body:
            body["tools"] = [_tool(tool) for tool in objects(body["tools"])]
        if choice := _tool_choice(body.pop("tool_choice", None), body):
            body["tool_choice"] = choice
        wanted = body.pop("response_format", None)
        if dig(wanted, "type") in ("json_schema", "json_object"):
            schema = dig(wanted, "json_schema", "schema") or {"type": "object"}
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        return body

    def prompt_features(self, fields: Json) -> Iterator[Feature]:
        for message in objects(fields.get("messages")):
            for block in objects(message.get("content")):
                kind, content = block.get("type"), [block, *content_parts(GREETING["content"])]
                if kind in ("tool_use", "tool_result"):
                    yield "tool results", {"messages": _conversation(TOOL_EXCHANGE)[1]}
                elif message.get("role") == "assistant":
                    turn = {"role": "assistant", "content": content}
                    yield f"{kind} parts", {"messages": [GREETING, turn, GREETING]}
                else:
                    yield f"{kind} parts", {"messages": [{"role": "user", "content": content}]}


def _conversation(chat: list[Json]) -> tuple[str, list[Json]]:
    """Split chat messages into the system prompt and the turns of the user and the assistant."""
    system: list[str] = []
    turns: list[Json] = []
    for message in chat:
        role, content = message.get("role"), message.get("content")
        calls = objects(message.get("tool_calls"))
        if role in ("system", "developer"):
            system.append(plain_text(content))
        elif role == "tool":
            result = {"type": "tool_result", "tool_use_id": message.get("tool_call_id")}
            # The results of parallel calls must share one turn.
            if not turns or turns[-1]["role"] != "user" or isinstance(turns[-1]["content"], str):
                turns.append({"role": "user", "content": []})
            turns[-1]["content"].append(result | {"content": plain_text(content)})
        elif isinstance(content, str) and not calls:
            turns.append({"role": role, "content": content})
        else:
            blocks = [*map(_block, content_parts(content)), *map(_tool_use, calls)]
            turns.append({"role": role, "content": blocks})
    return "\n\n".join(system), turns


def _block(part: Json) -> Json:
    if part.get("type") != "image_url":
        return part
    url = str(dig(part, "image_url", "url") or part.get("image_url"))
    if data := DATA_URL.match(url):
        source = {"type": "base64", "media_type": data[1], "data": url[data.end() :]}
        return {"type": "image", "source": source}
    return {"type": "image", "source": {"type": "url", "url": url}}


def _tool_use(call: Json) -> Json:
    arguments = as_object(arguments_text(dig(call, "function", "arguments")).encode())
    name = dig(call, "function", "name")
    return {"type": "tool_use", "id": call.get("id"), "name": name, "input": arguments}


def _tool(tool: Json) -> Json:
    if not isinstance(function := tool.get("function"), dict):
        return tool
    kept = {key: value for key, value in function.items() if key != "parameters"}
    return kept | {"input_schema": function.get("parameters") or {"type": "object"}}


def _tool_choice(choice: Any, body: Json) -> Json | None:
    """Rewrite chat's tool_choice, and move the body's parallel_tool_calls into it."""
    serial = body.pop("parallel_tool_calls", True) is False and choice != "none"
    if name := dig(choice, "function", "name"):
        choice = {"type": "tool", "name": name}
    elif not isinstance(choice, dict) and (choice or serial):
        choice = {"type": "any" if choice == "required" else choice or "auto"}
    return choice | {"disable_parallel_tool_use": True} if serial else choice or None


PROTOCOL = Messages()
