"""The load and its keys on Messages and Responses, checked against the server's own log."""

import asyncio

import pytest
from aiohttp import web

from harness.engines.engine import StartError, start
from harness.engines.limits import Limits
from harness.engines.preflight import preflight
from harness.engines.spec import EngineSpec
from harness.load.run import run_load
from harness.load.spec import Load
from harness.load.target import Target
from harness.mock.behaviour import Behaviour
from harness.mock.formats import Messages
from harness.mock.server import Mock
from harness.protocols.outcome import Outcome
from tests.harness.engines.fakes import listening
from tests.harness.load.loadgen import fixed

BOTH = pytest.mark.parametrize("endpoint", ["messages", "responses"])
KEY = "sk-ant-Test0123456789"


@BOTH
def test_counts_match_the_servers_and_no_token_is_timed_before_it_was_made(loadgen, endpoint):
    target = {"endpoint": endpoint}
    cell = loadgen.run(Load(concurrency=1), fixed(3), target=target, fault="warm-cache")
    for row, served in zip(cell.records.ok, cell.log, strict=True):
        assert row["input_tokens"] == row["cached_tokens"] == served.input_tokens
        assert row["output_tokens"] == served.output_tokens == 8
        assert row["first_token_ns"] >= served.first_token_ns


@BOTH
@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        ("error-event", Outcome.ERROR_EVENT),
        ("end-early", Outcome.ENDED_EARLY),
        ("garbage", Outcome.MALFORMED_STREAM),
        ("no-tokens", Outcome.NO_TOKENS),
    ],
)
def test_a_broken_stream_is_a_failure(loadgen, endpoint, fault, outcome):
    cell = loadgen.run(None, fixed(2), target={"endpoint": endpoint}, fault=fault)
    assert cell.records.requests["outcome"].tolist() == [outcome] * 2


def load_behind_a_key(folder, seen, **spec):
    @web.middleware
    async def guard(request, handler):
        seen.append(str(request.headers))
        wanted = {"x-api-key": KEY, "anthropic-version": "2023-06-01"}
        if any(request.headers.get(name) != value for name, value in wanted.items()):
            return web.Response(status=401)
        return await handler(request)

    async def run():
        application = Mock(Behaviour(ttft_ms=1, itl_ms=0)).application()
        application.middlewares.append(guard)
        async with listening(application) as port:
            url, limits = f"http://127.0.0.1:{port}", Limits(endpoints=("messages",))
            engine = await start(EngineSpec(url=url, **spec), limits, None)
            target = await preflight(engine, fixed(2), "messages")
            return await run_load(target, fixed(2), Load(concurrency=1), "nonce", folder)

    return asyncio.run(run())


def test_loopback_gets_anthropics_key_and_never_openais(monkeypatch, tmp_path):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-Other0123456789")
    assert len(load_behind_a_key(tmp_path, seen := []).ok) == 2
    assert "sk-Other" not in str(seen)


def test_another_host_gets_the_key_only_when_its_variable_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setattr("harness.protocols.base.is_loopback", lambda url: False)
    with pytest.raises(StartError, match="--api-key-env"):
        load_behind_a_key(tmp_path, seen := [])
    assert seen and KEY not in str(seen)
    assert len(load_behind_a_key(tmp_path, [], api_key_env="ANTHROPIC_API_KEY").ok) == 2


@BOTH
def test_a_cancelled_request_hangs_up_only_after_its_tokens(loadgen, endpoint):
    load = Load(concurrency=2, cancel_share=0.999)
    cell = loadgen.run(load, fixed(2, output_tokens=2), target={"endpoint": endpoint}, fault="hang")
    # Each hangs up after one token, which is also all that the server sends.
    assert cell.records.requests["outcome"].tolist() == [Outcome.CANCELLED] * 2
    assert all(row["first_token_ns"] > 0 for row in cell.records.requests)


def test_a_reply_ends_at_message_stop_although_the_server_keeps_the_body_open(tmp_path):
    async def linger(request):
        wire, response = Messages({}, "mock", "1"), web.StreamResponse()
        await response.prepare(request)
        await response.write(wire.opening(None) + wire.tokens(8) + wire.ending(8, None))
        await released.wait()
        return response

    async def run():
        application = web.Application()
        application.router.add_post("/v1/messages", linger)
        async with listening(application) as port:
            target = Target(url=f"http://127.0.0.1:{port}", model="mock", endpoint="messages")
            records = await run_load(target, fixed(2), Load(concurrency=1), "nonce", tmp_path)
            released.set()
            return records

    released = asyncio.Event()
    assert len(asyncio.run(run()).ok) == 2
