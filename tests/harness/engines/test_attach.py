"""Servers that we did not start: who they are, their keys, and their dialects."""

import asyncio
import json
import os
import shutil
import ssl
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

from harness.engines.engine import StartError, start
from harness.engines.limits import Limits
from harness.engines.preflight import preflight
from harness.engines.process import free_port
from harness.engines.spec import EngineSpec
from harness.mock.behaviour import Behaviour
from harness.mock.server import Mock
from tests.harness.engines.fakes import FakeServer, attached, listening, workload
from tokendyno_errors import PreflightError

VLLM = {"owned_by": "vllm", "max_model_len": 512}


def checked(server, work=None, endpoint="completions", **spec):
    async def use(engine):
        return await preflight(engine, work or workload(), endpoint), engine.record

    return attached(server, use, **spec)


@pytest.mark.parametrize(
    ("card", "routes", "expected"),
    [
        (VLLM, {"/version": {"version": "0.32.0"}}, ("vllm", "0.32.0", "512")),
        (
            {"owned_by": "llamacpp"},
            {"/props": {"build_info": "b1", "default_generation_settings": {"n_ctx": 256}}},
            ("llamacpp", "b1", "256"),
        ),
        (
            {"owned_by": "sglang", "max_model_len": 64},
            {"/get_server_info": {"version": "0.5"}},
            ("sglang", "0.5", "64"),
        ),
        (
            {},
            {"/info": {"router": "text-generation-router", "version": "3", "max_total_tokens": 99}},
            ("tgi", "3", "99"),
        ),
        ({}, {"/version": ["not", "ours"], "/v1/models": {"data": 7}}, ("openai", None, None)),
    ],
)
def test_a_server_is_recognised_where_it_tells(card, routes, expected):
    record = attached(FakeServer(routes, card)).record
    assert (record.kind, record.version, record.settings.get("context")) == expected


def test_a_url_that_nothing_serves_fails_to_start():
    spec = EngineSpec(url=f"http://127.0.0.1:{free_port()}")
    with pytest.raises(StartError, match="is not serving"):
        asyncio.run(start(spec, Limits(), None))


