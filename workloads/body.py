"""Holds a request body from a user's log, and finds its text, tools and output schema."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

Json = dict[str, Any]

_PICTURE_TYPES = ("image_url", "input_image", "image")
PROMPT_KEYS = ("instructions", "messages", "prompt", "input")
LIMIT_KEYS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_PROSE_KEYS = ("content", "text", "output")
_CALL_KEYS = ("tool_calls", "function_call", "function", "name", "arguments")

# A list or an object, and the index or key at which it holds a string.
_Place = tuple[Any, int | str]


class Body(Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    route: str  # The name of the API protocol that it is written in.
    json: str  # As text, which takes a fraction of the memory of its objects.
    open_ended: bool = False  # The model ends the reply, whatever the workload's ignore_eos.
    unlimited: bool = False  # No limit is sent, and the request's output_tokens is only a guess.
    verbatim: bool = False  # Nothing is added, not even the model's name.

    @property
    def pictures(self) -> int:
        return sum(self.json.count(f'"type":"{kind}"') for kind in _PICTURE_TYPES)

    def fields(self) -> Json:
        """Decode a fresh copy of the fields, which the caller may change."""
        return msgspec.json.decode(self.json, type=Json)

    def texts(self) -> list[str]:
        """List what a server builds its prompt from: the tools, then messages and calls."""
        fields = self.fields()
        tools = fields.get("tools") or fields.get("functions")
        texts = [holder[key] for holder, key in self._places(fields, _PROSE_KEYS + _CALL_KEYS)]
        blocks = (
            b for turn in objects(fields.get("messages")) for b in objects(turn.get("content"))
        )
        if self.route == "messages":
            texts += [as_json(block["input"]) for block in blocks if "input" in block]
        return [as_json(tools), *texts] if tools else texts

    def prose(self) -> list[str]:
        """List the texts without tools and calls, which a template may spell in any way."""
        return [holder[key] for holder, key in self._places(self.fields(), _PROSE_KEYS)]

    def shortened(self, share: float) -> "Body":
        """Cut each text to this share of its length. No message goes, so calls keep results."""
        fields = self.fields()
        for holder, key in self._places(fields, _PROSE_KEYS):
            holder[key] = holder[key][: max(1, int(len(holder[key]) * share))]
        return replace(self, json=as_json(fields))

    def marked(self, mark: str, tools: bool = False) -> Json:
        """Give the fields with `mark` before the prompt, or before each input to embed.

        With `tools` it also opens the first tool's description, which a template may print first.
        """
        fields = self.fields()
        for tool in objects(fields.get("tools"))[:1] if tools else []:
            for function in objects([tool.get("function", tool)]):
                function["description"] = f"{mark}{function.get('description') or ''}"
        places = list(self._places(fields, _PROSE_KEYS)) if mark else []
        for holder, key in places if self.route == "embeddings" else places[:1]:
            holder[key] = mark + holder[key]
        return fields

    def with_ending(self, ending: str) -> Json:
        """Give the fields with `ending` after the prompt's last text."""
        fields = self.fields()
        for holder, key in list(self._places(fields, _PROSE_KEYS))[-1:]:
            holder[key] += ending
        return fields

    def _places(self, fields: Json, inner_keys: tuple[str, ...]) -> Iterator[_Place]:
        names = ("system", *PROMPT_KEYS) if self.route == "messages" else PROMPT_KEYS
        for name in filter(fields.__contains__, names):
            yield from _strings(fields, name, inner_keys)


def as_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def as_object(data: bytes) -> Json:
    """Decode a JSON object. Anything else gives an empty one."""
    try:
        return msgspec.json.decode(data.decode(errors="replace"), type=Json)
    except (msgspec.DecodeError, RecursionError):
        return {}


def objects(value: Any) -> list[Json]:
    """List the objects in a list. A log or a server may give any other shape instead."""
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def dig(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def inputs_of(fields: Json) -> list[Any]:
    """List the inputs of a request to complete or embed. Each is text or token ids."""
    given = fields.get("prompt", fields.get("input"))
    if isinstance(given, list) and given and not isinstance(given[0], int):
        return given
    return [given]


def limit_key(fields: Json) -> str | None:
    """Find the body's own name for its token limit."""
    return next((key for key in LIMIT_KEYS if fields.get(key) is not None), None)


def _strings(holder: Any, key: int | str, inner_keys: tuple[str, ...]) -> Iterator[_Place]:
    """Find the strings at this place, looking into objects only under `inner_keys`."""
    value = holder[key]
    if isinstance(value, str):
        yield holder, key
    elif isinstance(value, list):
        for index in range(len(value)):
            yield from _strings(value, index, inner_keys)
    elif isinstance(value, dict):
        for name in filter(value.__contains__, inner_keys):
            yield from _strings(value, name, inner_keys)


class Tool(Struct, frozen=True):
    name: str
    parameters: Any  # A JSON Schema.


def tools_of(fields: Json) -> list[Tool]:
    """List the tools that the model may call."""
    given = objects(fields.get("tools")) + objects(fields.get("functions"))
    functions = objects([tool.get("function", tool) for tool in given])
    return [
        Tool(function["name"], function.get("parameters") or function.get("input_schema") or {})
        for function in functions
        if isinstance(function.get("name"), str)
    ]


def schema_of(fields: Json) -> Any:
    """Find the JSON Schema that the reply's text must fit. None means that any text will do."""
    wanted = dig(fields, "response_format") or dig(fields, "text", "format")
    wanted = wanted or dig(fields, "output_config", "format") or dig(fields, "output_format")
    schemas = (
        dig(wanted, "json_schema", "schema"),
        dig(wanted, "schema"),
        dig(fields, "structured_outputs", "json"),  # vLLM's,
        dig(fields, "guided_json"),  # its older one,
        dig(fields, "json_schema"),  # and llama.cpp's.
        {"type": "object"} if dig(wanted, "type") in ("json_object", "json_schema") else None,
    )
    return next((schema for schema in schemas if schema is not None), None)


def is_structured(fields: Json) -> bool:
    """Say whether the reply has a required form, and so can be graded."""
    return bool(tools_of(fields)) or schema_of(fields) is not None
