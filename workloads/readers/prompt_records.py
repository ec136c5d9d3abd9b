"""Reads files with a prompt per record: vLLM's custom JSONL, tables of prompts and plain text."""

from collections.abc import Iterator

from msgspec.structs import replace

from workloads.counting import TokenCounter
from workloads.readers import columns
from workloads.readers.columns import Row, RowError, key_of, quote
from workloads.readers.conversations import (
    answered_turns,
    is_conversation,
    messages_of,
    role_of,
    system_prompt,
)
from workloads.readers.fields import Fields, valid_text
from workloads.readers.length_traces import Keyed, read_lengths
from workloads.request import Message, Request


def read_prompt(row: Row, fields: Fields, counter: TokenCounter) -> Iterator[Keyed]:
    """Read a prompt. Messages that end in an answer and give no length are a conversation."""
    key = prompt_key(row, fields.spec.input_column)
    if key is None and row.get(fields.input or "") not in (None, ""):
        return read_lengths(row, fields, counter)
    if key is None:
        raise RowError("it has no prompt.")
    if role_of(row.get("role")) == "assistant":
        fields.tally["Records left out for being an assistant's message: {:,}."] += 1
        row.clear()
        return iter(())
    request = _prompt(row, key, fields)
    has_length = row.first([fields.output or "", *columns.OUTPUT_LIMIT])
    if request.messages and request.messages[-1].role == "assistant" and not has_length:
        return answered_turns(request.messages, request, fields, counter)
    request = replace(request, output_tokens=_output_tokens(row, fields, counter))
    return iter([(None, counter.measure(request))])


def read_lengths_or_prompt(row: Row, fields: Fields, counter: TokenCounter) -> Iterator[Keyed]:
    """Read a row of lengths, or its prompt if it has a prompt and no input length."""
    has_prompt = row.get(fields.input or "") in (None, "") and prompt_key(row, None)
    return (read_prompt if has_prompt else read_lengths)(row, fields, counter)


def prompt_key(row: Row, named: str | None) -> str | None:
    return row.first([key_of(named)] if named else columns.MESSAGES + columns.PROMPT)


def is_prose(value: object) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and any(map(str.isalpha, value)))


def _prompt(row: Row, key: str, fields: Fields) -> Request:
    prompt, system = row.pop(key), system_prompt(row, fields)
    request = fields.request(row, input_tokens=0, output_tokens=0)
    is_messages = isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)
    if is_messages or (key in columns.MESSAGES and is_conversation(key, prompt)):
        return replace(request, messages=system + messages_of(prompt, row.names[key], fields))
    if not isinstance(prompt, str):
        raise RowError(f"the prompt is {quote(prompt)}. It must be one text or a list of messages.")
    if system:
        return replace(request, messages=(*system, Message("user", valid_text(prompt))))
    return replace(request, text=valid_text(prompt))


def _output_tokens(row: Row, fields: Fields, counter: TokenCounter) -> int:
    """Return the output length. If `output_column` holds the answer's text, count its tokens."""
    answer = row.get(fields.output or "") if fields.spec.output_column else None
    if isinstance(answer, str) and is_prose(answer):
        return counter.count(valid_text(str(row.pop(fields.output or ""))), is_prompt=False)
    return fields.output_tokens(row, optional=True)
