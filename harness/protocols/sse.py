"""Splits server-sent events out of bytes, however the network happened to cut them."""

MAX_EVENT_BYTES = 4 << 20

_BOM = b"\xef\xbb\xbf"


class EventTooLong(Exception):
    """A line or an event went past MAX_EVENT_BYTES."""


class EventParser:
    """Parses the WHATWG format, skipping comments, unknown fields and stray lines."""

    def __init__(self) -> None:
        self._partial = bytearray()
        self._after_cr = False
        self._name = b""
        self._data: list[bytes] = []
        self._size = 0

    def feed(self, data: bytes) -> list[tuple[bytes, bytes]]:
        """Return the name and data of each event that these bytes complete."""
        # Nearly every read is one whole event on one line, which needs no state.
        end = data.find(b"\n")
        if (
            data[end:] == b"\n\n"
            and data[:6] == b"data: "
            and not (self._size or self._partial or self._after_cr or end > MAX_EVENT_BYTES)
            and data.find(b"\r") < 0
        ):
            return [(b"", data[6:end])]
        events = []
        for line in self._lines(data):
            self._size += len(line)
            if self._size > MAX_EVENT_BYTES:
                raise EventTooLong
            if line.startswith(b"data: "):
                self._data.append(line[6:])
            elif line:
                self._field(line)
            else:
                if self._data:
                    events.append((self._name, b"\n".join(self._data)))
                self._name, self._data, self._size = b"", [], 0
        if self._size + len(self._partial) > MAX_EVENT_BYTES:
            raise EventTooLong
        return events

    def _lines(self, data: bytes) -> list[bytes]:
        if self._after_cr and data:
            self._after_cr = False
            data = data.removeprefix(b"\n")
        if b"\r" in data:
            self._after_cr = data.endswith(b"\r")
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        lines = data.split(b"\n")
        rest = lines.pop()
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        if rest:
            self._partial += rest
        return lines

    def _field(self, line: bytes) -> None:
        name, _, value = line.removeprefix(_BOM).partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data":
            self._data.append(value)
        elif name == b"event":
            self._name = value
        elif name == b"error":  # Older llama.cpp builds have a field of their own.
            self._name = name
            self._data.append(value)
