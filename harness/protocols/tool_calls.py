"""Puts a stream's pieces together again as the messages and tool calls that a client would get."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from harness.protocols.sse import EventParser
from workloads.body import Json, as_json, as_object, dig, objects


class Call(Struct, array_like=True):
    name: str = ""
    arguments: str = ""


class Message(Struct, array_like=True):
    content: str = ""  # Without reasoning.
    calls: list[Call] = []
    cut_off: bool = False  # At the token limit.


def assemble(reads: Iterable[tuple[int, bytes]]) -> list[Message]:
    """One for each choice of a stream that is known to be whole."""
    messages: dict[str, Message] = {}
    calls: dict[tuple[str, str], Call] = {}
    parser = EventParser()
    for data in (*(data for _, data in reads), b"\n\n"):
        for _, payload in parser.feed(data):
            for choice in objects(as_object(payload).get("choices")):
                index = str(choice.get("index", 0))
                message = messages.setdefault(index, Message())
                message.content += _text(dig(choice, "delta", "content") or choice.get("text"))
                message.cut_off |= choice.get("finish_reason") == "length"
                for piece in _call_pieces(choice):
                    # Some gateways send each call whole, with an id and no index.
                    key = index, str(piece.get("index", piece.get("id", 0)))
                    if key not in calls:
                        message.calls.append(calls.setdefault(key, Call()))
                    _extend(calls[key], piece.get("function"))
    return list(messages.values())


def _call_pieces(choice: Json) -> list[Json]:
    older = dig(choice, "delta", "function_call")
    return objects(dig(choice, "delta", "tool_calls")) or ([{"function": older}] if older else [])


def _extend(call: Call, function: Any) -> None:
    name, arguments = _text(dig(function, "name")), dig(function, "arguments")
    call.name += name if name != call.name else ""  # Some repeat it in every piece.
    call.arguments += as_json(arguments) if isinstance(arguments, dict) else _text(arguments)


def _text(content: Any) -> str:
    parts = (part.get("text") for part in objects(content) if part.get("type") == "text")
    return content if isinstance(content, str) else "".join(map(str, parts))
