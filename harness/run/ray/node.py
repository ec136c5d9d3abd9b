"""Runs one node's part of a plan in a scratch folder, and sends each cell to the harness."""

import asyncio
import os
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from harness.load.frames import framed, read_frame
from harness.plan.schedule import arrange
from harness.plan.steps import LoadStepMaker
from harness.progress import Progress
from harness.results.run import Results
from harness.run.bench import enumerate_cells
from harness.run.interrupts import run_to_end
from harness.run.journal import Journal, Setup
from harness.run.ray.agent import Assignment, Update
from harness.run.runner import open_runner
from tokendyno_errors import UsageError


class Courier:
    """Sends progress, changed results and new files to the harness."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self.journal: Journal | None = None
        self._writer = writer
        self._results: Results | None = None
        self._sizes: dict[Path, int] = {}

    def tell(self, progress: Progress) -> None:
        self.send(Update(progress=progress))

    def send(self, update: Update) -> None:
        if self.journal and (self.journal.results is not self._results or update.done):
            update.results = self._results = self.journal.results
            update.files = self._new_files(self.journal.folder, update.done)
        self._writer.write(framed(msgspec.msgpack.encode(update)))

    def _new_files(self, folder: Path, done: bool) -> dict[str, bytes]:
        """Read the files that changed. A log may hold keys until its engine stops, so it waits."""
        files = {}
        for part in ("cells", "engines", "traces"):
            for path in (folder / part).rglob("*"):
                name = path.relative_to(folder).as_posix()
                whole = path.is_file() and "/." not in name  # Drafts are hidden.
                ready = done or path.suffix != ".log"
                if whole and ready and self._sizes.get(path) != path.stat().st_size:
                    files[name] = path.read_bytes()
                    self._sizes[path] = len(files[name])
        return files


async def carry_out(assignment: Assignment, folder: Path, courier: Courier) -> None:
    schedule = arrange(LoadStepMaker(assignment.plan, None, None), assignment.steps)
    async with open_runner(schedule, Setup(folder, courier.tell)) as runner:
        # The whole run's nonce, labels and finished cells: the same prompts, and no name twice.
        whole, here = assignment.so_far.environment, runner.journal.results.environment
        environment = replace(here, nonce=whole.nonce, engines=whole.engines)
        runner.journal.change(environment=environment, cells=assignment.so_far.cells)
        courier.journal = runner.journal
        await enumerate_cells(runner, assignment.timed)


async def serve(channel: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)
    assignment = msgspec.msgpack.decode(await read_frame(reader), type=Assignment)
    task, courier = asyncio.current_task(), Courier(writer)
    assert task is not None
    abandoned = asyncio.create_task(reader.read())
    abandoned.add_done_callback(lambda _: task.cancel())
    with tempfile.TemporaryDirectory(prefix="tokendyno-node-") as folder:
        error = None
        try:
            await carry_out(assignment, Path(folder), courier)
        except UsageError as mistake:
            error = str(mistake)
        courier.send(Update(done=True, error=error))
    writer.close()
    await writer.wait_closed()


def main() -> None:
    """Serve the socket that is this process's standard input."""
    with suppress(KeyboardInterrupt):
        run_to_end(serve(socket.socket(fileno=os.dup(0))))
