"""Turns `response_format`, `tools` and `tool_choice` into a grammar for the whole reply."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from engine_ref.errors import RequestError
from engine_ref.serve.call_formats import CallFormat
from engine_ref.serve.protocol import ChatCall
from engine_ref.serve.tokenizer import Tokenizer
from engine_ref.serve.tool_calls import NAME, CallMarks

# Unbounded white space would let a model fill its whole reply with it.
EXACT = {"whitespace_pattern": r"[\x20\x0A\x0D\x09]{1,24}"}
BEST_EFFORT = EXACT | {"lenient": True, "coerce_one_of": True}
NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
LOOK_AROUND = re.compile(r"\(\?<?[=!]")  # llguidance refuses it, even when it is lenient.
ANYTHING = "(?s:.*)"


class JsonSchema(Struct, forbid_unknown_fields=True):
    schema: dict[str, Any]
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Function(Struct):
    name: Annotated[str, Meta(pattern=rf"^{NAME}\Z")]
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class ReplyForm(NamedTuple):
    """What a reply must look like."""

    grammar: str = ""  # Empty: any text.
    marks: CallMarks | None = None  # How to find its tool calls, if it may have any.


def json_grammar(response_format: Mapping[str, Any] | None) -> str:
    """Give the grammar of a reply without tools. It is empty if any text will do."""
    rule = _json_rule(response_format)
    return rule and f"start: answer\n{rule}"


def offered_functions(call: ChatCall) -> tuple[list[Function], bool]:
    """Give the functions that the reply may call, and tell whether it must call one."""
    functions = [tool.function for tool in _converted(call.tools, list[Tool], "tools")]
    if len({function.name for function in functions}) < len(functions):
        raise RequestError("Two of the tools have the same name.")
    if isinstance(call.tool_choice, dict):
        name = _converted(call.tool_choice, Tool, "tool_choice").function.name
        if not (named := [function for function in functions if function.name == name]):
            raise RequestError(f"tool_choice names {name!r}, which is not among the tools.")
        return named, True
    if call.tool_choice == "required" and not functions:
        raise RequestError("tool_choice is 'required', and the request has no tools.")
    return ([] if call.tool_choice == "none" else functions), call.tool_choice == "required"


def tool_form(
    call: ChatCall,
    response_format: Mapping[str, Any] | None,
    form: CallFormat,
    tokenizer: Tokenizer,
) -> ReplyForm:
    """Give the form of a reply to a chat with tools.

    Even where the model may answer in text, a call that it begins must fit one of the tools.
    """
    functions, required = offered_functions(call)
    tokens = {
        text: tokenizer.markers[text] for text in form.markers.values() if text in tokenizer.markers
    }
    markers = {
        role: f"<[{tokens[text]}]>" if text in tokens else json.dumps(text)
        for role, text in form.markers.items()
    }
    json_rule = _json_rule(response_format)
    # A call without its marker could not be told from an answer in JSON.
    unmarked = form.unmarked if required or not json_rule else ()
    text_first = not (required or json_rule or form.unmarked)  # Text may come before the calls.

    starts, rules = [], []
    if not required:
        starts.append("answer")
        rules += [json_rule] if json_rule else _text_rules(form, tokens, tokenizer)
    if functions:
        opening = markers["open"] + ("?" if unmarked else "")
        if text_first and form.markers["open"] in tokens:
            opening = f"answer {opening}"
        elif text_first:
            rules.append(f"preamble[lazy]: /{ANYTHING}/ {opening}")
            opening = "lead preamble"
        starts.append(f"{opening} calls")
        several = call.parallel_tool_calls and not isinstance(call.tool_choice, dict)
        rules += _call_rules(form, markers, functions, several)
    grammar = "\n".join(["start: " + " | ".join(starts), *rules])
    marks = CallMarks(form, tokens, unmarked, text_first) if functions else None
    return ReplyForm(grammar, marks)


def _text_rules(form: CallFormat, tokens: dict[str, int], tokenizer: Tokenizer) -> list[str]:
    """Give the rules for text that holds no call. It may hold tokens such as <think>."""
    banned = list(map(_pattern, form.unmarked))
    if (opener := form.markers["open"]) not in tokens:
        banned.append(("" if form.unmarked else ANYTHING) + _pattern(opener))
    text = "/(?s:.+)/" + "".join(f" & ~/{pattern}{ANYTHING}/" for pattern in banned)
    shown = set(tokenizer.markers.values()) - tokenizer.special.keys() - set(tokens.values())
    lead = f"(TEXT? <[{','.join(map(str, sorted(shown)))}]>)*" if shown else '""'
    return ["answer: lead TEXT?", f"lead: {lead}", f"TEXT: {text}"]


def _pattern(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{ord(each):02x}" for each in text)


def _call_rules(
    form: CallFormat, markers: dict[str, str], functions: list[Function], several: bool
) -> list[str]:
    more = f"({form.between} call)*" if several and form.between else ""
    choices = [
        form.call.format(name=json.dumps(function.name), arguments=f"arguments_{index}", **markers)
        for index, function in enumerate(functions)
    ]
    rules = [f"calls: {form.first} call {more} {form.last}".format(**markers)]
    rules.append("call: " + " | ".join(choices))
    if form.unmarked:
        rules.append("UNMARKED: " + " | ".join(map(json.dumps, form.unmarked)))
    for index, function in enumerate(functions):
        schema = {"type": "object"} | (function.parameters or NO_ARGUMENTS)
        if schema["type"] != "object":
            raise RequestError(f"The parameters of the tool {function.name!r} must be an object.")
        options = EXACT if function.strict else BEST_EFFORT
        rules.append(_rule(f"arguments_{index}", schema, options, f"the tool {function.name!r}"))
    return rules


def _json_rule(response_format: Mapping[str, Any] | None) -> str:
    wanted = _converted(response_format or {"type": "text"}, ResponseFormat, "response_format")
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise RequestError(
            "response_format needs both the type 'json_schema' and a json_schema, or neither."
        )
    if wanted.type == "text":
        return ""
    schema = wanted.json_schema.schema if wanted.json_schema else {"type": "object"}
    return _rule("answer", schema, EXACT, "response_format")


def _rule(name: str, schema: dict[str, Any], options: Mapping[str, Any], source: str) -> str:
    try:
        text = json.dumps(schema | {"x-guidance": options})
        if options is BEST_EFFORT:
            text = json.dumps(json.loads(text, object_hook=_without_look_around))
    except RecursionError:
        raise RequestError(f"The schema of {source} is too deeply nested.") from None
    return f"{name}: %json {text} // from {source}"


def _without_look_around(schema: dict[str, Any]) -> dict[str, Any]:
    if isinstance(pattern := schema.get("pattern"), str) and LOOK_AROUND.search(pattern):
        del schema["pattern"]
    return schema


def _converted(value: object, kind: Any, field: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise RequestError(f"Bad {field}: {error!s:.300}.") from None