def test_the_usual_key_goes_only_to_a_server_that_asks_for_one(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-right")
    target, _ = checked(FakeServer(key="sk-right"))
    assert target.request_headers() == {"Authorization": "Bearer sk-right"}
    server = FakeServer()
    target, _ = checked(server, headers={"X-Team": "blue"})
    assert target.request_headers() == {"X-Team": "blue"}
    assert all("Authorization" not in sent and sent["X-Team"] == "blue" for sent in server.headers)


class OpenList(FakeServer):
    async def handle(self, request):
        if request.method == "GET":
            return await FakeServer().handle(request)
        return await super().handle(request)


def test_a_server_that_lists_its_models_to_anyone_may_still_want_a_key(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with pytest.raises(PreflightError, match="Put its API key in OPENAI_API_KEY"):
        checked(OpenList(key="sk-right"))
    monkeypatch.setenv("OPENAI_API_KEY", "sk-right")
    target, _ = checked(OpenList(key="sk-right"))
    assert target.request_headers() == {"Authorization": "Bearer sk-right"}


def test_a_wrong_key_is_not_quoted_back(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-wrong")
    with pytest.raises(StartError, match=r"Incorrect key.*MY_KEY") as error:
        attached(FakeServer(key="sk-right"), api_key_env="MY_KEY")
    assert "sk-wrong" not in str(error.value)


def test_an_unknown_server_gets_text_and_its_template_is_allowed_for():
    target, record = checked(FakeServer(overhead=9), endpoint="chat", model="synthetic:tiny")
    assert (target.model, target.prompt_form, target.prompt_overhead) == ("served", "text", 9)
    assert target.tokenizer and not record.notes


def test_what_a_server_refuses_is_given_up():
    def refuse(body):
        return isinstance(body["prompt"], list) or "stream_options" in body

    target, record = checked(FakeServer(card=VLLM, refuse=refuse))
    assert (target.prompt_form, target.usage) == ("text", False)
    assert "refuses token ids" in record.notes[0] and "no usage" in record.notes[1]


def test_ids_are_not_sent_to_a_server_with_another_vocabulary():
    server = FakeServer({"/tokenize": {"tokens": [1, 2, 3]}}, VLLM)
    target, record = checked(server, model="synthetic:tiny")
    assert (target.prompt_form, target.tokenizer) == ("text", None)
    assert "not the model's" in record.notes[0]


def test_own_text_is_salted_where_the_server_takes_a_salt():
    own = workload(text="Hello")
    assert checked(FakeServer(card=VLLM), own)[0].cache_salt
    strict = FakeServer(card=VLLM, refuse=lambda body: "cache_salt" in body)
    assert not checked(strict, own)[0].cache_salt


@pytest.mark.parametrize(
    ("server", "message"),
    [
        (FakeServer(card=VLLM), "608 tokens.*context of 512.*--max-model-len"),
        (FakeServer(refuse=lambda body: len(body["prompt"]) > 999 and "too long"), "too long"),
        (FakeServer(finish="stop"), "ignores ignore_eos.*ignore_eos=false"),
        (FakeServer(refuse=lambda body: "ignore_eos" in body), "refuses ignore_eos"),
        (FakeServer(refuse=lambda body: "chat only"), "chat only.*--endpoint chat"),
    ],
)
def test_work_that_a_server_will_not_do_stops_with_the_fix(server, message):
    with pytest.raises(PreflightError, match=message):
        checked(server, workload(600))


def test_a_workload_that_lets_eos_end_it_needs_no_ignore_eos():
    target, _ = checked(FakeServer(finish="stop"), workload(ignore_eos=False))
    assert target.usage


def test_a_field_that_the_workload_drops_is_not_probed():
    server = FakeServer(refuse=lambda body: "ignore_eos" in body)
    body = {"ignore_eos": None}
    target = attached(server, lambda it: preflight(it, workload(), "completions", body))
    assert target.body == {"ignore_eos": None}


def test_a_name_that_only_the_server_knows_picks_among_its_models():
    server = FakeServer({"/v1/models": {"data": [{"id": "a"}, {"id": "/b"}]}})
    target, record = checked(server, model="/b")
    assert (target.model, target.tokenizer, record.model) == ("/b", None, "/b")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_https_is_verified_and_benchmarked(tmp_path):
    pem = tmp_path / "server.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -days 1 -addext"
    command = [*request.split(), "subjectAltName=IP:127.0.0.1", "-keyout", pem, "-out", pem]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(pem)
    mock = Mock(Behaviour(ttft_ms=1, itl_ms=1))
    bench = "-m tokendyno bench --concurrency 2 --requests 4 --repeats 1 --output-len 8"

    async def run():
        async with listening(mock.application(), ssl_context=context) as port:
            url = f"https://127.0.0.1:{port}"
            with pytest.raises(StartError, match="CERTIFICATE_VERIFY_FAILED"):
                await start(EngineSpec(url=url), Limits(), None)
            arguments = [*bench.split(), "--engine", url, "--out", tmp_path / "run"]
            trusting = os.environ | {"SSL_CERT_FILE": str(pem)}
            await (
                await asyncio.create_subprocess_exec(sys.executable, *arguments, env=trusting)
            ).wait()

    asyncio.run(run())
    (cell,) = json.loads((tmp_path / "run/results.json").read_text())["cells"]
    assert (cell["requests_ok"], cell["output_tokens"]) == (4, 32)


@pytest.mark.parametrize(
    ("given", "base", "lists_models"),
    [
        ("", "/v1", True),
        ("/v3", "/v3", True),
        ("/v1beta/openai/", "/v1beta/openai", True),
        ("/team", "/team/v1", True),
        ("/v2/team", "/v2/team/v1", True),
        ("/compat", "/compat", True),
        ("/compat", "/compat", False),
        ("/team", "/team/v1", False),
        ("/v1/chat/completions", "/v1", True),
    ],
)
def test_the_routes_are_found_below_any_base(given, base, lists_models):
    server = FakeServer(base=base)
    if not lists_models:
        del server.routes["/v1/models"]
    target, _ = checked(server, endpoint="chat", path=given)
    assert urlsplit(target.request_url).path == f"{base}/chat/completions"
    assert server.bodies[-1]["ignore_eos"]  # Preflight ran to its end.


def test_a_refusal_shows_the_path_that_was_asked_for():
    with pytest.raises(PreflightError, match="/v9/completions: HTTP 404"):
        checked(FakeServer(), path="/v9")


@pytest.mark.parametrize("refuses", [True, False])
def test_a_server_that_takes_only_max_completion_tokens_is_sent_that(refuses):
    server = FakeServer(
        length_field="max_completion_tokens", refuse=lambda body: refuses and "max_tokens" in body
    )
    target, record = checked(server, endpoint="chat")
    assert (target.length_field, target.usage) == ("max_completion_tokens", True)
    assert "max_completion_tokens" in record.notes[0]


@pytest.mark.parametrize("listed", ["/b:latest", "models//B"])
def test_a_model_is_found_under_its_tag_or_prefix(listed):
    server = FakeServer({"/v1/models": {"data": [{"id": "/b:7b"}, {"id": listed}]}})
    assert checked(server, model="/b")[0].model == listed


@pytest.mark.parametrize(
    ("retry_after", "waits_s"),
    [("7", [7, 7]), (None, [0.25, 0.5]), ("Mon, 01 Jan 2001 00:00:00 GMT", [0, 0]), ("9999", [])],
)
def test_a_rate_limit_is_waited_out_as_the_server_says(retry_after, waits_s, monkeypatch):
    waited, sleep = [], asyncio.sleep
    pause = SimpleNamespace(sleep=lambda seconds: waited.append(seconds) or sleep(0))
    monkeypatch.setattr("harness.engines.client.asyncio", pause)
    target, record = checked(FakeServer(overhead=9, limited=2, retry_after=retry_after))
    assert waited == waits_s
    assert target.prompt_overhead == (9 if waits_s else None)
    assert any("unchecked" in note for note in record.notes) == (not waits_s)
