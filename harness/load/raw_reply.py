"""Holds a reply's raw bytes and read times, and spools them to a file until the load is over."""

import tempfile
from array import array
from collections.abc import Iterator

import msgspec
from msgspec import Struct, field

from harness.load.frames import FRAME
from harness.load.worker_commands import Expected, Result
from harness.protocols.outcome import Outcome
from harness.protocols.registry import PROTOCOLS
from harness.protocols.stream import DecodedStream, sample


class RawReply(Struct, array_like=True, gc=False):
    """One reply as it arrived. Two flat buffers leave the garbage collector nothing to visit."""

    index: int
    expected: Expected
    due_ns: int
    sent_ns: int
    end_ns: int = 0
    status: int = 0
    outcome: Outcome = Outcome.OK  # As far as HTTP can tell.
    detail: str = ""
    body: bytearray = field(default_factory=bytearray)
    marks: bytearray = field(default_factory=bytearray)  # Two int64 per read: time and end offset.

    def reads(self) -> Iterator[tuple[int, bytes]]:
        body, marks, start = bytes(self.body), array("q", self.marks), 0
        for time_ns, end in zip(marks[::2], marks[1::2], strict=True):
            yield time_ns, body[start:end]
            start = end

    def result(self) -> Result:
        return Result(
            self.index, self.due_ns, self.sent_ns, self.end_ns, self.status, self._reply()
        )

    def _reply(self) -> DecodedStream:
        if self.outcome is Outcome.HTTP_ERROR:
            return DecodedStream(self.outcome, sample(bytes(self.body)) or self.detail)
        reply = self._decode()
        # An error event explains a failure better than the hang-up that followed it.
        complete = reply.done and reply.outcome is Outcome.OK
        if self.outcome is not Outcome.OK and not complete and reply.outcome != Outcome.ERROR_EVENT:
            reply.outcome, reply.detail = self.outcome, self.detail
        return reply

    def _decode(self) -> DecodedStream:
        expected = self.expected
        protocol = PROTOCOLS[expected.protocol]
        if expected.streamed:
            return protocol.decode_stream(self.reads(), expected.structured)
        return protocol.decode_whole(bytes(self.body), expected.structured, expected.vectors)


class Spool:
    """Keeps raw replies in an unnamed file, which disappears however its process ends."""

    def __init__(self, folder: str | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - replay() closes it.

    def add(self, raw: RawReply) -> None:
        data = msgspec.msgpack.encode(raw)
        self._file.write(FRAME.pack(len(data)))
        self._file.write(data)

    def replay(self) -> Iterator[RawReply]:
        with self._file as file:
            file.seek(0)
            while frame := file.read(FRAME.size):
                yield msgspec.msgpack.decode(file.read(FRAME.unpack(frame)[0]), type=RawReply)
