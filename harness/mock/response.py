"""Writes one reply of the mock on time, with any fault that it was told to have."""

import asyncio
import time
from typing import Any

from harness.mock.behaviour import Behaviour, Fault, Served
from harness.mock.formats import FORMATS, Counts
from workloads.body import limit_key

VECTOR = (0.5, 0.5, 0.5, 0.5)
NEVER_ENDING = {Fault.ENDLESS_LINE: b"x" * 65_536, Fault.ENDLESS_BODY: b": ping\n\n" * 8_192}
HALFWAY = {
    Fault.ERROR_EVENT,
    Fault.END_EARLY,
    Fault.DISCONNECT,
    Fault.HANG,
    Fault.GARBAGE,
    *NEVER_ENDING,
}
OUTPUT_SHARES = {Fault.NO_TOKENS: 0.0, Fault.SHORT_OUTPUT: 0.5, Fault.LONG_OUTPUT: 2.0}


class MockResponse:
    def __init__(self, body: dict[str, Any], served: Served, behaviour: Behaviour) -> None:
        self._served = served
        self._behaviour = behaviour
        self._format = FORMATS[served.route](body, behaviour.model, f"{served.arrived_ns:016x}")
        self._beams = bool(body.get("beam_width"))
        asked = int(body.get(limit_key(body) or "") or 16)
        self._length = self._delivered(asked)

    def _delivered(self, asked: int) -> int:
        fault = self._served.fault
        return int(asked * OUTPUT_SHARES.get(fault, 1)) if fault else asked

    async def whole(self) -> dict[str, Any]:
        timing = self._behaviour
        await asyncio.sleep((timing.ttft_ms + (self._length - 1) * timing.itl_ms) / 1e3)
        self._count(self._length)
        self._served.finished = True
        return self._format.whole(self._length, self._counts())

    async def embeddings(self, inputs: int) -> dict[str, Any]:
        await asyncio.sleep((self._behaviour.ttft_ms + (inputs - 1) * self._behaviour.itl_ms) / 1e3)
        self._served.finished = True
        count = self._delivered(inputs)
        data = [{"object": "embedding", "index": at, "embedding": VECTOR} for at in range(count)]
        reply = {"object": "list", "model": self._behaviour.model, "data": data}
        return reply | self._format.usage(self._counts())

    async def stream(self, transport: asyncio.Transport) -> bytes:
        """Writes the tokens on time, and returns the events that end the stream."""
        fault = self._served.fault
        if opening := self._format.opening(self._counts()):
            transport.write(_http_chunk(opening))
        await self._write_tokens(transport, self._length // 2 if fault in HALFWAY else self._length)
        if fault in HALFWAY:
            return await self._break_off(transport)
        self._served.finished = True
        return self._format.ending(self._length, self._counts())

    async def _write_tokens(self, transport: asyncio.Transport, length: int) -> None:
        """Write the tokens from timers. A task that awaited each would cost twice the CPU."""
        loop, timing = asyncio.get_running_loop(), self._behaviour
        size = max(length, 1) if self._beams else timing.tokens_per_chunk
        full_chunk = _http_chunk(self._format.tokens(size))
        first_s = time.monotonic() + timing.ttft_ms / 1e3
        written: asyncio.Future[None] = loop.create_future()

        def schedule(done: int) -> None:
            if done == length:
                written.set_result(None)
                return
            upto = min(done + size, length)
            due_s = first_s + (upto - 1) * timing.itl_ms / 1e3
            loop.call_later(due_s - time.monotonic(), write, upto - done, upto)

        def write(tokens: int, upto: int) -> None:
            if written.done() or transport.is_closing():
                return  # The client has hung up, which cancels the handler.
            self._count(tokens)
            transport.write(
                full_chunk if tokens == size else _http_chunk(self._format.tokens(tokens))
            )
            schedule(upto)

        schedule(0)
        await written

    async def _break_off(self, transport: asyncio.Transport) -> bytes:
        match self._served.fault:
            case Fault.ERROR_EVENT:
                return self._format.error("The KV cache is full.")
            case Fault.GARBAGE:
                return b"data: \xff{not json\n\n" + self._format.ending(0, None)
            case Fault.DISCONNECT:
                transport.close()
            case Fault.HANG:
                await asyncio.Event().wait()
            case Fault.ENDLESS_LINE | Fault.ENDLESS_BODY as fault:
                while not transport.is_closing():
                    if not transport.get_write_buffer_size():
                        transport.write(_http_chunk(NEVER_ENDING[fault]))
                    await asyncio.sleep(0.001)
        return self._format.last_event

    def _count(self, tokens: int) -> None:
        served = self._served
        served.last_token_ns = time.monotonic_ns()
        served.first_token_ns = served.first_token_ns or served.last_token_ns
        served.output_tokens += tokens * self._format.choices

    def _counts(self) -> Counts | None:
        """Give the usage that the mock reports, which a fault may falsify."""
        served = self._served
        if served.fault is Fault.NO_USAGE:
            return None
        prompt = served.input_tokens // (2 if served.fault is Fault.SHORT_PROMPT else 1)
        return Counts(
            prompt, prompt if served.fault is Fault.WARM_CACHE else 0, served.output_tokens
        )


def _http_chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
