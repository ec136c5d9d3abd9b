"""Grades replies to requests with tools or a schema, after the load: could a client use them?"""

import re
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from harness.protocols.tool_calls import Call, Message
from workloads.body import Json, as_json, dig, limit_key, schema_of, tools_of

if TYPE_CHECKING:
    from jsonschema.protocols import Validator


class Grade(IntEnum):
    """The grades, from best to worst. Run folders store the numbers, so they never change."""

    ANSWERED_IN_TEXT = 0  # The request allowed text. The valid share leaves out 0 and 1.
    SCHEMA_UNUSABLE = 1  # The schema is invalid, or refers to another document.
    VALID = 2
    OFF_SCHEMA = 3
    NOT_JSON = 4
    WRONG_TOOL = 5
    NO_TOOL_CALL = 6
    CUT_OFF = 7

    def __str__(self) -> str:
        return self.name.lower()


def grade(request: Json, messages: Sequence[Message], output_tokens: int | None = None) -> Grade:
    """Grade a reply. One with several choices or calls is as good as its worst."""
    # Some servers call a reply complete although it ran into the limit.
    at_limit = len(messages) == 1 and output_tokens == request.get(limit_key(request) or "", -1)
    return max(_grade_message(request, message, at_limit) for message in messages)


def _grade_message(request: Json, message: Message, at_limit: bool) -> Grade:
    choice = request.get("tool_choice") or request.get("function_call") or "auto"
    if dig(choice, "type") in ("auto", "none"):  # As the Messages API spells them.
        choice = dig(choice, "type")
    if message.calls:
        found = max(_grade_call(request, choice, call) for call in message.calls)
    elif tools_of(request) and choice not in ("auto", "none"):
        found = Grade.NO_TOOL_CALL
    elif (schema := schema_of(request)) is not None:
        found = _grade_json(message.content, schema)
    else:
        found = Grade.ANSWERED_IN_TEXT
    return Grade.CUT_OFF if found > Grade.VALID and (message.cut_off or at_limit) else found


def _grade_call(request: Json, choice: Any, call: Call) -> Grade:
    named = tools_of({"tools": [choice]})  # A choice of one tool is spelt as that tool is.
    tool = next((tool for tool in tools_of(request) if tool.name == call.name), None)
    if tool is None or choice == "none" or (named and named[0].name != call.name):
        return Grade.WRONG_TOOL
    found = _grade_json(call.arguments, {"type": "object"})
    return _grade_json(call.arguments, tool.parameters) if found is Grade.VALID else found


def _grade_json(text: str, schema: Any) -> Grade:
    from referencing.exceptions import Unresolvable

    try:
        value = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return Grade.NOT_JSON
    # vLLM also takes a schema as JSON text.
    validator = _validator(schema if isinstance(schema, str) else as_json(schema))
    if validator is None:
        return Grade.SCHEMA_UNUSABLE
    try:
        return Grade.VALID if validator.is_valid(value) else Grade.OFF_SCHEMA
    except (Unresolvable, RecursionError, OverflowError, re.error):
        return Grade.SCHEMA_UNUSABLE


@lru_cache(maxsize=256)
def _validator(schema_json: str) -> "Validator | None":
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry

    try:
        schema: Any = msgspec.json.decode(schema_json, type=Json | bool)
        kind = validator_for(schema, default=Draft202012Validator)
        kind.check_schema(schema)
    except (msgspec.DecodeError, SchemaError, RecursionError, TypeError):
        return None
    # With a registry of its own, the library fetches no remote $ref.
    return kind(schema, registry=Registry())
