"""Measures, against the mock, how much load this machine's client can generate."""

import tempfile
from pathlib import Path

from msgspec import Struct

from harness.load.run import run_load
from harness.load.spec import Load, LoadError
from harness.load.target import Target
from harness.load.worker_process import MAX_LOCAL_WORKERS, LocalSite
from harness.mock.behaviour import Behaviour
from harness.mock.process import mock_server
from workloads.request import Request
from workloads.workload import Workload

STREAMS = 64
OUTPUT_TOKENS = 128
USABLE_CORE_SHARE = 0.7  # Past this, tokens start to wait for each other.


class ClientCapacity(Struct, frozen=True, kw_only=True):
    tokens_per_s: float  # An estimate for all the workers together, from the cost under load.
    cpu_us_per_token: float  # It includes decoding after the load.
    workers: int  # The most workers that tokendyno starts by default.


async def client_capacity() -> ClientCapacity:
    """Estimate capacity from the CPU cost per token, as one mock cannot saturate every worker."""
    request = Request(input_tokens=128, output_tokens=OUTPUT_TOKENS)
    workload = Workload(name="self-test", requests=(request,) * STREAMS)
    with (
        mock_server(Behaviour(ttft_ms=10, itl_ms=6)) as mock,
        tempfile.TemporaryDirectory() as folder,
    ):
        target, load = Target(url=mock.url, model="mock"), Load(concurrency=STREAMS, workers=1)
        records = await run_load(target, workload, load, "self-test", Path(folder))
        tokens = int(records.ok["output_tokens"].sum())
    if not tokens:
        raise LoadError(f"The client cannot load its own mock server: {records.header.samples}")
    (worker,) = records.header.workers
    workers = LocalSite().workers_for(MAX_LOCAL_WORKERS)
    return ClientCapacity(
        tokens_per_s=workers * USABLE_CORE_SHARE * tokens / worker.cpu_s,
        cpu_us_per_token=1e6 * (worker.cpu_s + worker.decode_cpu_s) / tokens,
        workers=workers,
    )
