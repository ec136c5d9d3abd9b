"""Get to know a server from its URL: where its routes are, if it wants a key, and what it is."""

import asyncio
import contextlib
import os
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

from msgspec.structs import replace

from harness.engines.client import Client
from harness.engines.identity import Identity, Json, as_count, as_objects
from harness.engines.registry import adapters
from harness.engines.running import NotUp
from harness.engines.spec_fields import GENERIC_KIND

USUAL_KEY_ENV = "OPENAI_API_KEY"
OPENAI_ROUTE = re.compile(r"/((chat/)?completions|embeddings|models)$")
API_VERSION = re.compile(r"/v\d")
NO_SUCH_ROUTE = (None, 404, 405)


async def connect(client: Client, own_key_env: str | None = None) -> tuple[Client, list[Json]]:
    """A client that the server answers, and the entries of its list of models."""
    candidates = _bases(client)
    # A key that the user did not name goes only to a server that asks for one.
    if not client.api_key_env and (own_key_env or await _wants_key(candidates)):
        candidates = [replace(c, api_key_env=own_key_env or USUAL_KEY_ENV) for c in candidates]
    client = await _first_that_serves(candidates)
    response = await client.get("/v1/models")
    if response.status in (401, 403):
        raise NotUp(
            f"{client.url} refused us ({response}). Put its API key in {client.api_key_env}."
        )
    if response.status is None or response.status >= 500 or 300 <= response.status < 400:
        raise NotUp(f"{client.url} is not serving: {response}. Check the URL, and that it is up.")
    return client, as_objects(response.json.get("data"))


async def identify(client: Client, kind: str, card: Json) -> tuple[str, Identity]:
    """A server whose kind the user named is not offered to the other adapters."""
    for each, adapter in adapters().items():
        if kind in (each, GENERIC_KIND):
            with contextlib.suppress(Exception):  # A plug-in's mistake must not stop every engine.
                if identity := await adapter.recognise(client, card):
                    return each, identity
    return kind, Identity(context=as_count(card.get("max_model_len")))


def _bases(client: Client) -> list[Client]:
    """A URL with a path may be the base of OpenAI's routes, or a prefix before /v1."""
    url = client.url.rstrip("/")
    if route := OPENAI_ROUTE.search(urlsplit(url).path):
        url = url.removesuffix(route[0])
    path = urlsplit(url).path
    if not path or path.endswith("/v1"):
        return [replace(client, url=url.removesuffix("/v1") if path else url)]
    api_paths = ("", "/v1") if API_VERSION.search(path) else ("/v1", "")
    return [replace(client, url=url, api_path=api_path) for api_path in api_paths]


async def _first_that_serves(candidates: Sequence[Client]) -> Client:
    """Not every server lists its models, but each has an answer to an empty request."""
    if len(candidates) > 1:
        for client in candidates:
            if "data" in (await client.get("/v1/models")).json:
                return client
        for client in candidates:
            for route in ("/v1/chat/completions", "/v1/completions"):
                if (await client.post(route, {})).status not in NO_SUCH_ROUTE:
                    return client
    return candidates[0]


async def _wants_key(candidates: Sequence[Client]) -> bool:
    statuses = [(await client.get("/v1/models")).status for client in candidates]
    if {401, 403} & set(statuses):
        return True
    if not any(statuses):
        return False
    asked = (adapter.demands_key(candidates[0]) for adapter in adapters().values())
    if any(await asyncio.gather(*asked)):
        return True
    if not os.environ.get(USUAL_KEY_ENV):
        return False
    # Many hosted APIs list their models to anyone.
    return 401 in [(await client.post("/v1/chat/completions", {})).status for client in candidates]
