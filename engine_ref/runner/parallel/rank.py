"""A rank's process joins the others, loads a shard, and runs plans until its link ends."""

import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store  # type: ignore[attr-defined]

from engine_ref.config import EngineConfig
from engine_ref.core.plan import Masks, Pending, Plan
from engine_ref.errors import ConfigError, EngineError
from engine_ref.model.checkpoint import SafetensorsCheckpoint
from engine_ref.model.config import read_config
from engine_ref.model.files import find_model
from engine_ref.runner.backends import choose_device, choose_dtype
from engine_ref.runner.build import build_runner
from engine_ref.runner.parallel.link import (
    Done,
    Failed,
    Hello,
    Link,
    Ready,
    Run,
    Sample,
    Stop,
    ToRank,
    encode,
)
from engine_ref.runner.parallel.stage import StageRunner, own_shard
from engine_ref.runner.parallel.torchrun import LOOPBACK, Torchrun, use_interface
from engine_ref.runner.runner import Runner

# A collective starts only once its plan has come, so an idle engine never runs into this.
COLLECTIVE_TIMEOUT = timedelta(minutes=30)


class Place(NamedTuple):
    rank: int
    local_rank: int  # Which of its host's GPUs it takes.
    store: Store
    has_own_terminal: bool = False


class Rank:
    def __init__(self, config: EngineConfig, place: Place, end: socket.socket) -> None:
        self._config, self._place = config, place
        self._link = Link[ToRank](end, ToRank)
        self._plans = SimpleQueue[Plan]()
        self._masks = SimpleQueue[Masks]()

    def run(self) -> None:
        """Run plans for ever. The listening thread ends the process, even if this one is stuck."""
        listener = threading.Thread(target=self._listen, daemon=True)
        listener.start()
        with self._reporting_faults():
            self._work(self._start())
        listener.join()  # Leaving now would make the others fail too, and hide who was first.

    def _start(self) -> Runner:
        config, place = self._config, self._place
        device = _take_device(config, place.local_rank)
        self._link.send(encode(Hello(place.rank, _settings(config, device))))
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(
            backend,
            store=place.store,
            rank=place.rank,
            world_size=config.world_size,
            timeout=COLLECTIVE_TIMEOUT,
        )

        def smallest_pool(num_blocks: int) -> int:
            smallest = torch.tensor([num_blocks], device=device)
            dist.all_reduce(smallest, dist.ReduceOp.MIN)
            return int(smallest)

        runner, capacity = build_runner(config, own_shard(config), StageRunner, smallest_pool)
        capacity.info["ranks"] = (
            f"{config.tensor_parallel} tensor × {config.pipeline_parallel} pipeline, on {backend}"
        )
        self._link.send(encode(Ready(capacity)))
        return runner

    def _work(self, runner: Runner) -> None:
        # It waits for a step while this thread starts the next. A new thread begins on GPU 0.
        device = runner.state.device
        on_own_gpu = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
        reporter = ThreadPoolExecutor(1, initializer=on_own_gpu)
        while True:
            plan = self._plans.get()
            if plan.constrained and runner.model.shard.is_last:
                pending = runner.submit_paused(plan).resume(self._masks.get())
            else:
                pending = runner.submit(plan)
            if runner.model.shard.is_last:
                reporter.submit(self._report, pending)

    def _report(self, pending: Pending) -> None:
        with self._reporting_faults():
            self._link.send(encode(Done(pending())))

    def _listen(self) -> None:
        with self._reporting_faults():
            while isinstance(message := self._link.receive(), Run | Sample):
                if isinstance(message, Run):
                    self._plans.put(message.plan)
                else:
                    self._masks.put(message.masks)
            fault = (message or Stop("The scheduler's process or its host has died.")).fault
            if fault is None:
                os._exit(0)
            if self._place.has_own_terminal:
                print(f"Error: {fault}", file=sys.stderr, flush=True)
        os._exit(1)

    @contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except EngineError as error:
            self._link.send(encode(Failed(str(error))))
        except Exception as error:
            traceback.print_exc()
            self._link.send(encode(Failed(f"{type(error).__name__}: {error}")))


def _take_device(config: EngineConfig, local_rank: int) -> torch.device:
    if config.device != "cpu" and torch.cuda.is_available():
        if local_rank >= (gpus := torch.cuda.device_count()):
            raise ConfigError(
                f"Each rank needs a GPU of its own, and its host has {gpus}. Lower "
                "--tensor-parallel or --pipeline-parallel, or use --device cpu."
            )
        torch.cuda.set_device(local_rank)
    return choose_device(config)


def _settings(config: EngineConfig, device: torch.device) -> dict[str, str]:
    """Give the flags and the model that all ranks must share, with `auto` resolved.

    The model's path may differ.
    """
    shapes = read_config(folder := find_model(config.model))
    dtype = str(choose_dtype(config, shapes, device)).removeprefix("torch.")
    flags = msgspec.structs.asdict(config) | {"device": device.type, "dtype": dtype}
    del flags["model"]
    model = msgspec.structs.asdict(shapes)
    if not config.random_weights:
        model["weights"] = SafetensorsCheckpoint(folder, device, torch.float32).fingerprint()
    return {f"--{name.replace('_', '-')}": str(value) for name, value in flags.items()} | {
        f"the model's {name}": str(value) for name, value in model.items()
    }


def follow(config: EngineConfig, torchrun: Torchrun) -> None:
    """Become one of the ranks that torchrun started beside the server, or on another host."""
    torchrun.choose_interface()
    try:
        store = torchrun.store()
        end = torchrun.connect(store)
    except dist.DistError:
        raise EngineError("Rank 0 ended before this rank could join. See node 0's log.") from None
    # On node 0, torchrun signals the server and the ranks at once, and the server must drain.
    if torchrun.rank == torchrun.local_rank:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    Rank(config, Place(torchrun.rank, torchrun.local_rank, store, has_own_terminal=True), end).run()


def main(config_json: str, rank: str, descriptor: str, store_file: str) -> None:
    """Be a rank that the scheduler's process started."""
    config = msgspec.json.decode(config_json, type=EngineConfig)
    if torchrun := Torchrun.find(config):
        torchrun.choose_interface()
        store = torchrun.store()
    else:
        use_interface(LOOPBACK)
        store = FileStore(store_file, -1)  # A TCPStore would listen on every interface.
    Rank(config, Place(int(rank), int(rank), store), socket.socket(fileno=int(descriptor))).run()


if __name__ == "__main__":
    main(*sys.argv[1:])
