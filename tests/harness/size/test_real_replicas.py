"""Two servers behind a round-robin router, against the simulator's two.

Engines that share busy cores have no speed of their own, so the reference engine checks what
needs no clock: where each prompt goes, and what is cached there. Mocks check the times.
"""

import asyncio
import itertools
from contextlib import AsyncExitStack, asynccontextmanager

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import tokendyno
from harness.engines.engine import start
from harness.engines.limits import Limits
from harness.engines.spec import parse_spec
from harness.mock.behaviour import Behaviour
from harness.mock.process import mock_server
from harness.plan.reading import make_plan
from harness.plan.schedule import make_schedule
from harness.results.sizing import SlotModel
from harness.size.simulator.simulation import Simulation, metrics_of

PLAIN = {"repeats": 1, "workers": 1, "warmup": 0, "telemetry": False, "agreement": False}


@asynccontextmanager
async def router(urls):
    turns = itertools.cycle(urls)

    async def forward(request):
        url = next(turns) if request.path == "/v1/completions" else urls[0]
        body, headers = await request.read(), {"Content-Type": "application/json"}
        async with session.request(
            request.method, url + request.path, data=body, headers=headers
        ) as reply:
            kind = {"Content-Type": reply.content_type}
            response = web.StreamResponse(status=reply.status, headers=kind)
            await response.prepare(request)
            async for piece in reply.content.iter_any():
                await response.write(piece)
            return response

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", forward)
    async with aiohttp.ClientSession() as session, TestServer(application) as server:
        yield str(server.make_url(""))


async def routed(urls, folder, **flags):
    """The cell that was measured through the router, and a simulator of its load."""
    async with router(urls) as url:
        flags = PLAIN | flags | {"engines": [url]}
        run = await asyncio.to_thread(tokendyno.run, out=folder, **flags)
    (step,) = make_schedule(make_plan(flags=flags)).steps
    return run.results.cells[0], lambda server, replicas: metrics_of(
        Simulation(server, step.workload, step.load, replicas)
    )


@pytest.mark.slow
def test_two_calibrated_engines_cache_what_the_simulator_says(tmp_path):
    limits = Limits(model="synthetic:tiny", context=256, slots=2, kv_bytes=10**8)
    shared = {"workloads": ["shared-prefix scale=0.0625"], "concurrency": 1, "requests": 24}

    async def measure():
        async with AsyncExitStack() as stack:
            logs = (tmp_path / f"{name}.log" for name in "ab")
            engines = await asyncio.gather(*(start(parse_spec("ref"), limits, log) for log in logs))
            for engine in engines:
                stack.push_async_callback(engine.stop)
            urls = [engine.url for engine in engines]
            asked = PLAIN | shared | {"engines": urls[:1], "out": tmp_path / "one", "check": True}
            one = await asyncio.to_thread(tokendyno.size, budget="12s", **asked)
            return one.results, *await routed(urls, tmp_path / "two", **shared)

    one, cell, simulate = asyncio.run(measure())
    assert [check.concurrency for check in one.prediction_checks] == [1, None]
    server = one.calibration[0].server
    assert cell.cached_tokens == simulate(server, 2).cached_tokens
    assert 0 < cell.cached_tokens < simulate(server, 1).cached_tokens


@pytest.mark.slow
def test_two_mocks_are_as_fast_as_the_simulator_says(tmp_path):
    behaviour = Behaviour(ttft_ms=400, itl_ms=100, slots=2)
    load = {"input_len": 8, "output_len": 2, "concurrency": 8, "requests": 16}
    with mock_server(behaviour) as first, mock_server(behaviour) as second:
        cell, simulate = asyncio.run(routed([first.url, second.url], tmp_path, **load))
    server = SlotModel(batch_limit=2, first_ms=400, token_ms=100)
    one, two = (simulate(server, count).output_tokens_per_s for count in (1, 2))
    assert two == pytest.approx(2 * one, rel=0.01)
    # A busy machine can slow them down, but hardly to the pace of one.
    assert one < cell.output_tokens_per_s <= two * 1.01
