"""Carries msgpack between the HTTP process and the core's process, over a socket pair."""

import socket
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from engine_ref.core.messages import Limits, Output, Request, Stats

HEADER_BYTES = 4  # Each message follows its length.
READ_BYTES = 1 << 18

Topic = Literal["stats", "reset_prefix_cache", "start_profile", "stop_profile"]


class Add(Struct, tag=True):
    request: Request


class Abort(Struct, tag=True):
    request_id: int
    index: int | None = None


class Ask(Struct, tag=True):
    """A question or a command. The core answers each one, in order."""

    topic: Topic


class Ready(Struct, tag=True):
    limits: Limits
    info: dict[str, str]


class Answer(Struct, tag=True):
    stats: Stats | None = None
    profiling: bool = False
    error: str | None = None


class Refused(Struct, tag=True):
    request_id: int
    reason: str


class Failed(Struct, tag=True):
    """The reason for the core's exit, sent as its last message."""

    reason: str


ToCore = Add | Abort | Ask
FromCore = list[Output] | Ready | Answer | Refused | Failed  # A list is one step's tokens.

Incoming = TypeVar("Incoming")


class Channel(Generic[Incoming]):
    """One end of the socket pair. It never blocks: unsent bytes wait in `outbox` for a `flush`."""

    def __init__(self, end: socket.socket, incoming: Any) -> None:
        end.setblocking(False)
        self.socket = end
        self.outbox = bytearray()
        self.open = True
        self._inbox = bytearray()
        self._scratch = memoryview(bytearray(READ_BYTES))
        self._encode = msgspec.msgpack.Encoder().encode
        self._decode = msgspec.msgpack.Decoder(incoming).decode

    def send(self, message: ToCore | FromCore) -> None:
        payload = self._encode(message)
        self.outbox += len(payload).to_bytes(HEADER_BYTES)
        self.outbox += payload
        self.flush()

    def flush(self) -> None:
        try:
            del self.outbox[: self.socket.send(self.outbox)]
        except BlockingIOError:
            pass
        except ConnectionError:  # The other end is gone, which `receive` will report.
            self.outbox.clear()

    def receive(self) -> list[Incoming]:
        """Give the whole messages that have arrived, if any."""
        try:
            count = self.socket.recv_into(self._scratch)
        except BlockingIOError:
            return []
        except ConnectionError:
            count = 0
        self.open = count > 0
        inbox = self._inbox
        inbox += self._scratch[:count]

        messages = []
        while len(inbox) >= (end := HEADER_BYTES + int.from_bytes(inbox[:HEADER_BYTES])):
            messages.append(self._decode(inbox[HEADER_BYTES:end]))
            del inbox[:end]
        return messages
