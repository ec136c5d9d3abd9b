"""Reads datasets of text: prompts, and conversations as messages, pairs or transcripts."""

import json
import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from workloads.readers import columns
from workloads.readers.columns import Row, RowError, key_of, quote
from workloads.readers.cut_prompts import whole
from workloads.readers.fields import Fields, is_prose, label, valid_text
from workloads.readers.length_traces import Keyed, read_lengths
from workloads.request import Message, Request

Messages = tuple[Message, ...]

_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model"), "assistant"),
}
_TEXT = (*columns.CONTENT, "text")
# An element with no role is a question, and perhaps its answer.
_QUESTION = ("input", "human", "user")
_ANSWER = ("output", "response", "assistant")
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")


def read_sharegpt(row: Row, fields: Fields) -> Iterator[Keyed]:
    messages = _system_prompt(row, fields) + _take_messages(row, columns.CONVERSATION, fields)
    shared = Request(input_tokens=0, output_tokens=0, arrival_s=fields.arrivals.take(row))
    return _answered_turns(messages, shared, fields)


def read_dataset(row: Row, fields: Fields) -> Iterator[Keyed]:
    """Read an instruction, or a conversation in any shape other than ShareGPT's."""
    if row.first(columns.INSTRUCTION):
        messages = _instruction(row, fields)
    else:
        messages = _take_messages(row, columns.CONVERSATION, fields)
    messages = _system_prompt(row, fields) + messages
    shared = fields.request(row, input_tokens=0, output_tokens=0)
    if any(message.role == "assistant" for message in messages):
        return _answered_turns(messages, shared, fields)
    questions = [place + 1 for place, each in enumerate(messages) if each.role == "user"]
    shared = replace(shared, output_tokens=fields.output_tokens(row, optional=True))
    return _turns(messages, questions, shared, fields)


def _answered_turns(messages: Messages, shared: Request, fields: Fields) -> Iterator[Keyed]:
    """Make a request per recorded answer, with the history before it and the answer's length."""
    answers = [
        place
        for place in range(1, len(messages))
        if messages[place].role == "assistant" and messages[place - 1].role == "user"
    ]
    if answers:
        unanswered = len(messages) - 1 - answers[-1]
        fields.tally["Messages left out for following the last answer: {:,}."] += unanswered
    return _turns(messages, answers, shared, fields)


def _turns(messages: Messages, ends: list[int], shared: Request, fields: Fields) -> Iterator[Keyed]:
    """Yield a copy of `shared` per index in `ends`, with the earlier messages as its prompt."""
    if not ends:
        fields.tally["Conversations left out for having no answered question: {:,}."] += 1
    if fields.spec.turns == "first":
        fields.tally["Later turns left out (turns=all sends them): {:,}."] += len(ends[1:])
        ends = ends[:1]
    for turn, end in enumerate(ends):
        key = fields.new_key()
        request = replace(shared, messages=messages[:end])
        if end < len(messages) and messages[end].role == "assistant":
            answer_tokens = fields.counter.count(messages[end].content, is_prompt=False)
            request = replace(request, output_tokens=answer_tokens)
        if turn:
            request = replace(request, after=key - 1, think_ms=0)
        yield key, fields.counter.measure(request)


def is_conversation(key: str, value: object) -> bool:
    """Say whether a value is a conversation. A column named `data` must hold only texts."""
    if isinstance(value, str):
        return value.lstrip().startswith(("[{", '["')) or _SPEAKER.match(value) is not None
    return isinstance(value, list) and (key != "data" or all(isinstance(v, str) for v in value))


def _system_prompt(row: Row, fields: Fields) -> Messages:
    named = fields.spec.system_column
    if named is None and row.first(columns.SYSTEM):
        fields.tally["System prompts left out (system_column=NAME sends them): {:,}."] += 1
    text = row.take([key_of(named)]) if named else None
    return () if text is None else (Message("system", _content(text, fields)),)


def _take_messages(row: Row, keys: Sequence[str], fields: Fields) -> Messages:
    key = row.first([key_of(named)] if (named := fields.spec.input_column) else keys)
    if key is None:
        raise RowError("it has no conversation.")
    return _messages_of(row.pop(key), row.names[key], fields)


def _messages_of(value: object, name: str, fields: Fields) -> Messages:
    if isinstance(value, str):
        value = _transcript(value) if _SPEAKER.match(value) else _json_in_cell(value, name)
    if not isinstance(value, list):
        raise RowError(f"{name} must be a list of messages, and is {quote(value)}.")
    messages: list[Message] = []
    for place, each in enumerate(value):
        if isinstance(each, dict):
            messages += _element(each, name, fields)
        elif isinstance(each, str):  # Benchmarks list only the questions, as `turns`.
            answers = place % 2 and key_of(name) != "turns"
            messages.append(Message("assistant" if answers else "user", valid_text(each)))
        else:
            raise RowError(f"{name} must be a list of messages, and holds {quote(each)}.")
    return tuple(messages)


