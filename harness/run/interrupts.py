"""Runs the harness so that Ctrl-C, SIGTERM or a closed terminal stops it cleanly."""

import asyncio
import signal
import threading
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


def run_to_end(work: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine. After a signal, let it stop its engines, then raise KeyboardInterrupt."""
    if _loop_is_running():
        return _in_a_thread(work)
    try:
        return asyncio.run(_with_signals(work))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


def _loop_is_running() -> bool:
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


async def _with_signals(work: Coroutine[Any, Any, Result]) -> Result:
    task = asyncio.current_task()
    assert task is not None
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_DFL:  # Else it is nohup's, or the caller's.
                asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    return await work


def _in_a_thread(work: Coroutine[Any, Any, Result]) -> Result:
    """Run a coroutine in another thread, because a notebook's event loop occupies this one."""
    interrupted = Future[None]()

    async def until_interrupted() -> Result:
        task = asyncio.create_task(work)
        asyncio.wrap_future(interrupted).add_done_callback(lambda _: task.cancel())
        return await task

    with _sigint_raising(), ThreadPoolExecutor(1) as executor:
        try:
            return executor.submit(asyncio.run, until_interrupted()).result()
        except KeyboardInterrupt:
            interrupted.set_result(None)
            raise  # Leaving the executor waits for the engines to stop.


@contextmanager
def _sigint_raising() -> Iterator[None]:
    """Make SIGINT raise KeyboardInterrupt, since the blocked event loop cannot handle it."""
    theirs = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(theirs):
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, theirs)
