"""What every protocol provides. The defaults are the habits of OpenAI's API."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar

from harness.keys import api_key
from harness.protocols.stream import DecodedStream, Decoder
from harness.urls import is_loopback, same_origin
from workloads.body import PROMPT_KEYS, Json, dig

MODELS_ROUTE = "/v1/models"
AZURE = re.compile(r"\.azure\.(com|us|cn)/|\.azure-api\.net/|/openai/deployments/|[?&]api-version=")
GREETING = {"role": "user", "content": "Hi"}
CALL_ID = "call00001"  # Mistral's templates want nine letters and digits.
# A short chat in which a tool has been called.
TOOL_EXCHANGE: list[Json] = [
    GREETING,
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": CALL_ID, "type": "function", "function": {"name": "wave", "arguments": "{}"}}
        ],
    },
    {"role": "tool", "tool_call_id": CALL_ID, "content": "Done."},
]
PLAIN_KEYS = (*PROMPT_KEYS, "stream", "stream_options", "max_tokens", "temperature")
# A server rightly refuses each of these fields when the other is missing.
NEEDS = {
    "tool_choice": "tools",
    "parallel_tool_calls": "tools",
    "function_call": "functions",
    "top_logprobs": "logprobs",
}

Feature = tuple[str, Json]  # Its name, and the fields that add it alone to a plain request.


class ApiProtocol:
    """One API of a server. The registry finds each module's instance, called PROTOCOL."""

    name: ClassVar[str]  # What --endpoint and a plan call it.
    route: ClassVar[str]
    decoder: ClassVar[type[Decoder]]

    generates: ClassVar[bool] = True
    templated: ClassVar[bool] = True  # It takes a conversation, and the server adds a template.
    takes_token_ids: ClassVar[bool] = False
    has_ignore_eos: ClassVar[bool] = True  # Engines usually heed ignore_eos on this route.
    # As the plan's endpoint, it also takes a log's chats and completions, through `from_chat`.
    rewrites_logs: ClassVar[bool] = True
    limit_fields: ClassVar[tuple[str, ...]] = ("max_tokens",)  # Preflight tries them in order.
    least_limit: ClassVar[int] = 1
    usage_fields: ClassVar[Json] = {}  # The fields that ask for usage in a stream.

    opening_events: ClassVar[int] = 0  # How many events come before the first token.
    # The line that ends a stream, and a word of it that is quicker to search for.
    last_line: ClassVar[re.Pattern[bytes]] = re.compile(rb"^data: ?\[DONE\]", re.MULTILINE)
    last_word: ClassVar[bytes] = b"[DONE]"

    key_env: ClassVar[str] = "OPENAI_API_KEY"  # Holds the key, unless the user names a variable.
    own_api: ClassVar[str] = "https://api.openai.com"  # The service that this key belongs to.
    base_url_env: ClassVar[str] = "OPENAI_BASE_URL"  # Where the official client sends it instead.

    def may_send_key(self, url: str) -> bool:
        """Say whether a server that asks for a key gets `key_env`, which the user did not name."""
        trusted = (self.own_api, os.environ.get(self.base_url_env) or self.own_api)
        return is_loopback(url) or any(same_origin(url, each) for each in trusted)

    def auth_headers(self, url: str, key: str) -> dict[str, str]:
        """Make the headers that the API requires. The key is empty if there is none."""
        if not key:
            return {}
        # Azure takes a key in a header of its own, and only Entra's tokens as a bearer.
        for_azure = AZURE.search(f"{url}/") and not key.startswith("eyJ")
        return {"Authorization": f"Bearer {key}"} | ({"api-key": key} if for_azure else {})

    def headers(self, url: str, key_env: str | None, given: Mapping[str, str]) -> dict[str, str]:
        """Make all headers of a request. The user's own replace ours."""
        ours, taken = self.auth_headers(url, api_key(key_env)), {name.lower() for name in given}
        return {name: ours[name] for name in ours if name.lower() not in taken} | dict(given)

    def from_chat(self, fields: Json) -> Json:
        """Rewrite the fields of an OpenAI chat request for this API. Unknown fields stay."""
        return fields

    def as_chat(self, fields: Json) -> Json | None:
        """Rewrite a logged body of this API as a chat request, or give None if it cannot be."""
        return None

    def prompt_fields(self, prompt: str | list[int]) -> Json:
        """Make the fields that hold one plain prompt."""
        return self.from_chat({"messages": [{"role": "user", "content": prompt}]})

    def features(self, fields: Json) -> Iterator[Feature]:
        """List what a body asks for beyond plain text, so that each can be tried alone."""
        yield f"the {self.name} route", {}
        for key, value in fields.items():
            if key not in PLAIN_KEYS and value is not None:
                needed = {name: fields[name] for name in fields if name == NEEDS.get(key)}
                yield _feature_name(key, value), needed | {key: value}
        yield from self.prompt_features(fields)

    def prompt_features(self, fields: Json) -> Iterator[Feature]:
        """List the features inside the prompt, such as pictures and tool results."""
        return iter(())

    def decode_stream(
        self, reads: Iterable[tuple[int, bytes]], graded: bool = False
    ) -> DecodedStream:
        return self.decoder(graded).decode_stream(reads)

    def decode_whole(self, body: bytes, graded: bool = False, inputs: int = 1) -> DecodedStream:
        """Decode a reply that was not streamed. `inputs` is how many texts were to be embedded."""
        return self.decoder(graded).decode_whole(body)


def least_limit_of(fields: Json) -> int:
    """Return the lowest token limit that servers take beside these fields."""
    budget, least = dig(fields, "thinking", "budget_tokens"), fields.get("min_tokens")
    return max(budget + 1 if isinstance(budget, int) else 1, least if isinstance(least, int) else 1)


def _feature_name(key: str, value: Any) -> str:
    """Name a field, with its value where a server may take one value and refuse another."""
    kind = dig(value, "type") or value
    varies = key in ("model", "tool_choice", "response_format", "thinking")
    return f"{key}={kind}" if varies and isinstance(kind, str) else key
