"""A request's raw bytes and read times, and the file where they wait until the load is over."""

import tempfile
from array import array
from collections.abc import Iterator

import msgspec
from msgspec import Struct, field

from harness.load.frames import FRAME
from harness.load.worker_commands import Expected, Result
from harness.protocols.outcome import Outcome
from harness.protocols.responses import Reads, decode_embeddings, from_responses, from_whole
from harness.protocols.stream import DecodedStream, decode, sample
from harness.protocols.tool_calls import assemble


class Trace(Struct, array_like=True, gc=False):
    """Two flat buffers, not an object for each read: the garbage collector has nothing to visit."""

    index: int
    expected: Expected
    due_ns: int
    sent_ns: int
    end_ns: int = 0
    status: int = 0
    outcome: Outcome = Outcome.OK  # As far as HTTP can tell.
    detail: str = ""
    body: bytearray = field(default_factory=bytearray)
    marks: bytearray = field(default_factory=bytearray)  # Two int64 a read: its time and its end.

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
        # What the server said last explains more than the hang-up that followed it.
        complete = reply.done and reply.outcome is Outcome.OK
        if self.outcome is not Outcome.OK and not complete and reply.outcome != Outcome.ERROR_EVENT:
            reply.outcome, reply.detail = self.outcome, self.detail
        return reply

    def _decode(self) -> DecodedStream:
        if self.expected.route == "embeddings":
            return decode_embeddings(bytes(self.body), self.expected.vectors)
        reply = decode(self._as_chat_stream())
        if self.expected.structured and reply.outcome is Outcome.OK:
            reply.messages = assemble(self._as_chat_stream())
        return reply if self.expected.streamed else reply.untimed()

    def _as_chat_stream(self) -> Reads:
        if not self.expected.streamed:
            return from_whole(bytes(self.body), self.end_ns)
        return from_responses(self.reads()) if self.expected.route == "responses" else self.reads()


class Spool:
    """The file has no name, so it goes with its process however that ends."""

    def __init__(self, folder: str | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 - replay() closes it.

    def add(self, trace: Trace) -> None:
        data = msgspec.msgpack.encode(trace)
        self._file.write(FRAME.pack(len(data)))
        self._file.write(data)

    def replay(self) -> Iterator[Trace]:
        with self._file as file:
            file.seek(0)
            while frame := file.read(FRAME.size):
                yield msgspec.msgpack.decode(file.read(FRAME.unpack(frame)[0]), type=Trace)
