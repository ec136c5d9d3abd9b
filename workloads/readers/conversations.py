"""Reads datasets of conversations, held as messages, alternating texts, pairs or transcripts."""

import json
import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from workloads.counting import TokenCounter
from workloads.readers import columns
from workloads.readers.columns import Row, RowError, key_of, quote
from workloads.readers.fields import Fields, label, valid_text
from workloads.readers.length_traces import Keyed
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


def read_sharegpt(row: Row, fields: Fields, counter: TokenCounter) -> Iterator[Keyed]:
    messages = system_prompt(row, fields) + take_messages(row, columns.CONVERSATION, fields)
    shared = Request(input_tokens=0, output_tokens=0, arrival_s=fields.arrivals.take(row))
    return answered_turns(messages, shared, fields, counter)


def read_dataset(row: Row, fields: Fields, counter: TokenCounter) -> Iterator[Keyed]:
    """Read an instruction, or a conversation in any shape other than ShareGPT's."""
    if row.first(columns.INSTRUCTION):
        messages = _instruction(row, fields)
    else:
        messages = take_messages(row, columns.CONVERSATION, fields)
    messages = system_prompt(row, fields) + messages
    shared = fields.request(row, input_tokens=0, output_tokens=0)
    if any(message.role == "assistant" for message in messages):
        return answered_turns(messages, shared, fields, counter)
    questions = [place + 1 for place, each in enumerate(messages) if each.role == "user"]
    shared = replace(shared, output_tokens=fields.output_tokens(row, optional=True))
    return _turns(messages, questions, shared, fields, counter)


def answered_turns(
    messages: Messages, shared: Request, fields: Fields, counter: TokenCounter
) -> Iterator[Keyed]:
    """Make a request per recorded answer, with the history before it and the answer's length."""
    answers = [
        place
        for place in range(1, len(messages))
        if messages[place].role == "assistant" and messages[place - 1].role == "user"
    ]
    if answers:
        unanswered = len(messages) - 1 - answers[-1]
        fields.tally["Messages left out for following the last answer: {:,}."] += unanswered
    return _turns(messages, answers, shared, fields, counter)


def _turns(
    messages: Messages, ends: list[int], shared: Request, fields: Fields, counter: TokenCounter
) -> Iterator[Keyed]:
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
            answer_tokens = counter.count(messages[end].content, is_prompt=False)
            request = replace(request, output_tokens=answer_tokens)
        if turn:
            request = replace(request, after=key - 1, think_ms=0)
        yield key, counter.measure(request)


def is_conversation(key: str, value: object) -> bool:
    """Say whether a value is a conversation. A column named `data` must hold only texts."""
    if isinstance(value, str):
        return value.lstrip().startswith(("[{", '["')) or _SPEAKER.match(value) is not None
    return isinstance(value, list) and (key != "data" or all(isinstance(v, str) for v in value))


def system_prompt(row: Row, fields: Fields) -> Messages:
    named = fields.spec.system_column
    if named is None and row.first(columns.SYSTEM):
        fields.tally["System prompts left out (system_column=NAME sends them): {:,}."] += 1
    text = row.take([key_of(named)]) if named else None
    return () if text is None else (Message("system", _content(text, fields)),)


def take_messages(row: Row, keys: Sequence[str], fields: Fields) -> Messages:
    key = row.first([key_of(named)] if (named := fields.spec.input_column) else keys)
    if key is None:
        raise RowError("it has no conversation.")
    return messages_of(row.pop(key), row.names[key], fields)


def messages_of(value: object, name: str, fields: Fields) -> Messages:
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


def role_of(value: object) -> str:
    role = label(value).lower().rstrip(".")
    return _ROLES.get(role, role)


def _element(element: dict[str, object], name: str, fields: Fields) -> list[Message]:
    row = Row.of(element, depth=0)
    if isinstance(role := row.take(columns.ROLE), str):
        said = [(role_of(role), row.take(_TEXT) or "")]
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
