"""Servers behind Azure's URLs, a gateway or a proxy. All of them are stand-ins on loopback."""

import asyncio
import os
import socket
from urllib.parse import urlsplit

import pytest
from aiohttp import web

from harness.engines.engine import StartError
from harness.engines.preflight import preflight
from harness.load.client import Client
from harness.load.raw_reply import RawReply
from harness.load.spec import Load
from harness.load.worker_commands import Expected, Prepare, Turn
from harness.plan.schema import PlannedWorkload
from harness.plan.steps import LoadStep
from harness.results.folder import load_results
from tests.harness.engines.fakes import FakeServer, attached, workload
from tests.tokendyno.odd_server import Handler, odd_server, stream
from tokendyno_errors import CheckpointError, PreflightError
from workloads.body import Body, as_json
from workloads.request import Request
from workloads.spec import WorkloadSpec
from workloads.workload import Workload


def target_of(server, body=None, work=None, **spec):
    return attached(server, lambda it: preflight(it, work or workload(), "chat", body), **spec)


class Azure(FakeServer):
    async def handle(self, request):
        if request.headers.get("api-key") != "made-up":
            return web.Response(status=401)
        if request.query.get("api-version") != "2024-10-21":
            return web.Response(status=404)
        return await super().handle(request)


@pytest.mark.parametrize("route", ["", "/chat/completions"])
def test_an_azure_deployment_gets_its_version_and_its_key_header(route, monkeypatch):
    monkeypatch.setenv("MINE", "made-up")
    base, query = "/openai/deployments/gpt-4o", "?api-version=2024-10-21"
    server = Azure(base=base)
    server.routes = {}
    target = target_of(server, path=base + route + query, api_key_env="MINE")
    assert target.request_url.endswith(f"{base}/chat/completions{query}")
    assert target.request_headers()["api-key"] == "made-up"


class Gateway(FakeServer):
    other_routes = 404

    async def handle(self, request):
        if request.path != "/v1/chat/completions":
            return web.Response(status=self.other_routes, headers={"Location": "/elsewhere"})
        body = await request.json()
        if body.get("model") != "support-bot":
            return web.Response(status=404)
        return self.complete(body if "messages" in body else {})


@pytest.fixture
def no_hub(monkeypatch):
    def download(name, weights):
        raise CheckpointError(f"The Hub has no {name}.")

    monkeypatch.setattr("harness.models.resolve.download", download)


@pytest.mark.parametrize("status", [404, 403, 401, 501, 302])
def test_a_gateway_needs_no_list_of_models_and_takes_its_alias(status, no_hub):
    server = Gateway()
    server.other_routes = status
    assert target_of(server, model="support-bot").model == "support-bot"


def test_a_misspelt_model_is_still_refused_where_the_server_lists_its_own(no_hub):
    with pytest.raises(StartError, match="no suport-bot"):
        attached(FakeServer(), model="suport-bot")


@pytest.mark.parametrize("model", [None, "served"])
def test_a_tokenizer_needs_no_model(model, no_hub):
    engine = attached(FakeServer(), model=model, tokenizer="synthetic:tiny")
    assert engine.model.tokenizer.exists() and engine.record.model == "served"


def test_a_refused_temperature_stops_preflight_with_advice_that_works():
    def server():
        return FakeServer(refuse=lambda body: body.get("temperature", 1) != 1 and "only 1")

    with pytest.raises(PreflightError, match=r"""temperature=0.*--body '{"temperature": null}'"""):
        target_of(server())
    assert target_of(server(), {"temperature": None}).body == {"temperature": None}
    assert target_of(server(), work=workload(temperature=1.0)).body == {}


@pytest.mark.parametrize("place", ["log", "plan", "engine"])
def test_warm_up_stays_above_a_thinking_budget(place):
    bodies = {"log": {}, "plan": {}, "engine": {}} | {place: {"thinking": {"budget_tokens": 1024}}}
    body = Body(route="messages", json=as_json({"messages": []} | bodies["log"]))
    work = Workload(name="log", requests=(Request(input_tokens=5, output_tokens=4000, body=body),))
    planned = PlannedWorkload(spec=WorkloadSpec(name="fixed"), body=bodies["plan"])
    warm_up, _ = LoadStep(planned, work, Load(concurrency=1)).warmup(bodies["engine"])
    assert warm_up.requests[0].output_tokens == 1025


@pytest.fixture
def closed_port(monkeypatch):
    """Hold a port that takes no connection, in an environment with no proxy settings."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield closed.getsockname()[1]


@pytest.mark.usefixtures("undrawn")
def test_a_run_goes_through_the_proxy_and_its_report_says_so(cli, monkeypatch, closed_port):
    def as_proxy(handler):
        parsed = parse_request(handler)
        seen.add((urlsplit(handler.path).netloc, handler.headers["Proxy-Authorization"]))
        handler.path = urlsplit(handler.path).path
        return parsed

    seen, parse_request = set(), Handler.parse_request
    monkeypatch.setattr(Handler, "parse_request", as_proxy)
    monkeypatch.setattr("harness.urls.is_loopback", lambda url: False)  # As if it were far away.
    with odd_server(lambda handler, body: handler.answer(200, stream(body))) as flags:
        proxy = flags[1].removeprefix("odd=")
        monkeypatch.setenv("http_proxy", proxy.replace("//", "//me:hunter2@"))
        flags[1] = f"odd=http://127.0.0.1:{closed_port}"
        ended = cli("bench", *flags, "--input-len", 16, "--repeats", 1, "--requests", 2)
    assert load_results("run").cells[0].requests_ok == 2
    assert seen == {(f"127.0.0.1:{closed_port}", "Basic bWU6aHVudGVyMg==")}
    assert f"through the proxy {proxy}," in " ".join(ended.out.split())
    assert "hunter2" not in ended.out + ended.err + repr(load_results("run"))


def test_a_proxy_that_opens_a_tunnel_is_not_shown_the_key(closed_port):
    async def ask():
        async def refuse(reader, writer):
            heard.append(await reader.readuntil(b"\r\n\r\n"))
            writer.write(b"HTTP/1.1 403 No\r\nContent-Length: 0\r\n\r\n")
            writer.close()

        async with await asyncio.start_server(refuse, "127.0.0.1", 0) as proxy:
            job = Prepare(
                headers={"Authorization": "Bearer hunter2", "api-key": "hunter2"},
                proxy=f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}",
                keep_alive=True,
                timeout_s=60,
                stream_offsets_ns=[],
                stream_slots=[],
                stop_offset_ns=None,
                spool_folder=None,
            )
            client, expected = Client(job), Expected("chat", True, 0, False)
            turn = Turn(0, f"https://127.0.0.1:{closed_port}", b"{}", expected, 0, 99, None, 0, 0)
            await client.send(turn, RawReply(0, expected, 0, 0))
            await client.close()

    heard = []
    asyncio.run(ask())
    assert heard[0].startswith(b"CONNECT") and b"hunter2" not in heard[0]
