"""Starts and stops an engine's profiler, either over HTTP or through our CUPTI library."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from harness.engines.client import Client
from harness.profiling.cupti_records import recorded_window_ns, write_trace
from tokendyno_errors import ProfileError

ROUTE_TIMEOUT_S = 600.0  # Writing a trace out can take a minute.
START_TIMEOUT_S = 30.0
FILE_TIMEOUT_S = 60.0
POLL_S = 0.02


class Recording(Struct, frozen=True):
    traces: list[Path]  # One for each rank.
    # The tokens that reached the client between these times are the trace's.
    began_ns: int
    ended_ns: int


class RouteRecorder:
    """Records through the /start_profile and /stop_profile routes, as in vLLM and `ref`."""

    def __init__(self, client: Client, folder: Path) -> None:
        self._client, self._folder = client, folder
        self._earlier: set[Path] = set()
        self._began_ns = 0

    async def start(self) -> None:
        self._earlier = set(self._traces())
        await self._post("/start_profile")
        self._began_ns = time.monotonic_ns()

    async def stop(self) -> Recording:
        await self._post("/stop_profile")
        ended_ns = time.monotonic_ns()  # The engine took no step while it wrote the trace.
        if not await _wait_until(lambda: bool(self._traces()), FILE_TIMEOUT_S / 10):
            raise ProfileError(
                "The engine wrote no trace, and its log may say why. If it runs in a container or "
                f"has profiler settings of its own, it must still write to {self._folder}."
            )
        return Recording(self._traces(), self._began_ns, ended_ns)

    async def _post(self, route: str) -> None:
        reply = await self._client.post(route, timeout_s=ROUTE_TIMEOUT_S)
        if not reply.ok:
            raise ProfileError(f"POST {route} failed: {reply}")

    def _traces(self) -> list[Path]:
        """List the new traces, except that of vLLM's front end, which has no kernels."""
        found = {*self._folder.glob("*.pt.trace.json"), *self._folder.glob("*.pt.trace.json.gz")}
        return sorted(path for path in found - self._earlier if "async_llm" not in path.name)


class CuptiRecorder:
    """Records through our CUPTI library, using the files that cupti_trace.c describes."""

    def __init__(self, folder: Path, device_name: str | None) -> None:
        self._folder, self._device_name = folder, device_name
        self._switch_file = folder / "record"

    async def start(self) -> None:
        for stale in (*self._files("started"), *self._files("records")):
            stale.unlink()
        self._switch_file.touch()
        try:
            if not await _wait_until(lambda: bool(self._files("started")), START_TIMEOUT_S):
                raise ProfileError(
                    "No process of the engine loaded our CUPTI library. It must be a CUDA build "
                    "that runs on this machine, outside any container."
                )
        except BaseException:
            self._switch_file.unlink()
            raise

    async def stop(self) -> Recording:
        self._switch_file.unlink()
        if not await _wait_until(lambda: not self._files("partial"), FILE_TIMEOUT_S):
            raise ProfileError("The engine ended or hung while CUPTI handed over its records.")
        files, trace = self._files("records"), self._folder / "cupti.json.gz"
        window_ns = await asyncio.to_thread(recorded_window_ns, files)
        await asyncio.to_thread(write_trace, files, trace, self._device_name)
        return Recording([trace], *window_ns)

    def _files(self, suffix: str) -> list[Path]:
        return sorted(self._folder.glob(f"*.{suffix}"))


Recorder = RouteRecorder | CuptiRecorder


async def _wait_until(condition: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(POLL_S)
    return True
