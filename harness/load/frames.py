"""Frames the messages in a socket or a file by putting each one's length before it."""

import asyncio
import struct

FRAME = struct.Struct("<I")


def framed(message: bytes) -> bytes:
    return FRAME.pack(len(message)) + message


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    """Read one message. Raise IncompleteReadError if the other end has closed."""
    (size,) = FRAME.unpack(await reader.readexactly(FRAME.size))
    return await reader.readexactly(size)
