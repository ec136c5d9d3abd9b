"""Starts an engine or attaches to a running server, and finds its routes, key and kind."""

import asyncio
import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import TypeVar
from urllib.parse import urlsplit

from msgspec.structs import replace

from harness.devices.nvidia import NVML_ORDER
from harness.engines.adapter import Adapter, Launch
from harness.engines.client import (
    NO_SUCH_ROUTE,
    Client,
    Identity,
    Json,
    Response,
    as_count,
    as_objects,
)
from harness.engines.limits import Limits
from harness.engines.process import HOST, ServerProcess, free_port, listening
from harness.engines.registry import adapter_or_generic, adapters, broken_plugins
from harness.engines.running import NotUp, RunningServer, listed_as
from harness.engines.spec import EngineSpec, adapter_for, model_of
from harness.engines.spec_fields import GENERIC_KIND, expand
from harness.keys import secrets_of
from harness.models.resolve import Model, resolve
from harness.models.synthetic import PREFIX
from harness.protocols import chat, completions
from harness.protocols.base import MODELS_ROUTE, ApiProtocol
from harness.protocols.registry import PROTOCOLS
from harness.results.engines import LOG_ENDS, EngineRecord
from harness.urls import named_proxy, proxy_for, without_login
from tokendyno_errors import UsageError
from tokendyno_waits import waiting

POLL_S = 0.1
SHOWN_PORT = 8000
ROUTES = (MODELS_ROUTE, *(protocol.route for protocol in PROTOCOLS.values()))
KNOWN_ROUTE = re.compile(f"({'|'.join(route.removeprefix('/v1') for route in ROUTES)})$")
PROXY_LOGIN = 407
READ_THE_REQUEST = (200, 400, 422)
API_VERSION = re.compile(r"/v\d")

Result = TypeVar("Result")


class StartError(Exception):
    """One engine did not come up. The others can still run."""

    def __init__(self, record: EngineRecord) -> None:
        super().__init__(record.error)
        self.record = record


class Engine(RunningServer):
    """A running server together with the adapter of its kind."""

    def __init__(self, spec: EngineSpec, limits: Limits) -> None:
        super().__init__(spec, limits)
        self.spec: EngineSpec = spec
        self.adapter = adapter_or_generic(spec.kind)  # Replaced once the server is recognised.

    @property
    def takes_token_ids(self) -> bool:
        return self.adapter.takes_token_ids

    async def reset_cache(self) -> bool:
        """Empty the prefix cache, and return whether that worked.

        A server that we did not start may have other users, so it is left alone.
        """
        return self.process is not None and await self.adapter.reset_cache(self)


def command_line(spec: EngineSpec, limits: Limits) -> tuple[str, ...]:
    """Return the command that `start` would run, with an example port. Nothing is fetched."""
    if spec.url or spec.kind in broken_plugins():
        return ()
    adapter = adapter_for(spec, limits)
    return adapter.launch(adapter.weights_path(), SHOWN_PORT).command


def whole_command(spec: EngineSpec, limits: Limits) -> tuple[str, ...]:
    """Return the command line for a user to run, with every variable that `start` would set."""
    adapter = adapter_for(spec, limits)
    launch = adapter.launch(adapter.weights_path(), SHOWN_PORT)
    if not (variables := [f"{name}={value}" for name, value in (launch.env | spec.env).items()]):
        return launch.command
    return ("env", *variables, *launch.command[launch.command[:1] == ("env",) :])


async def fetch_weights(spec: EngineSpec, limits: Limits) -> None:
    """Fetch the weights ahead of a timed start. `start` reports any error."""

    def fetch() -> None:
        if not (adapter := adapter_for(spec, limits)).refusal():
            adapter.weights()

    with suppress(UsageError, OSError):
        await _in_background(fetch)


async def start(
    spec: EngineSpec, limits: Limits, log_path: Path, extra_env: Mapping[str, str] | None = None
) -> Engine:
    """Start the engine or attach to it. A failure or a cancellation leaves nothing running."""
    engine = Engine(spec, limits)
    try:
        await (_attach(engine) if spec.url else _launch(engine, log_path, extra_env or {}))
    except (UsageError, OSError) as error:
        await engine.stop()
        tail = engine.log_tail()
        message = f"{error}{LOG_ENDS}{tail}" if tail else str(error)
        raise StartError(replace(engine.record, error=message)) from error
    except BaseException:
        await engine.stop()
        raise
    return engine


async def look_at(spec: EngineSpec) -> tuple[Engine, str | None]:
    """Ask a running server what it is, with GET alone. Also return why it did not say."""
    engine = Engine(spec, Limits())
    engine.client = replace(engine.client, read_only=True)
    try:
        await _identify(engine)
    except UsageError as error:
        return engine, str(error)
    engine.show({"dtype": engine.identity.dtype})
    return engine, None


