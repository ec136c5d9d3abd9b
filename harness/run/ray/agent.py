"""The Ray actor that runs one node's part of a plan, and the messages that pass through it."""

import asyncio
import os
import socket

import msgspec
from msgspec import Struct, field

from harness.devices.host import module_command
from harness.load.frames import framed, read_frame
from harness.plan.schema import Plan
from harness.plan.steps import LoadStep
from harness.progress import Progress
from harness.results.run import Results

QUIET_S = 1.0


class Assignment(Struct, kw_only=True):
    plan: Plan  # With this node's engines alone.
    steps: tuple[LoadStep, ...]  # Whole, so that the node needs no workload file.
    so_far: Results
    timed: bool


class More(Struct):
    """Asks for the next Update."""


class Update(Struct, kw_only=True):
    progress: Progress | None = None
    results: Results | None = None  # If they have changed,
    files: dict[str, bytes] = field(default_factory=dict)  # and the run folder's new files.
    done: bool = False
    error: str | None = None


class Agent:
    """Runs a node's part in a child process, which stops its engines when this actor ends."""

    def __init__(self) -> None:
        self._updates: asyncio.Queue[bytes] = asyncio.Queue()
        self._relaying: asyncio.Task[None] | None = None

    async def call(self, message: bytes) -> bytes:
        """Return the next update, or an empty one after a second. The first call starts the run."""
        self._relaying = self._relaying or asyncio.create_task(self._relay(message))
        try:
            async with asyncio.timeout(QUIET_S):
                return await self._updates.get()
        except TimeoutError:
            return msgspec.msgpack.encode(Update())

    async def _relay(self, assignment: bytes) -> None:
        try:
            await self._run(assignment)
        except (asyncio.IncompleteReadError, OSError):
            # If the run ended in order, the harness has heard so and never reads this.
            ending = Update(done=True, error="its process ended unexpectedly")
            self._updates.put_nowait(msgspec.msgpack.encode(ending))

    async def _run(self, assignment: bytes) -> None:
        # Ray holds its workers to one thread, which would cripple an engine on a CPU.
        environment = {name: os.environ[name] for name in os.environ if name != "OMP_NUM_THREADS"}
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = await asyncio.create_subprocess_exec(
                *module_command("harness.run.ray.node"),
                stdin=theirs.fileno(),
                env=environment,
                start_new_session=True,
            )
        reader, writer = await asyncio.open_connection(sock=ours)
        writer.write(framed(assignment))
        while True:
            self._updates.put_nowait(await read_frame(reader))
