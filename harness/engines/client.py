"""Sends the few untimed requests with which the harness gets to know a server, and reads them."""

import asyncio
import contextlib
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from harness.keys import json_without_keys, redacted, secrets_of, without_keys
from harness.protocols.base import ApiProtocol
from harness.protocols.outcome import Outcome
from harness.protocols.registry import DEFAULT_ENDPOINT, PROTOCOLS
from harness.protocols.stream import DecodedStream
from harness.urls import proxy_for

QUICK_S = 20.0
BACKOFF_S = (0.25, 0.5, 1.0, 1.0)  # Between tries, unless the server names a time.
LONGEST_WAIT_S = 120.0
MAX_RESPONSE_BYTES = 16 << 20
NO_SUCH_ROUTE = (404, 405)
JSON_STARTS = ("{", "[", "data:", "event:")


Json = dict[str, Any]


class Identity(Struct, frozen=True, kw_only=True):
    """A server's description of itself. A field is None if the server does not report it."""

    version: str | None = None
    context: int | None = None  # Of one request.
    slots: int | None = None
    dtype: str | None = None  # Or the quantisation of its weights.
    source: str | None = None  # What it loaded: a path, a Hub id or a digest.
    device: str | None = None


class Response(Struct, frozen=True):
    status: int | None  # None: no answer, and `text` says why.
    text: str
    retry_after_s: float | None = None

    @property
    def ok(self) -> bool:
        return self.status == 200

    @property
    def rate_limited(self) -> bool:
        return self.status == 429 or (self.status == 503 and self.retry_after_s is not None)

    @property
    def json(self) -> Json:
        """Decode the body. It is empty unless the server sent an object, under status 200."""
        try:
            return msgspec.json.decode(self.text, type=Json) if self.ok else {}
        except msgspec.DecodeError:
            return {}

    def decoded(self, protocol: ApiProtocol) -> DecodedStream:
        """Decode a reply on this protocol, whether it was streamed or not."""
        if not self.ok:
            return DecodedStream(Outcome.HTTP_ERROR, self.text)
        if not protocol.generates or self.text.lstrip().startswith("{"):
            return protocol.decode_whole(self.text.encode())
        return protocol.decode_stream([(0, self.text.encode())])

    def __str__(self) -> str:
        text = " ".join(self.text.split())[:300]
        return text if self.status is None else f"HTTP {self.status} {text}".strip()


class Client(Struct, frozen=True, kw_only=True):
    url: str
    api_path: str = "/v1"  # Where below `url` the routes are that OpenAI has below /v1.
    query: str = ""  # Such as "?api-version=1". Every request has it.
    headers: dict[str, str] = field(default_factory=dict)
    api_key_env: str | None = None
    endpoint: str = DEFAULT_ENDPOINT  # Its protocol decides how the key is sent.
    read_only: bool = False  # It sends nothing but GET, so it cannot make a server work.

    @property
    def protocol(self) -> ApiProtocol:
        return PROTOCOLS[self.endpoint]

    @property
    def shown_url(self) -> str:
        return without_keys(self.url, url=self.url)

    def request_headers(self) -> dict[str, str]:
        return self.protocol.headers(self.url + self.query, self.api_key_env, self.headers)

    async def ask(
        self, protocol: ApiProtocol, body: Mapping[str, Any], timeout_s: float = QUICK_S
    ) -> Response:
        """Post a body to a protocol's route, with that protocol's authentication."""
        return await replace(self, endpoint=protocol.name).post(protocol.route, body, timeout_s)

    async def get(self, route: str, timeout_s: float = QUICK_S) -> Response:
        return await self._send("GET", route, None, timeout_s)

    async def post(
        self, route: str, body: Mapping[str, Any] | None = None, timeout_s: float = QUICK_S
    ) -> Response:
        if self.read_only:
            return Response(None, "not sent")
        return await self._send("POST", route, body, timeout_s)

    async def _send(
        self, method: str, route: str, body: Mapping[str, Any] | None, timeout_s: float
    ) -> Response:
        """Send a request, and try again a few times if the server limits our rate."""
        response = await self._send_once(method, route, body, timeout_s)
        left_s = LONGEST_WAIT_S
        for backoff_s in BACKOFF_S:
            wait_s = backoff_s if response.retry_after_s is None else response.retry_after_s
            if not response.rate_limited or wait_s > left_s:
                break
            await asyncio.sleep(wait_s)
            left_s -= wait_s
            response = await self._send_once(method, route, body, timeout_s)
        return response

    async def _send_once(
        self, method: str, route: str, body: Mapping[str, Any] | None, timeout_s: float
    ) -> Response:
        headers = self.request_headers()
        url = self.url + re.sub("^/v1(?=/)", self.api_path, route) + self.query
        secrets, proxy = secrets_of(headers, url=url), proxy_for(url)
        try:
            async with (
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout_s)) as session,
                # A redirect would carry the headers to a host that the user did not name.
                session.request(
                    method, url, json=body, headers=headers, proxy=proxy, allow_redirects=False
                ) as received,
            ):
                text = await _read(received)
        except TimeoutError:
            return Response(None, f"no answer within {timeout_s:g} s")
        except (aiohttp.ClientError, ValueError) as error:
            return Response(None, redacted(str(error) or type(error).__name__, secrets))
        # Servers quote a key back, and what they say ends up in messages and results.
        if received.status != 200:
            text = redacted(text, secrets)
        elif text.lstrip().startswith(JSON_STARTS):
            text = json_without_keys(text, headers, url)
        else:
            text = without_keys(text, headers, url)
        return Response(received.status, text, _seconds(received.headers.get("Retry-After", "")))


def _seconds(retry_after: str) -> float | None:
    """Read a Retry-After header, which holds either seconds or a date."""
    with contextlib.suppress(ValueError):
        return max(0.0, float(retry_after))
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None


async def _read(response: aiohttp.ClientResponse) -> str:
    data = bytearray()
    while len(data) < MAX_RESPONSE_BYTES and (chunk := await response.content.readany()):
        data += chunk
    return data.decode(errors="replace")


def as_count(value: object) -> int | None:
    """Return the value if it is a positive integer. A server's JSON may hold anything."""
    return value if isinstance(value, int) and value > 0 else None


def as_text(value: object) -> str | None:
    return str(value) if value else None


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[Json]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []
