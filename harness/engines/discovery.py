"""Learns about a server from its URL: where its routes are, whether it wants a key, its kind."""

import asyncio
import contextlib
import os
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from msgspec.structs import replace

from harness.engines.client import NO_SUCH_ROUTE, Client, Identity, Json, as_count, as_objects
from harness.engines.registry import adapters
from harness.engines.running import NotUp
from harness.engines.spec_fields import GENERIC_KIND
from harness.protocols import chat, completions
from harness.protocols.base import MODELS_ROUTE, ApiProtocol
from harness.protocols.registry import PROTOCOLS

ROUTES = (MODELS_ROUTE, *(protocol.route for protocol in PROTOCOLS.values()))
KNOWN_ROUTE = re.compile(f"({'|'.join(route.removeprefix('/v1') for route in ROUTES)})$")
API_VERSION = re.compile(r"/v\d")


async def connect(client: Client, own_key_env: str | None = None) -> tuple[Client, list[Json]]:
    """Find a client that the server answers, and fetch the server's list of models."""
    candidates = _bases(client)
    # A key that the user did not name goes only to a server that asks for one.
    if not client.api_key_env and (key_env := own_key_env or await _usual_key_env(candidates)):
        candidates = [replace(each, api_key_env=key_env) for each in candidates]
    client = await _first_that_serves(candidates)
    response = await client.get(MODELS_ROUTE)
    if response.status in (401, 403):
        raise NotUp(f"{client.url} refused us ({response}). {key_advice(client)}")
    if response.status is None or response.status >= 500 or 300 <= response.status < 400:
        raise NotUp(f"{client.url} is not serving: {response}. Check the URL, and that it is up.")
    return client, as_objects(response.json.get("data"))


def key_advice(client: Client) -> str:
    """Tell the user how to give the key that a server wants."""
    protocol = client.protocol
    if client.api_key_env or protocol.may_send_key(client.url):
        return f"Put its API key in {client.api_key_env or protocol.key_env}."
    return (
        f"{protocol.key_env} is not sent to this host unless you ask. Name the variable that "
        "holds its key with --api-key-env."
    )


async def identify(client: Client, kind: str, card: Json) -> tuple[str, Identity]:
    """Find out what kind of server it is. If the user named a kind, only that one is tried."""
    for each, adapter in adapters().items():
        if kind in (each, GENERIC_KIND):
            with contextlib.suppress(Exception):  # A plug-in's mistake must not stop every engine.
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
    api_paths = ("", "/v1") if API_VERSION.search(path) else ("/v1", "")
    return [replace(client, url=url, api_path=api_path) for api_path in api_paths]


async def _first_that_serves(candidates: Sequence[Client]) -> Client:
    """Choose the base that lists models, or else the one that answers an empty request."""
    if len(candidates) > 1:
        for client in candidates:
            if "data" in (await client.get(MODELS_ROUTE)).json:
                return client
        for client in candidates:
            for protocol in _likely_protocols(client):
                if (await client.ask(protocol, {})).status not in (None, *NO_SUCH_ROUTE):
                    return client
    return candidates[0]


def _likely_protocols(client: Client) -> list[ApiProtocol]:
    return list(dict.fromkeys((client.protocol, chat.PROTOCOL, completions.PROTOCOL)))


async def _usual_key_env(candidates: Sequence[Client]) -> str | None:
    """Name the protocol's usual variable, if the server may have that key and asks for one."""
    protocol = candidates[0].protocol
    allowed = protocol.may_send_key(candidates[0].url)
    return protocol.key_env if allowed and await _wants_key(candidates) else None


async def _wants_key(candidates: Sequence[Client]) -> bool:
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