async def _attach(engine: Engine) -> None:
    with waiting(f"asking {engine.spec.label} what it serves"):  # Ollama loads its model first.
        await _identify(engine)
    if proxy := proxy_for(engine.url):
        engine.note(
            f"Its requests went through the proxy {without_login(proxy)}, whose delay is in every "
            f"latency. To connect directly, add {urlsplit(engine.url).hostname} to no_proxy."
        )
    model = await _in_background(lambda: _served_model(engine))
    name = model.name if model and len(engine.models) <= 1 else engine.served_name
    engine.record = replace(engine.record, model=name)
    engine.model, engine.weights = model, name if model else None
    if model is None and (tokenizer := engine.spec.tokenizer):
        source = await _in_background(lambda: resolve(tokenizer, weights=False))
        engine.model = Model(name=name, folder=source.folder, tokenizer=source.tokenizer)
    engine.show({"dtype": engine.identity.dtype})


def _served_model(engine: Engine) -> Model | None:
    """Find the model that the user named. Return None if the name is only the server's alias."""
    try:
        return model_of(engine.spec, engine.limits)
    except UsageError:
        name = engine.spec.model or engine.limits.model or ""
        if listed_as(name, engine.models):
            return None
        if engine.models or name.startswith(("/", ".", "~", PREFIX)):
            raise
        engine.note(f"No model {name} was found here, so that is taken to be the server's alias.")
        return None


async def _launch(engine: Engine, log_path: Path, extra_env: Mapping[str, str]) -> None:
    spec = engine.spec
    adapter, weights, launch = await _in_background(lambda: _prepare(spec, engine.limits))
    engine.model, engine.weights = adapter.model, adapter.weights_name
    knows_precision = not (spec.own_command or adapter.picks_dtype)
    loaded = adapter.loaded() if knows_precision else None
    engine.loaded = None if adapter.limits.other_device else loaded  # Its ceiling is unknown.
    engine.random_weights = adapter.random_weights
    own_dtype = adapter.picks_dtype and not adapter.quantisation and "dtype" in launch.settings
    engine.asked_name = launch.served_name or engine.asked_name
    engine.client = replace(engine.client, url=f"http://{HOST}:{launch.port}")
    engine.record = replace(
        engine.record,
        command=launch.command,
        url=engine.url,
        model=adapter.model.name or None,
        revision=adapter.model.revision,
        settings=launch.settings | ({"dtype": "its own choice"} if own_dtype else {}),
        speculates=adapter.speculates,
        accept_length=adapter.accept_length,
        precision=adapter.precision if knows_precision else None,
        weight_bytes=loaded.weights.size_bytes if loaded else None,
        kv_bytes_per_token=adapter.kv_bytes_per_token if loaded else None,
    )
    if listening(launch.port):
        raise NotUp(f"Port {launch.port} is in use, so {spec.label} cannot listen on it.")
    began = time.monotonic()
    env = {**NVML_ORDER, **os.environ, **launch.env, **extra_env, **expand(spec.env)}
    secrets = secrets_of(engine.client.request_headers(), env)
    engine.process = ServerProcess(launch.command, env, log_path, secrets)
    with waiting(f"{spec.label} is starting", engine.process.latest_line):
        await _wait_until_ready(engine, engine.process)
    with waiting(f"{spec.label} is importing and loading the model"):
        await adapter.load(engine.client, weights)
    ready_s = time.monotonic() - began
    await _identify(engine, adapter.api_key_env)
    with waiting(f"{spec.label} is generating its first token, and may compile kernels"):
        first_token_s = time.monotonic() - began if await engine.complete_one() else None
    engine.record = replace(
        engine.record,
        model=adapter.model.name or engine.served_name,
        version=engine.identity.version or adapter.installed_version(launch.command[0]),
        ready_s=ready_s,
        first_token_s=first_token_s,
        handicaps=adapter.handicaps(engine.process.log(1 << 22)),
    )
    engine.note(*launch.notes)


def _prepare(spec: EngineSpec, limits: Limits) -> tuple[Adapter, Path, Launch]:
    adapter = adapter_for(spec, limits)
    if refusal := adapter.refusal():
        raise NotUp(refusal)
    weights = adapter.weights()
    return adapter, weights, adapter.launch(weights, free_port())


async def _wait_until_ready(engine: Engine, process: ServerProcess) -> None:
    label, timeout_s = engine.spec.label, engine.spec.start_timeout_s
    try:
        async with asyncio.timeout(timeout_s):
            while not await engine.responsive():
                if ending := process.ending():
                    raise NotUp(f"{label} {ending} before it was ready.")
                await asyncio.sleep(POLL_S)
    except TimeoutError:
        raise NotUp(
            f"{label} was not ready after {timeout_s:g} s. If it is only slow, raise its "
            "start_timeout_s in a plan."
        ) from None


async def _identify(engine: Engine, own_key_env: str | None = None) -> None:
    engine.client, cards = await _connect(engine.client, engine.served_name, own_key_env)
    engine.models = tuple(str(card["id"]) for card in cards if "id" in card)
    card = next((card for card in cards if card.get("id") == engine.served_name), {})
    kind, identity = await _recognise(engine.client, engine.spec.kind, card)
    engine.adapter, engine.identity = adapter_or_generic(kind), identity
    engine.record = replace(
        engine.record,
        kind=kind,
        version=identity.version,
        served_as=engine.served_name if engine.models else None,
        served_from=identity.source,
        device=identity.device,
    )
    engine.show({"context": identity.context, "slots": identity.slots})


