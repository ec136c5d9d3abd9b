"""Starts the ranks from the scheduler's process, sends each every plan, and ends them all."""

import os
import socket
import subprocess
import sys
import time
import weakref
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import wait
from tempfile import TemporaryDirectory
from typing import NoReturn

import msgspec
import torch

from engine_ref.config import EngineConfig
from engine_ref.core.loop import Engine
from engine_ref.core.messages import Output
from engine_ref.core.plan import Capacity, Masks, Paused, Pending, Plan, Result
from engine_ref.errors import ConfigError, EngineError
from engine_ref.model.config import read_config
from engine_ref.model.files import find_model
from engine_ref.model.shard import Shard
from engine_ref.runner.host import limit_threads
from engine_ref.runner.parallel.link import (
    Done,
    Failed,
    FromRank,
    Hello,
    Link,
    Ready,
    Run,
    Sample,
    Stop,
    encode,
)
from engine_ref.runner.parallel.torchrun import Torchrun


class ParallelEngine(Engine):
    def __init__(self, config: EngineConfig) -> None:
        folder = find_model(config.model)
        layout = Shard(ranks=config.tensor_parallel, stages=config.pipeline_parallel)
        layout.check(read_config(folder))
        self._ranks = Ranks()
        try:
            capacity = self._ranks.start(msgspec.structs.replace(config, model=str(folder)))
        except BaseException as error:
            self._ranks.close(str(error) or "The engine was interrupted as it started.")
            raise
        super().__init__(config, self._ranks, capacity, time.monotonic)

    def step(self) -> list[Output]:
        self._ranks.require_open()
        return super().step()

    def probe(self) -> None:
        if not self.busy:
            self._ranks.receive(timeout_s=0)


class Ranks:
    """Executes plans on the ranks. All get the same plans, and so the same rows and block ids."""

    def __init__(self) -> None:
        self._names: dict[Link[FromRank], str] = {}
        self._links: dict[int, Link[FromRank]] = {}  # By rank.
        self._sampling_rank = 0
        self._submitted = self._finished = 0
        self._fault: str | None = None
        self._resources = ExitStack()
        self._release = weakref.finalize(self, self._resources.close)

    def start(self, config: EngineConfig) -> Capacity:
        size, torchrun = config.world_size, Torchrun.find(config)
        if torchrun and torchrun.rank:
            raise ConfigError("Under torchrun, run `tokendyno serve`. LLM starts its own ranks.")
        self._sampling_rank = size - config.tensor_parallel
        folder = self._resources.enter_context(TemporaryDirectory(prefix="tokendyno-ranks-"))
        local = 1 if torchrun else size
        limit_threads()
        for rank in range(local):
            self._spawn(config, rank, f"{folder}/store", max(1, torch.get_num_threads() // local))
        if torchrun:
            self._store = torchrun.store(is_scheduler=True)  # Kept, as it may be the server.
            for end in torchrun.accept_others(self._store):
                self._add(end, "A rank")
        return self._await_ready()

    def submit(self, plan: Plan) -> Pending:
        payload = encode(Run(plan))
        for link in self._names:
            link.send(payload)
        self._submitted += 1
        return partial(self._result, self._submitted)

    def submit_paused(self, plan: Plan) -> Paused:
        pending = self.submit(plan)

        def resume(masks: Masks) -> Pending:
            self._links[self._sampling_rank].send(encode(Sample(masks)))
            return pending

        return Paused(resume)

    def receive(self, timeout_s: float | None = None) -> list[FromRank]:
        """Give the next message of each rank that has one.

        A failure ends all ranks and is raised.
        """
        self.require_open()
        ready = wait([link.fileno() for link in self._names], timeout_s)
        heard: dict[Link[FromRank], FromRank] = {}
        # A death is reported first, since it causes the other ranks to fail.
        for link, name in self._names.items():
            if link.fileno() in ready:
                heard[link] = link.receive() or self._fail(f"{name} or its host has died.")
        for link, message in heard.items():
            if isinstance(message, Hello):
                self._names[link] = f"Rank {message.rank}"
                self._links[message.rank] = link
            elif isinstance(message, Failed):
                self._fail(f"{self._names[link]} failed: {message.reason}")
        return list(heard.values())

    def require_open(self) -> None:
        if not self._names:
            raise EngineError(self._fault or "The engine is closed.")

    def close(self, fault: str | None = None) -> None:
        self._fault = self._fault or fault
        for link in self._names:
            link.send(encode(Stop(fault)))
        self._names = {}
        self._release()

    def _result(self, step: int) -> Result:
        """Wait for a step's result. Skip earlier results, which Ctrl-C may have left unread."""
        while True:
            for message in self.receive():
                assert isinstance(message, Done)
                self._finished += 1
                if self._finished == step:
                    return message.result

    def _await_ready(self) -> Capacity:
        first: Hello | None = None
        capacities: list[Capacity] = []
        while len(capacities) < len(self._names):
            for message in self.receive():
                if isinstance(message, Hello):
                    first = first or message
                    _check_alike(first, message)
                elif isinstance(message, Ready):
                    capacities.append(message.capacity)
        return capacities[0]

    def _spawn(self, config: EngineConfig, rank: int, store_file: str, threads: int) -> None:
        ours, theirs = socket.socketpair()
        arguments = [msgspec.json.encode(config).decode(), str(rank), str(theirs.fileno())]
        path = {"PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-Pm", "engine_ref.runner.parallel.rank", *arguments, store_file],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={"OMP_NUM_THREADS": str(threads)} | os.environ | path,
                start_new_session=True,  # Ctrl-C is for the caller. A rank ends with its link.
            )
        self._resources.callback(process.wait)
        self._resources.callback(process.kill)
        self._add(ours, f"Rank {rank}")

    def _add(self, end: socket.socket, name: str) -> None:
        link = Link[FromRank](end, FromRank)
        self._resources.callback(link.close)
        self._names[link] = name

    def _fail(self, fault: str) -> NoReturn:
        self.close(fault)
        raise EngineError(fault)


def _check_alike(one: Hello, other: Hello) -> None:
    for name, value in one.settings.items():
        if other.settings.get(name) != value:
            raise ConfigError(
                f"The ranks differ in {name}: {value} on rank {one.rank}, and "
                f"{other.settings.get(name)} on rank {other.rank}. Give every host the same."
            )
