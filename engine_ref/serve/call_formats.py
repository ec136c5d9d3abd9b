"""The ways in which models write tool calls, and how to tell which one a chat template uses."""

import re
from typing import Any, NamedTuple

from engine_ref.errors import RequestError


class CallFormat(NamedTuple):
    """A format, as rules of llguidance's Lark syntax. `{open}` and the like stand for markers."""

    name: str
    markers: dict[str, str]  # Each is one token of the model's, or else plain text.
    sample: str  # A pattern for the template's own rendering of `SAMPLE_CALL`.
    call: str  # One call, from its name on. `{name}` is the name, quoted.
    first: str  # From after the opening marker to the first call's name.
    between: str | None  # From one call to the next one's name. None: a reply has one call.
    last: str = ""
    unmarked: tuple[str, ...] = ()  # A reply that starts so is a call without the opening marker.
    short_ids: bool = False  # The template takes only ids of nine letters or digits.


NAME_KEY = r'"{{\"name\": \""'
ARGUMENTS = r'{name} "\", \"arguments\": " {arguments}'

FORMATS = (
    CallFormat(
        name="Qwen",
        markers={"open": "<tool_call>", "close": "</tool_call>"},
        sample=r'<tool_call>\s*\{"name": "sample_tool", "arguments"',
        call=ARGUMENTS + r' "}}\n" {close}',
        first=r'"\n" ' + NAME_KEY,
        between=r'"\n" {open} "\n" ' + NAME_KEY,
    ),
    CallFormat(
        name="Llama 3",
        markers={"open": "<|python_tag|>"},
        sample=r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "sample_tool", "parameters"',
        call=r'{name} "\", \"parameters\": " {arguments} "}}"',
        first="UNMARKED",
        between=None,
        unmarked=('{"name": "', '{"type": "function", "name": "'),
    ),
    CallFormat(
        name="Mistral",
        markers={"open": "[TOOL_CALLS]"},
        sample=r'\[TOOL_CALLS\] ?\[\{"name": "sample_tool", "arguments"',
        call=ARGUMENTS + ' "}}"',
        first='" "? "[" ' + NAME_KEY,
        between='", " ' + NAME_KEY,
        last='"]"',
        short_ids=True,
    ),
    CallFormat(
        name="Mistral with [ARGS]",
        markers={"open": "[TOOL_CALLS]", "separator": "[ARGS]"},
        sample=r"\[TOOL_CALLS\]sample_tool(\[CALL_ID\]\w+)?\[ARGS\]",
        call="{name} {separator} {arguments}",
        first="",
        between="{open}",
        short_ids=True,
    ),
)
# Formats that this engine does not run, by a mark of each in a template's source.
OTHER_FORMATS = {
    "<parameter=": "Qwen3-Coder's XML",
    "<arg_key>": "GLM's",
    "tool▁call": "DeepSeek's",
    "<|channel|>": "gpt-oss's Harmony",
    "<|tool_call_begin|>": "Kimi's",
    "<|START_ACTION|>": "Command R's",
    "<function=": "Functionary's",
    "<TOOLCALL>": "Nemotron's",
    "<|tool_call|>": "Granite's or Phi's",
}

SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "sample_tool",
        "description": "Sample description",
        "parameters": {"type": "object", "properties": {"x": {"type": "integer"}}},
    },
}
SAMPLE_CALL = {
    "id": "sample123",
    "type": "function",
    "function": {"name": "sample_tool", "arguments": {"x": 1}},
}
SAMPLE_CHAT: list[dict[str, Any]] = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "", "tool_calls": [SAMPLE_CALL]},
    {"role": "tool", "content": "2", "tool_call_id": SAMPLE_CALL["id"]},
]


def find_format(sample: str, source: str) -> CallFormat:
    """Recognise a template by how it rendered `SAMPLE_CHAT`, or refuse it by its format's name."""
    shows_tools = "Sample description" in sample
    for each in FORMATS:
        if shows_tools and re.search(each.sample, sample):
            return each
    known = "This engine takes tools in the formats of Qwen, Llama 3 and Mistral."
    if other := next((name for mark, name in OTHER_FORMATS.items() if mark in source), None):
        raise RequestError(
            f"The model's chat template writes tool calls in {other} format. {known}"
        )
    if shows_tools:
        raise RequestError(
            f"The model's chat template writes tool calls in its own format. {known}"
        )
    raise RequestError(
        "The model's chat template has no place for tools. Leave them out, or serve a model whose "
        "template has the format of Qwen, Llama 3 or Mistral."
    )
