"""Keeps workers alive from one load to the next, so that a cell does not pay to start them."""

import asyncio
from contextlib import suppress
from typing import Protocol, Self

from harness import __version__
from harness.load.spec import LoadError
from harness.load.worker_commands import Clock, Time
from harness.load.worker_process import LocalSite, WorkerHandle, WorkerLost

PATIENCE_S = 60.0


class Site(Protocol):
    """A place where workers can run: this machine or a Ray cluster."""

    def check_reach(self, url: str) -> None: ...

    def workers_for(self, wanted: int) -> int: ...

    async def start(self, place: int, patience_s: float) -> WorkerHandle: ...

    def close(self) -> None: ...


class Pool:
    """Holds workers for one load at a time. One that is silent for `patience_s` counts as lost."""

    def __init__(self, patience_s: float = PATIENCE_S) -> None:
        self._patience_s = patience_s
        self._sites: dict[str | None, Site] = {None: LocalSite()}
        self.handles: dict[tuple[str | None, int], WorkerHandle] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(handle.close() for handle in self.handles.values()))
        for site in self._sites.values():
            site.close()

    async def site(self, ray: str | None) -> Site:
        if ray is not None and ray not in self._sites:
            from harness.load.cluster import join

            self._sites[ray] = await join(ray)
        return self._sites[ray]

    async def take(self, count: int, ray: str | None = None) -> list[WorkerHandle]:
        """Give workers that have just answered, replacing any that were lost."""
        ready = (self._ready(ray, place) for place in range(count))
        handles = []
        for outcome in await asyncio.gather(*ready, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            handles.append(outcome)
        return handles

    async def _ready(self, ray: str | None, place: int) -> WorkerHandle:
        handle = self.handles.get((ray, place))
        if handle is not None and handle.alive:
            with suppress(WorkerLost):
                await handle.ask(Clock(), Time)
                return handle
        site = await self.site(ray)
        handle = self.handles[ray, place] = await site.start(place, self._patience_s)
        try:
            hello = await handle.ask(Clock(), Time)
        except WorkerLost as error:
            advice = " Install tokendyno on every node of the cluster." if ray else ""
            raise LoadError(f"A load worker did not start: {error}.{advice}") from None
        if hello.version != __version__:
            raise LoadError(
                f"{hello.host} has tokendyno {hello.version} and this machine has {__version__}. "
                "Install the same version on both."
            )
        return handle
