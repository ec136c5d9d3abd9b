"""Carries typed msgpack between the scheduler's process and a rank, over one socket."""

import socket
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Struct

from engine_ref.core.plan import Capacity, Masks, Plan, Result

SILENT_HOST_S = 5  # A host whose kernel answers nothing for this long is taken for dead.


class Hello(Struct, tag=True):
    rank: int
    settings: dict[str, str]  # All ranks must have the same.


class Ready(Struct, tag=True):
    capacity: Capacity


class Done(Struct, tag=True):
    result: Result


class Failed(Struct, tag=True):
    reason: str


class Run(Struct, tag=True):
    plan: Plan


class Sample(Struct, tag=True):
    """The masks of the last plan, which only the rank that samples is sent."""

    masks: Masks


class Stop(Struct, tag=True):
    fault: str | None


FromRank = Hello | Ready | Done | Failed
ToRank = Run | Sample | Stop

Incoming = TypeVar("Incoming")


def encode(message: FromRank | ToRank) -> bytes:
    # Callers of `LLM` may put numpy's numbers in their SamplingParams.
    return msgspec.msgpack.encode(message, enc_hook=lambda number: number.item())


class Link(Generic[Incoming]):
    """One end of the socket. When it closes, the other end knows that this process has died."""

    def __init__(self, end: socket.socket, incoming: Any) -> None:
        end.setblocking(True)
        if end.family != socket.AF_UNIX:
            _tune(end)
        self._frames = Connection(end.detach())  # Only the methods that never pickle are used.
        self._decode = msgspec.msgpack.Decoder(incoming, strict=False).decode
        self._sending = threading.Lock()

    def send(self, payload: bytes) -> None:
        with self._sending, suppress(OSError):  # `receive` reports that the other end is gone.
            self._frames.send_bytes(payload)

    def receive(self) -> Incoming | None:
        """Wait for a message. Give None when the other end is gone."""
        try:
            message: Incoming = self._decode(self._frames.recv_bytes())
        except (EOFError, OSError):
            return None
        return message

    def fileno(self) -> int:
        return self._frames.fileno()

    def close(self) -> None:
        self._frames.close()


def _tune(end: socket.socket) -> None:
    """Turn on keep-alive probes, since a host that loses power or its network closes nothing."""
    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 1)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENT_HOST_S * 1000)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