async def _connect(
    client: Client, model: str, own_key_env: str | None = None
) -> tuple[Client, list[Json]]:
    """Find a client that the server answers, and fetch the server's list of models."""
    candidates = _bases(client)
    # A key that the user did not name goes only to a server that asks for one.
    if not client.api_key_env and (own_key_env or await _wants_usual_key(candidates)):
        key_env = own_key_env or client.protocol.key_env
        candidates = [replace(each, api_key_env=key_env) for each in candidates]
    client = await _first_that_serves(candidates, model)
    response = await client.get(MODELS_ROUTE)
    status = response.status or 0
    if status // 100 in (2, 4) and status not in (401, 403, PROXY_LOGIN):
        return client, as_objects(response.json.get("data"))
    # A gateway may answer in any way on a route that it does not pass on.
    for each in candidates if status else ():
        for protocol in _likely_protocols(each):
            if (await each.ask(protocol, {"model": model})).status in READ_THE_REQUEST:
                return each, []
    if status in (401, 403):
        advice = key_advice(client) + _proxy_advice(client.url)
        raise NotUp(f"{client.shown_url} refused us ({response}). {advice}")
    raise _not_serving(client, response)


def _not_serving(client: Client, response: Response) -> NotUp:
    advice = "Check the URL, and that it is up."
    if (response.status or 0) // 100 == 3:
        advice = "Give the URL that it redirects to, since a key must not follow a redirect."
    return NotUp(
        f"{client.shown_url} is not serving: {response}. {advice}{_proxy_advice(client.url)}"
    )


def _proxy_advice(url: str) -> str:
    if proxy := proxy_for(url):
        return (
            f" The request went through the proxy {without_login(proxy)}. To connect directly, "
            f"add {urlsplit(url).hostname} to no_proxy."
        )
    return " The environment's proxy is never used for loopback." if named_proxy(url) else ""


def key_advice(client: Client) -> str:
    """Tell the user how to give the key that a server wants."""
    protocol = client.protocol
    if client.api_key_env or protocol.may_send_key(client.url):
        return f"Put its API key in {client.api_key_env or protocol.key_env}."
    return (
        f"{protocol.key_env} is not sent to this host unless you ask. Name the variable that "
        "holds its key with --api-key-env."
    )


async def _recognise(client: Client, kind: str, card: Json) -> tuple[str, Identity]:
    """Find out what kind of server it is. If the user named a kind, only that one is tried."""
    for each, adapter in adapters().items():
        if kind in (each, GENERIC_KIND):
            with suppress(Exception):  # A plug-in's mistake must not stop every engine.
                if identity := await adapter.recognise(client, card):
                    return each, identity
    return kind, Identity(context=as_count(card.get("max_model_len")))


def _bases(client: Client) -> list[Client]:
    """List the ways to read a URL: its path may be the API's base, or a prefix before /v1."""
    url = client.url.rstrip("/")
    if route := KNOWN_ROUTE.search(urlsplit(url).path):
        url = url.removesuffix(route[0])
    path = urlsplit(url).path
    if not path or path.endswith("/v1"):
        return [replace(client, url=url.removesuffix("/v1") if path else url)]
    api_paths = ("", "/v1") if route or API_VERSION.search(path) else ("/v1", "")
    return [replace(client, url=url, api_path=api_path) for api_path in api_paths]


async def _first_that_serves(candidates: Sequence[Client], model: str) -> Client:
    """Choose the base that lists models, or else the one that answers a request with no prompt."""
    if len(candidates) > 1:
        for client in candidates:
            if "data" in (await client.get(MODELS_ROUTE)).json:
                return client
        for client in candidates:
            for protocol in _likely_protocols(client):
                status = (await client.ask(protocol, {"model": model})).status
                if status not in (None, *NO_SUCH_ROUTE):
                    return client
    return candidates[0]


def _likely_protocols(client: Client) -> list[ApiProtocol]:
    return list(dict.fromkeys((client.protocol, chat.PROTOCOL, completions.PROTOCOL)))


async def _wants_usual_key(candidates: Sequence[Client]) -> bool:
    """Return whether the server may have the protocol's usual key, and asks for a key."""
    if not candidates[0].protocol.may_send_key(candidates[0].url):
        return False
    statuses = [(await client.get(MODELS_ROUTE)).status for client in candidates]
    if {401, 403} & set(statuses):
        return True
    if not any(statuses):
        return False
    asked = (adapter.demands_key(candidates[0]) for adapter in adapters().values())
    if any(await asyncio.gather(*asked)):
        return True
    if not os.environ.get(candidates[0].protocol.key_env):
        return False
    # Many hosted APIs list their models to anyone.
    for client in candidates:
        for protocol in _likely_protocols(client):
            if (await client.ask(protocol, {})).status == 401:
                return True
    return False


async def _in_background(work: Callable[[], Result]) -> Result:
    """Run work like asyncio.to_thread, but let Ctrl-C exit without waiting for it."""
    future: Future[Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
