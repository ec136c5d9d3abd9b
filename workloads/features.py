"""Reads the tools and the output schema that a request body asks for, in any API's spelling."""

from typing import Any

from msgspec import Struct

from workloads.body import Json, dig, objects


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
