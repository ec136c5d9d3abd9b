"""Joins the pieces of a reply into the text and tool calls that a client would get."""

from typing import Any

from msgspec import Struct

from workloads.body import as_json


class Call(Struct, array_like=True):
    name: str = ""
    arguments: str = ""


class Message(Struct, array_like=True):
    content: str = ""  # Without reasoning.
    calls: list[Call] = []
    cut_off: bool = False  # It ended at the token limit.


class Assembler:
    """Builds one message for each choice of a reply."""

    def __init__(self) -> None:
        self.messages: dict[int, Message] = {}
        self._calls: dict[tuple[int, str], Call] = {}

    def message(self, choice: int = 0) -> Message:
        return self.messages.setdefault(choice, Message())

    def add_to_call(self, key: object, name: Any, arguments: Any, choice: int = 0) -> Call:
        """Add a piece to the call with this key. The first piece begins the call."""
        if (call := self._calls.get((choice, str(key)))) is None:
            call = self._calls[choice, str(key)] = Call()
            self.message(choice).calls.append(call)
        if isinstance(name, str) and name != call.name:  # Some servers repeat it in every piece.
            call.name += name
        call.arguments += arguments_text(arguments)
        return call


def arguments_text(arguments: Any) -> str:
    """Give a call's arguments as JSON text, whether they came as text or as an object."""
    if isinstance(arguments, dict):
        return as_json(arguments)
    return arguments if isinstance(arguments, str) else ""
