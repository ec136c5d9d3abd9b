"""Tries each new grammar in a process of its own, before the core sees it.

A schema can make llguidance run for minutes or overflow its stack, and a thread can be neither
stopped nor survived. So the trial has limits, and only its process ends if it passes them.
"""

import os
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from importlib.util import find_spec
from multiprocessing.connection import Connection

from engine_ref.errors import RequestError

MAX_GRAMMAR_BYTES = 512 << 10
MAX_COMPILE_S = 1.0  # Of CPU time, so that a busy machine refuses no more than an idle one.
MAX_MEMORY_BYTES = 2 << 30
STACK_BYTES = 1 << 20  # Less than the core's threads have.
GRAMMARS_KEPT = 128
# A grammar's line may end in a comment that says which part of the request it came from.
LABEL = re.compile(r" // from (.*)$")
PATTERN_ERROR = re.compile(r"regex parse error:\n +(.*)\n.*\nerror: (.*)")
POSITION = re.compile(r"^at (\d+)\(\d+\): (?:failed to compile JSON schema: )?")


class GrammarChecker:
    """Each thread that calls it gets a process, which is kept for the thread's next grammar."""

    def __init__(self) -> None:
        self._local = threading.local()
        self._problem: Callable[[str], str] = lru_cache(GRAMMARS_KEPT)(self._try)

    def check(self, grammar: str) -> None:
        if find_spec("llguidance") is None:
            raise RequestError("Tools and schemas need llguidance: pip install llguidance")
        if len(grammar) > MAX_GRAMMAR_BYTES:
            raise RequestError(
                f"The request's schemas take {len(grammar) >> 10:,} KiB, and the limit is "
                f"{MAX_GRAMMAR_BYTES >> 10} KiB."
            )
        if problem := self._problem(grammar):
            raise RequestError(problem)

    def _try(self, grammar: str) -> str:
        trial = getattr(self._local, "trial", None)
        if trial is None or trial.process.poll() is not None:
            trial = self._local.trial = _TrialProcess()
        try:
            trial.link.send_bytes(grammar.encode())
            return _explained(trial.link.recv_bytes().decode(), grammar)
        except (EOFError, OSError):
            if trial.process.wait() == -signal.SIGPROF:
                return f"The request's schemas take over {MAX_COMPILE_S:g} s to compile."
            return "The request's schemas are too large or too deeply nested to compile."
        except BaseException:  # After Ctrl-C, its answer would be taken for the next grammar's.
            self._local.trial = None
            raise


class _TrialProcess:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-Pm", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the caller. This ends with its link.
            )
        self.link = Connection(ours.detach())
        weakref.finalize(self, _end, self.process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


def _explained(error: str, grammar: str) -> str:
    """Reword llguidance's error, which names a line of the grammar and then quotes it."""
    if not error:
        return ""
    cause, part = error.partition("\n")[0], "the request"
    if position := POSITION.match(cause):
        label = LABEL.search(grammar.split("\n")[int(position[1]) - 1].rpartition("}")[2])
        cause, part = cause[position.end() :], label[1] if label else part
    if pattern := PATTERN_ERROR.search(error):
        cause = f"in the pattern {pattern[1]:.100}, {pattern[2]}"
    return f"The schema of {part} cannot be used: {cause:.300}."


def main(descriptor: str) -> None:
    from llguidance import LLMatcher

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    if hard == resource.RLIM_INFINITY or hard > MAX_MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, hard))
    threading.stack_size(STACK_BYTES)
    link, thread = Connection(int(descriptor)), ThreadPoolExecutor(1)
    try:
        while grammar := link.recv_bytes().decode():
            signal.setitimer(signal.ITIMER_PROF, MAX_COMPILE_S)  # Its signal ends the process.
            error = thread.submit(LLMatcher.validate_grammar, grammar).result()
            signal.setitimer(signal.ITIMER_PROF, 0)
            link.send_bytes(error.encode())
    except (EOFError, OSError):
        pass  # The caller has ended.


if __name__ == "__main__":
    main(*sys.argv[1:])
