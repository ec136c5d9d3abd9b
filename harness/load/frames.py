"""Messages in a socket or a file, each after its length."""

import asyncio
import struct

FRAME = struct.Struct("<I")


def framed(message: bytes) -> bytes:
    return FRAME.pack(len(message)) + message


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    """Raises IncompleteReadError once the other end has gone."""
    (size,) = FRAME.unpack(await reader.readexactly(FRAME.size))
    return await reader.readexactly(size)
