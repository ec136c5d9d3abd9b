"""Parses OpenAI's request bodies, with vLLM's extensions, and shapes errors as OpenAI does."""

from functools import cached_property
from http import HTTPStatus
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from engine_ref.core.params import SamplingParams
from engine_ref.errors import RequestError

MAX_BODY_BYTES = 4 << 20
MAX_MESSAGES = 10_000
MAX_STOP_STRINGS = 32
MAX_STOP_CHARACTERS = 256

# Fields that cannot change the output.
IGNORED = {
    "cache_prompt",
    "metadata",
    "parallel_tool_calls",
    "prompt_cache_key",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "timings_per_token",
}
# Features that this engine or one of its routes lacks, with the values that ask for none of them.
NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "continue_final_message": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_stop_str_in_output": (False,),
    "modalities": (["text"],),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
}
ROUTE_OF_FIELD = {
    "prompt": "/v1/completions",
    **dict.fromkeys(("messages", "tools", "tool_choice"), "/v1/chat/completions"),
}
# These are OpenAI's codes. For other errors the code is null.
ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}

Name = Annotated[str, Meta(max_length=1024)]
Fields = dict[str, Any]
Parsed = TypeVar("Parsed", bound=Struct)


class HttpError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code or ERROR_CODES.get(status)

    def body(self) -> bytes:
        kind = HTTPStatus(self.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        error = {"message": str(self), "type": kind, "param": None, "code": self.code}
        return msgspec.json.encode({"error": error})


class StreamOptions(Struct, frozen=True, forbid_unknown_fields=True):
    include_obfuscation: bool | None = None  # Padding between OpenAI and its clients.
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Call(Struct, kw_only=True):
    """The fields that both routes take, beside those of `SamplingParams`."""

    model: Name = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Name = ""
    priority: int = 0
    cache_salt: Name = ""
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @property
    def prompt_count(self) -> int:
        return 1


class TextCall(Call, kw_only=True, dict=True):
    prompt: str | list[int | str | list[int]]
    add_special_tokens: bool = True
    echo: bool = False
    max_tokens: int = 16  # 0, with echo, only scores the prompt.

    @property
    def prompt_count(self) -> int:
        return len(self.prompts)

    @cached_property
    def prompts(self) -> list[str | list[int]]:
        items: list[Any] = [self.prompt] if isinstance(self.prompt, str) else self.prompt
        kinds = set(map(type, items))
        if len(kinds) > 1:
            raise RequestError("prompt must be text, token ids, or a list of one or the other.")
        return [items] if kinds <= {int} else items


class ChatCall(Call, kw_only=True):
    messages: list[Fields]
    add_special_tokens: bool = False  # The template writes them.
    add_generation_prompt: bool = True
    chat_template_kwargs: Fields = {}
    tools: list[Fields] = []
    tool_choice: Literal["auto", "required", "none"] | Fields = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def __post_init__(self) -> None:
        if len(self.messages) > MAX_MESSAGES:
            raise RequestError(f"A chat may hold at most {MAX_MESSAGES:,} messages.")


def parse_text(body: bytes) -> tuple[TextCall, SamplingParams]:
    fields = read_fields(body)
    call = convert(fields, TextCall)
    if call.echo:
        fields["max_tokens"] = call.max_tokens or 1
        fields["prompt_logprobs"] = fields.get("logprobs", fields.get("prompt_logprobs"))
    return call, _params(fields)


def parse_chat(body: bytes) -> tuple[ChatCall, SamplingParams]:
    fields = read_fields(body)
    call = convert(fields, ChatCall)
    if call.top_logprobs and not call.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.")
    fields["logprobs"] = call.top_logprobs if call.logprobs else None
    fields.setdefault("max_tokens", call.max_completion_tokens)
    if call.max_completion_tokens not in (None, fields["max_tokens"]):
        raise RequestError("max_tokens and max_completion_tokens differ. Send one of them.")
    return call, _params(fields)


def read_fields(body: bytes) -> Fields:
    """Parse a body and drop its nulls, which clients send for what they leave unset."""
    try:
        fields = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=Fields)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"The body must be a JSON object: {error}.") from None
    for name, value in fields.items():
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise RequestError(f"{name:.80} does not fit in 64 bits.")
    return {name: value for name, value in fields.items() if value is not None}


def convert(fields: Fields, kind: type[Parsed]) -> Parsed:
    """Build a call from its fields.

    An unknown one is refused, as it may be meant to have effect.
    """
    for name in fields.keys() - kind.__struct_fields__ - set(SamplingParams.__struct_fields__):
        if name in IGNORED or fields[name] in NEUTRAL.get(name, ()):
            continue
        if route := ROUTE_OF_FIELD.get(name):
            raise RequestError(f"The field {name!r} belongs in a request to {route}.")
        raise RequestError(f"This engine does not support the field {name!r:.80}. Leave it out.")
    return _checked(fields, kind)


def _params(fields: Fields) -> SamplingParams:
    params = _checked(fields, SamplingParams)
    stops = params.stop_strings
    if len(stops) > MAX_STOP_STRINGS or any(len(stop) > MAX_STOP_CHARACTERS for stop in stops):
        raise RequestError(
            f"stop takes at most {MAX_STOP_STRINGS} strings of {MAX_STOP_CHARACTERS} characters."
        )
    if params.length_penalty != 1 and not params.beam_width:
        raise RequestError("length_penalty ranks the beams of a search, so it needs beam_width.")
    if params.beam_width and params.temperature not in (0, 1):
        raise RequestError("Beam search does not sample, so it takes no temperature.")
    return params


def _checked(fields: Fields, kind: type[Parsed]) -> Parsed:
    try:
        return msgspec.convert(fields, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise RequestError(str(error).removesuffix(".") + ".") from None
