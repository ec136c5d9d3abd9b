"""Announces slow work, such as a download. Every package may import this module.

Such work happens far below the commands, often in a thread, in code that never prints. So it logs
a record when it begins and when it ends, and the command line shows it if it takes long.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

LOG = logging.getLogger("tokendyno.waits")


@dataclass(eq=False)
class Wait:
    what: str  # Such as "downloading Qwen/Qwen3-0.6B".
    so_far: Callable[[], str] = str  # Such as "0.4 of 1.2 GB". Called from another thread.
    began: float = field(default_factory=time.monotonic)
    over: threading.Event = field(default_factory=threading.Event)


@contextmanager
def waiting(what: str, so_far: Callable[[], str] = str) -> Iterator[None]:
    wait = Wait(what, so_far)
    try:
        LOG.debug("began %s", what, extra={"wait": wait})
        yield
    finally:
        wait.over.set()
        LOG.debug("ended %s", what, extra={"wait": wait})


def bytes_so_far(done_bytes: float, total_bytes: float | None = None) -> str:
    done = f"{done_bytes / 1e6:,.0f}"
    return f"{done} of {total_bytes / 1e6:,.0f} MB" if total_bytes else f"{done} MB"
