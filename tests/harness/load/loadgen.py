"""A mock server and a pool of workers, shared by the tests that send real load."""

import asyncio
import itertools

from harness.load.run import run_load
from harness.load.spec import Load
from harness.load.target import Target
from harness.metrics.compute import measure
from harness.mock.behaviour import Behaviour
from harness.verdict.judge import judge
from workloads.request import Request
from workloads.workload import Workload


def fixed(count=8, input_tokens=16, output_tokens=8, **fields):
    request = Request(input_tokens=input_tokens, output_tokens=output_tokens)
    return Workload(name="fixed", requests=(request,) * count, **fields)


class Cell:
    def __init__(self, records, folder, log):
        self.records, self.folder, self.log = records, folder, log
        self.metrics = measure(records)
        self.findings = {finding.code: finding for finding in judge(records, self.metrics)}


class LoadGen:
    def __init__(self, mock, pool, runner, folder):
        self.mock, self.pool, self.runner = mock, pool, runner
        self._folders = (folder / str(number) for number in itertools.count())

    def run(self, load=None, workload=None, *, target=None, meanwhile=None, **options):
        """`target` has fields of Target; `meanwhile` runs once the server has a request."""
        nonce, watcher = options.pop("nonce", "nonce"), options.pop("on_progress", None)
        until, folder = options.pop("until", None), next(self._folders)
        self.mock.behave(Behaviour(**{"ttft_ms": 5, "itl_ms": 1, **options}))
        target = Target(**{"url": self.mock.url, "model": "mock", **(target or {})})
        arguments = (workload or fixed(), load or Load(concurrency=4), nonce, folder, watcher)

        async def run():
            task = asyncio.create_task(run_load(target, *arguments, self.pool, until))
            if meanwhile:
                while not task.done() and not self.mock.log():
                    await asyncio.sleep(0.01)
                await meanwhile(task)
            return await task

        return Cell(self.runner.run(run()), folder, self.mock.log())

    def worker(self, number=0):
        return self.pool.handles[None, number].process
