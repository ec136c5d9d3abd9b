"""Describes the server that takes the load, and the dialect that it speaks."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field

from harness.protocols.base import ApiProtocol
from harness.protocols.registry import DEFAULT_ENDPOINT, PROTOCOLS, Endpoint

PromptForm = Literal["ids", "text"]


class Target(Struct, frozen=True, kw_only=True):
    url: str  # The base, with or without /v1.
    api_path: str = "/v1"  # Empty where `url` is itself the base of OpenAI's routes.
    query: str = ""  # Such as "?api-version=1".
    model: str  # The name that it is served under.
    endpoint: Endpoint = DEFAULT_ENDPOINT
    prompt_form: PromptForm = "ids"  # Only some protocols take ids.
    tokenizer: Path | None = None  # tokenizer.json. Without it, text lengths are estimates.
    prompt_overhead: int | None = None  # Tokens that the server adds to text, if they are known.
    headers: dict[str, str] = field(default_factory=dict)
    api_key_env: str | None = None  # The variable's name; the key itself is never stored.
    defaults: dict[str, Any] = field(default_factory=dict)  # What this kind of server needs.
    body: dict[str, Any] = field(default_factory=dict)  # Laid over each body. None drops a field.
    length_field: str = "max_tokens"
    renames_limit: bool = False  # It ignores a log's limit under any other name than that.
    usage: bool = True  # Ask for usage in the stream, where the protocol has to.
    cache_salt: bool = False  # Salt the user's own prompts, which no nonce can vary.
    salt_in_prompt: bool = False  # It has no field for the salt, so a few words open each prompt.
    keep_alive: bool = True  # False for a server that closes connections that it offered to keep.
    # llama.cpp batches only slots with consecutive ids. In a closed loop of up to this many
    # streams, each asks for the slot of its own number.
    pinned_slots: int = 0
    stops_at_rate_limit: bool = False  # After the first HTTP 429, nothing more is sent.
    refused: tuple[str, ...] = ()  # Features of the workload's requests that it does not take.

    @property
    def protocol(self) -> ApiProtocol:
        return PROTOCOLS[self.endpoint]

    @property
    def request_url(self) -> str:
        return self.url_of(self.protocol)

    def url_of(self, protocol: ApiProtocol) -> str:
        base = self.url.rstrip("/").removesuffix("/v1") + self.api_path
        return base + protocol.route.removeprefix("/v1") + self.query

    def limit_field(self, protocol: ApiProtocol) -> str:
        """Name the field that limits a reply's tokens on this protocol."""
        known = protocol.limit_fields
        return self.length_field if self.length_field in known else known[0]

    def stream_fields(self, protocol: ApiProtocol) -> dict[str, Any]:
        """Make the fields that ask for a stream, with usage if the server takes that."""
        return {"stream": True} | (protocol.usage_fields if self.usage else {})

    @property
    def sends_ignore_eos(self) -> bool:
        """Say whether requests carry ignore_eos when their workload asks for it."""
        return (self.defaults | self.body).get("ignore_eos", True) is True

    def request_headers(self, protocols: Iterable[ApiProtocol] = ()) -> dict[str, str]:
        """Make the headers for the endpoint, and for any other protocols that the load uses."""
        headers: dict[str, str] = {}
        for protocol in (self.protocol, *protocols):
            headers |= protocol.headers(self.url + self.query, self.api_key_env, self.headers)
        return headers
