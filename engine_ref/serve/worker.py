"""The core's process takes what has arrived, runs a step, sends its tokens, and repeats."""

import gc
import os
import select
import signal
import socket
import sys
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from engine_ref.config import EngineConfig
from engine_ref.core.loop import Engine
from engine_ref.core.messages import Request
from engine_ref.errors import EngineError, RequestError
from engine_ref.serve.channel import (
    Abort,
    Add,
    Answer,
    Ask,
    Channel,
    Failed,
    Ready,
    Refused,
    ToCore,
    Topic,
)
from engine_ref.serve.profiler import Profiler

if TYPE_CHECKING:
    from llguidance import LLMatcher

IDLE_PROBE_S = 1.0
COMPILE_POLL_S = 0.001
COMPILE_THREADS = 4
ORPHAN_GRACE_S = 2.0
OBJECTS_BETWEEN_COLLECTIONS = 50_000


class Worker:
    def __init__(self, engine: Engine, channel: Channel[ToCore], profiler: Profiler) -> None:
        self.engine = engine
        self.channel = channel
        self.profiler = profiler
        self._compiler = ThreadPoolExecutor(COMPILE_THREADS)
        self._compiling: dict[int, tuple[Request, Future[LLMatcher]]] = {}  # By request.

    def run(self) -> None:
        """Run steps until the front end closes its end of the channel."""
        engine, channel = self.engine, self.channel
        channel.send(Ready(engine.limits, engine.info))
        while channel.open:
            if not engine.busy:
                unsent = [channel.socket] if channel.outbox else []
                select.select(
                    [channel.socket],
                    unsent,
                    [],
                    COMPILE_POLL_S if self._compiling else IDLE_PROBE_S,
                )
                engine.probe()
            for message in channel.receive():
                self._obey(message)
            if self._compiling:
                self._add_compiled()
            if engine.busy and (outputs := engine.step()):
                channel.send(outputs)
            elif channel.outbox:
                channel.flush()

    def _obey(self, message: ToCore) -> None:
        match message:
            case Add(request) if request.grammar:
                matcher = self._compiler.submit(self.engine.grammars.matcher, request.grammar)
                self._compiling[request.id] = request, matcher
            case Add(request):
                self._add(request, None)
            case Abort(request_id, _) if request_id in self._compiling:
                self._compiling.pop(request_id)[1].cancel()
            case Abort(request_id, index):
                self.engine.abort(request_id, index)
            case Ask(topic):
                self.channel.send(self._answer(topic))

    def _add_compiled(self) -> None:
        for request, matcher in list(self._compiling.values()):
            if matcher.done():
                del self._compiling[request.id]
                self._add(request, matcher)

    def _add(self, request: Request, matcher: "Future[LLMatcher] | None") -> None:
        try:
            self.engine.add(request, matcher.result() if matcher else None)
        except RequestError as error:
            self.channel.send(Refused(request.id, str(error)))

    def _answer(self, topic: Topic) -> Answer:
        actions = {
            "reset_prefix_cache": self.engine.reset_prefix_cache,
            "start_profile": self.profiler.start,
            "stop_profile": self.profiler.stop,
        }
        if topic == "stats":
            return Answer(self.engine.stats(), self.profiler.running)
        try:
            actions[topic]()
        except (EngineError, OSError) as error:
            return Answer(error=str(error))
        return Answer()


def quieten_garbage_collector() -> None:
    """Make garbage collections rare and short.

    A full collection walks every object that the imports made, and takes many steps' time.
    """
    gc.freeze()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)


def _exit_when_orphaned() -> None:
    """Exit when standard input ends with the parent, even if the core is loading or stuck."""
    os.read(0, 1)
    time.sleep(ORPHAN_GRACE_S)
    os._exit(1)


def main(descriptor: str, config_json: str, profile_dir: str) -> None:
    # These reach the whole process group, and the front end needs the core while it drains.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_when_orphaned, daemon=True).start()
    channel = Channel[ToCore](socket.socket(fileno=int(descriptor)), ToCore)
    channel.socket.set_inheritable(False)
    # A failure is reported before the engine is closed, which a broken engine may be slow to do.
    with ExitStack() as cleanup:
        try:
            gc.disable()  # Collections take a fifth of torch's import, and find nothing.
            from engine_ref.runner.build import build_engine

            gc.freeze()
            gc.enable()
            engine = build_engine(msgspec.json.decode(config_json, type=EngineConfig))
            cleanup.callback(engine.close)
            with suppress(RequestError):  # A request with a grammar will get this error.
                _ = engine.grammars.tokenizer  # Built later, it would stall every stream.
            quieten_garbage_collector()
            profiler = Profiler(Path(profile_dir), on_gpu=engine.info["device"] != "cpu")
            Worker(engine, channel, profiler).run()
        except EngineError as error:
            channel.send(Failed(str(error)))
        except Exception as error:
            traceback.print_exc()
            channel.send(Failed(f"The engine's core failed: {type(error).__name__}: {error}"))


if __name__ == "__main__":
    main(*sys.argv[1:])