def _role_of(value: object) -> str:
    role = label(value).lower().rstrip(".")
    return _ROLES.get(role, role)


def _element(element: dict[str, object], name: str, fields: Fields) -> list[Message]:
    row = Row.of(element, depth=0)
    if isinstance(role := row.take(columns.ROLE), str):
        said = [(_role_of(role), row.take(_TEXT) or "")]
    elif question := row.take(_TEXT if key_of(name) == "turns" else _QUESTION):
        said = [("user", question), ("assistant", row.take(_ANSWER))]
    else:
        raise RowError(f"the message {quote(element)} has no role.")
    fields.ignore(row, under=f"{name}[].")
    return [Message(role, _content(text, fields)) for role, text in said if text is not None]


def _instruction(row: Row, fields: Fields) -> Messages:
    """Read an Alpaca or Dolly record: an instruction, an optional input, and an answer."""
    parts = (row.take(columns.INSTRUCTION), row.take(["input", "context"]))
    question = Message("user", "\n\n".join(_content(part, fields) for part in parts if part))
    answer = row.take(_ANSWER)
    return (question, Message("assistant", valid_text(str(answer)))) if answer else (question,)


def _transcript(text: str) -> list[dict[str, str]]:
    parts = _SPEAKER.split(text)[1:]
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": role, "content": content} for role, content in pairs]


def _json_in_cell(text: str, name: str) -> object:
    """Parse a list of messages that a table holds as JSON in one cell."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise RowError(
            f"{name} is {quote(text)}, which is not a JSON list of messages. "
            "Export the dataset as JSON Lines."
        ) from None


def _content(value: object, fields: Fields) -> str:
    texts = []
    for part in value if isinstance(value, list) else [value]:
        text = part.get("text") if isinstance(part, dict) else part
        if isinstance(text, str):
            texts.append(text)
        else:
            fields.tally[
                "Images and other parts of messages left out for not being text: {:,}."
            ] += 1
    return valid_text("\n".join(texts))


def read_prompt(row: Row, fields: Fields) -> Iterator[Keyed]:
    """Read a prompt. Messages that end in an answer and give no length are a conversation."""
    key = prompt_key(row, fields.spec.input_column)
    if key is None and (row.first([fields.input or ""]) or fields.is_other_record(row)):
        return read_lengths(row, fields)
    if key is None:
        raise RowError("it has no prompt.")
    if _role_of(row.get("role")) == "assistant":
        fields.tally["Records left out for being an assistant's message: {:,}."] += 1
        row.clear()
        return iter(())
    request = _prompt(row, key, fields)
    has_length = row.first([fields.output or "", *columns.OUTPUT_LIMIT]) or fields.usage(row).output
    if request.messages and request.messages[-1].role == "assistant" and not has_length:
        return _answered_turns(request.messages, request, fields)
    request = replace(request, output_tokens=_output_tokens(row, fields))
    return iter([(None, whole(fields.counter.measure(request), fields.logged_input(row), fields))])


def read_lengths_or_prompt(row: Row, fields: Fields) -> Iterator[Keyed]:
    """Read a row of lengths, or its prompt if it has a prompt and no input length."""
    has_prompt = row.get(fields.input or "") in (None, "") and prompt_key(row, None)
    return (read_prompt if has_prompt else read_lengths)(row, fields)


def prompt_key(row: Row, named: str | None) -> str | None:
    return row.first([key_of(named)] if named else columns.MESSAGES + columns.PROMPT)


def _prompt(row: Row, key: str, fields: Fields) -> Request:
    prompt, system = row.pop(key), _system_prompt(row, fields)
    request = fields.request(row, input_tokens=0, output_tokens=0)
    is_messages = isinstance(prompt, list) and prompt and isinstance(prompt[0], dict)
    if is_messages or (key in columns.MESSAGES and is_conversation(key, prompt)):
        return replace(request, messages=system + _messages_of(prompt, row.names[key], fields))
    if not isinstance(prompt, str):
        raise RowError(f"the prompt is {quote(prompt)}. It must be one text or a list of messages.")
    if system:
        return replace(request, messages=(*system, Message("user", valid_text(prompt))))
    return replace(request, text=valid_text(prompt))


def _output_tokens(row: Row, fields: Fields) -> int:
    """Return the output length. If `output_column` holds the answer's text, count its tokens."""
    answer = row.get(fields.output or "") if fields.spec.output_column else None
    if isinstance(answer, str) and is_prose(answer):
        return fields.counter.count(valid_text(str(row.pop(fields.output or ""))), is_prompt=False)
    return fields.output_tokens(row, optional=True)
