"""Runs an engine's program: as a server that cannot outlive the harness, or for a query."""

import asyncio
import contextlib
import json
import os
import random
import re
import signal
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

import psutil

from harness.devices.host import module_command
from harness.keys import redact_file, redacted

HOST = "127.0.0.1"
PORTS = range(10_100, 16_000)
GRACE_S = 10
QUERY_TIMEOUT_S = 120
TAIL_LINES = 20
LINE_CHARACTERS = 300
TAIL_BYTES = 1 << 16
# vLLM's last traceback says only that its core failed, and llama.cpp ends on a native backtrace.
# The cause comes before either.
CAUSE = re.compile(r"\w(Error|Exception): |GGML_ASSERT|CUDA error: |^ggml_\w+: not enough space")
COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# The guard learns the group from its input, and acts when that input ends: which it does when the
# harness dies, by kill -9 too. TERM comes first because `docker run` can pass only that on.
# Last, it runs the command in its arguments, which takes the secrets out of the log.
GUARD = """
read group || exit
read -r secrets
read never
kill -s TERM -- "-$group" && sleep 3 && kill -s KILL -- "-$group"
printf %s "$secrets" | "$@"
"""

_handed_out: set[int] = set()


class ServerProcess:
    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        log_path: Path,
        secrets: Sequence[str] = (),
    ) -> None:
        self._secrets = secrets  # A server may log its settings, or the requests that it gets.
        self._log_path = log_path
        self._stopped = False
        log_path.parent.mkdir(parents=True, exist_ok=True)
        with log_path.open("ab") as log:
            self._log_start = log.tell()
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", GUARD, "guard", *module_command("harness.keys"), str(log_path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                bufsize=0,
                start_new_session=True,
            )
            try:
                self._server = subprocess.Popen(
                    command,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
            except BaseException:
                self._dismiss_guard()
                raise
        assert self._guard.stdin is not None
        self._guard.stdin.write(f"{self.pid}\n{json.dumps(list(secrets))}\n".encode())

    @property
    def pid(self) -> int:
        return self._server.pid

    def ending(self) -> str | None:
        """Describe how the process ended, or return None while it runs."""
        code = self._server.poll()
        if code is None:
            return None
        if code == -signal.SIGKILL:
            return "was killed, which the system also does when memory runs out"
        return f"exited with code {code}" if code >= 0 else f"died ({signal.strsignal(-code)})"

    def log(self, limit_bytes: int) -> str:
        """Return the end of this process's log, with secrets hidden."""
        self._hide_secrets()
        return self._read(limit_bytes)

    def _read(self, limit_bytes: int) -> str:
        with self._log_path.open("rb") as log:
            log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - limit_bytes))
            return COLOUR.sub("", log.read().decode(errors="replace"))

    def latest_line(self) -> str:
        """Return the last complete line of the log, or the latest state of a progress bar."""
        text = self._read(TAIL_BYTES)
        lines = [line.strip() for line in re.split(r"[\r\n]", text)[:-1] if line.strip()]
        return redacted(lines[-1], self._secrets)[:LINE_CHARACTERS] if lines else ""

    def log_tail(self) -> str:
        text = self.log(TAIL_BYTES)
        lines = [line[:LINE_CHARACTERS] for line in text.splitlines() if line.strip()]
        earlier, tail = lines[:-TAIL_LINES], lines[-TAIL_LINES:]
        cause = next(filter(CAUSE.search, earlier), None)
        return "\n".join([cause, "...", *tail] if cause else tail)

    async def stop(self) -> None:
        """Send SIGTERM, then SIGKILL, and wait until the processes have freed their GPU memory."""
        if self._stopped:
            return
        self._stopped = True
        processes = family(self.pid) if self._server.poll() is None else []
        try:
            self._signal(signal.SIGTERM)
            await _gone(processes)
        finally:
            self._signal(signal.SIGKILL)
            for process in processes:  # Some leave the group.
                with contextlib.suppress(psutil.Error):
                    process.kill()
            self._dismiss_guard()
            self._hide_secrets()
        await _gone(processes)
        self._server.poll()

    def _hide_secrets(self) -> None:
        """Overwrite secrets in the file, since a partial read could cut one in two."""
        with contextlib.suppress(OSError):
            redact_file(self._log_path, self._secrets)

    def _signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def _dismiss_guard(self) -> None:
        self._guard.kill()
        self._guard.communicate()


def free_port() -> int:
    """Return a free port that this process has not handed out before.

    vLLM takes minutes to open its port, so ours lie below the range from which the system assigns
    ports to other programs.
    """
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            if port not in _handed_out:
                _handed_out.add(port)
                return port
    raise OSError(f"No port from {PORTS.start} to {PORTS.stop} is free")


def listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((HOST, port)) == 0


def family(pid: int) -> list[psutil.Process]:
    """Return a process and all its descendants, or nothing if it has ended."""
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


async def _gone(processes: Sequence[psutil.Process]) -> None:
    deadline = time.monotonic() + GRACE_S
    while any(map(_running, processes)) and time.monotonic() < deadline:
        await asyncio.sleep(0.02)


def _running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def package_version(package: str, program: str) -> str | None:
    """Read a package's version from the program's environment, without importing it."""
    # A virtual environment's python is a link out of it, and pipx's programs are links into one.
    roots = (Path(program).absolute().parent.parent, Path(program).resolve().parent.parent)
    sites = [str(site) for root in roots for site in root.glob("lib/python*/site-packages")]
    found = next(iter(metadata.distributions(name=package, path=sites)), None)
    return found.version if found else None


def unless_set(defaults: Mapping[str, str]) -> dict[str, str]:
    """Return the environment defaults that the user has not set."""
    return {name: value for name, value in defaults.items() if name not in os.environ}


def output_of(*command: str, env: Mapping[str, str] | None = None) -> str:
    """Return the command's standard output, or "" if it cannot be run or hangs."""
    try:
        return subprocess.run(
            command,
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=QUERY_TIMEOUT_S,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
