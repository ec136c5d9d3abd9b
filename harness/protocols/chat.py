"""OpenAI's Chat Completions API."""

from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from harness.protocols.base import GREETING, TOOL_EXCHANGE, ApiProtocol, Feature
from harness.protocols.chunks import Chunk
from harness.protocols.stream import Decoder, Timings
from harness.protocols.tool_calls import Assembler
from workloads.body import Json, dig, objects
from workloads.usage import valid_count

MAX_PART_DEPTH = 8
PLAIN_ROLES = ("system", "user", "assistant")


class _Delta(Struct, gc=False):
    role: str | None = None
    content: str | list[Any] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[Json] | None = None
    function_call: Json | None = None  # The older form of tool_calls.

    def calls(self) -> list[Json]:
        return self.tool_calls or ([{"function": self.function_call}] if self.function_call else [])


class _Choice(Struct, gc=False):
    index: int = 0
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Json | None = None
    timings: Timings | None = None
    error: Any = None


# It is not strict, because gateways write counts as 20.0 or "20".
_parse_event = msgspec.json.Decoder(_Event, strict=False).decode


class ChoicesDecoder(Decoder):
    """Reads the `choices` of chat and of completions."""

    def ignores_event(self, name: bytes) -> bool:
        return name != b"message"

    def take_event(self, payload: bytes, time_ns: int) -> None:
        event = _parse_event(payload)
        if event.error:
            self.fail(payload)
        running = None
        if event.timings:
            running, self.timings = event.timings.predicted_n, event.timings
        if event.usage:
            running, self.usage = valid_count(event.usage.get("completion_tokens")), event.usage
        for choice in event.choices or ():
            delta = choice.delta
            text = self._written(delta) if delta else choice.text or ""
            if self.assembler:
                _assemble(self.assembler, choice)
            if reason := choice.finish_reason:
                self.finish(reason, payload, choice.index)
            if text or reason or not (delta and delta.role):
                self.chunks.append(Chunk(time_ns, choice.index, text, bool(reason), running))

    def take_whole(self, body: bytes) -> None:
        reply = msgspec.json.decode(body, type=Json)
        for choice in objects(reply.get("choices")):
            choice.setdefault("delta", choice.pop("message", None))
            for index, call in enumerate(objects(dig(choice, "delta", "tool_calls"))):
                call["index"] = index
        self.take_event(msgspec.json.encode(reply), 0)

    def _written(self, delta: _Delta) -> str:
        """Join the text of every channel: reasoning, tool calls and content."""
        if text := delta.reasoning or delta.reasoning_content or "":
            self.reasoned = True
        if delta.tool_calls or delta.function_call:
            self.called_tools = True
            for function in objects([call.get("function") for call in delta.calls()]):
                text += f"{function.get('name') or ''}{function.get('arguments') or ''}"
        content = delta.content or delta.refusal or ""
        if isinstance(content, str):
            return text + content
        self.reasoned |= any(p.get("type") in ("thinking", "reasoning") for p in objects(content))
        return text + _text_of(content)


def _text_of(parts: Any, depth: int = 0) -> str:
    """Join the text of a list of typed parts. A thinking part holds such a list of its own."""
    if isinstance(parts, dict):
        parts = [parts.get(key) for key in ("thinking", "reasoning", "text", "refusal")]
    if isinstance(parts, list) and depth < MAX_PART_DEPTH:
        return "".join(_text_of(part, depth + 1) for part in parts)
    return parts if isinstance(parts, str) else ""


def _assemble(assembler: Assembler, choice: _Choice) -> None:
    delta = choice.delta or _Delta()
    assembler.message(choice.index).content += plain_text(delta.content or choice.text)
    for piece in delta.calls():
        # Some gateways send each call whole, with an id and no index.
        key, function = piece.get("index", piece.get("id", 0)), piece.get("function")
        assembler.add_to_call(key, dig(function, "name"), dig(function, "arguments"), choice.index)


def content_parts(content: Any) -> list[Json]:
    """Give a chat message's content as a list of typed parts."""
    if isinstance(content, str):
        return [{"type": "text", "text": content}] if content else []
    return objects(content)


def plain_text(content: Any) -> str:
    """Join the text parts of a chat message's content."""
    texts = (part.get("text") for part in content_parts(content) if part.get("type") == "text")
    return "".join(map(str, texts))


class Chat(ApiProtocol):
    name = "chat"
    route = "/v1/chat/completions"
    decoder = ChoicesDecoder
    rewrites_logs = False
    limit_fields = ("max_tokens", "max_completion_tokens")
    usage_fields: ClassVar[Json] = {"stream_options": {"include_usage": True}}

    def as_chat(self, fields: Json) -> Json:
        return fields

    def prompt_features(self, fields: Json) -> Iterator[Feature]:
        for message in objects(fields.get("messages")):
            for name, messages in _features_of_message(message):
                yield name, {"messages": messages}


def _features_of_message(message: Json) -> Iterator[tuple[str, list[Json]]]:
    role = message.get("role")
    if role in ("tool", "function") or message.get("tool_calls"):
        yield "tool results", TOOL_EXCHANGE
    elif role not in PLAIN_ROLES:
        yield f"the role {role}", [GREETING | {"role": role}, GREETING]
    else:
        # Some templates insist that the user and the assistant take turns.
        before = [GREETING] if role == "assistant" else []
        after = [] if role == "user" else [GREETING]
        for key, value in message.items():
            if value and key not in GREETING:
                yield f"{key} in messages", [*before, GREETING | {"role": role, key: value}, *after]
    for part in objects(message.get("content")):
        content = [part, *content_parts(GREETING["content"])]
        yield f"{part.get('type')} parts", [{"role": "user", "content": content}]


PROTOCOL = Chat()
