"""Renders a checkpoint's chat template as transformers does, in Jinja's sandbox."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine_ref.errors import RequestError
from engine_ref.model.special_tokens import special_tokens, tokenizer_settings
from engine_ref.serve.call_formats import SAMPLE_CHAT, SAMPLE_TOOL, CallFormat, find_format

Message = Mapping[str, Any]

# transformers' own block, which marks the assistant's words for training and prints them as is.
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")

MAX_MESSAGE_FIELDS = 32  # Pairs of a role and a field. Each costs one more rendering.
PLAIN_FIELDS = {"role", "content", "tool_call_id"}  # The last only pairs a result with its call.
REASONING_FIELDS = {
    "reasoning_content",
    "reasoning",
    "reasoning_details",
    "thinking_blocks",
    "thinking",
}
# A template that reads such a field, or that cuts the reasoning out of a message's content.
REASONING_SIGN = re.compile(r"""[."'](?:reasoning(?:_content)?|thinking)\b|</think>""")
PART_FIELDS = {"type", "text", "cache_control"}
SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")
OWN_VARIABLES = {"messages", "add_generation_prompt"}
# Stands in for a message's content. No change of case, trimming or escaping alters it.
MARK = "7350914{:07d}"
MARKS = re.compile(r"7350914(\d{7})")


class Compiled(NamedTuple):
    template: Template
    variables: set[str]  # Those that it reads, and a caller may set.
    source: str


class ChatTemplate:
    """Renders chats. A missing or broken template refuses only chats, not plain completions."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        if not messages:
            raise RequestError("messages is empty.")
        if isinstance(messages, Mapping) or not all(isinstance(m, Mapping) for m in messages):
            raise RequestError('A chat is a list of messages: [{"role": "user", "content": "Hi"}].')
        template = self._compiled(variables).template
        context = {"tools": None, "documents": None, **(variables or {})}
        context["messages"] = [_for_template(message) for message in messages]
        context["add_generation_prompt"] = add_generation_prompt
        try:
            return template.render(context)
        except Exception as error:  # The template is the checkpoint's code, and may raise anything.
            raise RequestError(f"The chat template refused these messages: {error}") from None

    def check_nothing_is_lost(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """Refuse a chat of which the template would leave a part out.

        Templates skip the roles, fields and variables that they do not know, with no error.
        """
        for name, value in (variables or {}).items():
            if name in OWN_VARIABLES or (value and name not in self._compiled(variables).variables):
                raise _left_out(f"{name!r:.80} in chat_template_kwargs")

        def attempt(chat: Sequence[Message]) -> str | None:
            with suppress(RequestError):  # It looked at what was changed, so it does not skip it.
                return self.render(chat, add_generation_prompt, variables)
            return None

        marked = [
            {**message, "content": MARK.format(index)} if message.get("content") else message
            for index, message in enumerate(messages)
        ]
        if (whole := attempt(marked)) is None:
            return
        shown = set(map(int, MARKS.findall(whole)))
        for index, message in enumerate(messages):
            # Some formats have no place for the assistant's own words beside its calls.
            if message.get("content") and index not in shown and not message.get("tool_calls"):
                raise _left_out(f"messages[{index}], whose role is {message['role']!r:.80}")
        for role, field in _other_fields(messages):
            without = [{**each} for each in marked]
            for message in without:
                if message["role"] == role:
                    message.pop(field, None)
            if attempt(without) == whole and not self._drops_on_purpose(field, variables):
                raise _left_out(f"the field {field!r:.80} in a message whose role is {role!r:.80}")

    def _drops_on_purpose(self, field: str, variables: Mapping[str, Any] | None) -> bool:
        """Say whether a field is reasoning, and the template chooses which reasoning to show."""
        source = self._compiled(variables).source
        return field in REASONING_FIELDS and REASONING_SIGN.search(source) is not None

    @cached_property
    def call_format(self) -> CallFormat:
        """The format of this template's tool calls. One that this engine lacks is refused."""
        sample, source = "", self._for_tools.source
        with suppress(RequestError):
            sample = self.render(SAMPLE_CHAT, True, {"tools": [SAMPLE_TOOL]})
        return find_format(sample, source)

    def _compiled(self, variables: Mapping[str, Any] | None) -> Compiled:
        return self._for_tools if variables and variables.get("tools") else self._default

    @cached_property
    def _default(self) -> Compiled:
        return self._compile(for_tools=False)

    @cached_property
    def _for_tools(self) -> Compiled:
        return self._compile(for_tools=True)

    def _compile(self, for_tools: bool) -> Compiled:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=time.strftime)
        try:
            config = tokenizer_settings(self._folder)
            source = self._read("chat_template.jinja") or _named_template(config, "default")
            if for_tools:  # A checkpoint may keep a second template for chats with tools.
                own = self._read("additional_chat_templates/tool_use.jinja")
                source = own or _named_template(config, "tool_use") or source
            source = GENERATION_TAG.sub(
                lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source
            )
            template = environment.from_string(source, special_tokens(config))
        except (OSError, ValueError, LookupError, AttributeError, TemplateError) as error:
            raise RequestError(f"The model's chat template cannot be read: {error}") from None
        if not source:
            raise RequestError("The model has no chat template. Send it a plain prompt instead.")
        return Compiled(template, meta.find_undeclared_variables(environment.parse(source)), source)

    def _read(self, name: str) -> str:
        path = self._folder / name
        return path.read_text(encoding="utf-8-sig") if path.exists() else ""


def with_short_ids(messages: Sequence[Message]) -> list[Message]:
    """Give calls and their results the ids of nine characters that Mistral's templates demand."""

    def shortened(entry: Any, field: str) -> Any:
        given = entry.get(field) if isinstance(entry, Mapping) else None
        if not isinstance(given, str) or SHORT_ID.fullmatch(given):
            return entry
        return {**entry, field: sha256(given.encode()).hexdigest()[:9]}

    chat = [shortened(message, "tool_call_id") for message in messages]
    for index, message in enumerate(chat):
        if isinstance(calls := message.get("tool_calls"), list):
            chat[index] = {**message, "tool_calls": [shortened(call, "id") for call in calls]}
    return chat


def _named_template(config: dict[str, Any], name: str) -> str:
    found = config.get("chat_template")
    if not isinstance(found, list):
        found = [{"name": "default", "template": found}]
    return str({entry["name"]: entry["template"] for entry in found}.get(name) or "")


def _other_fields(messages: Sequence[Message]) -> list[tuple[str, str]]:
    pairs = {
        (message["role"], field)
        for message in messages
        for field, value in message.items()
        # A result's `name` only repeats that of its call.
        if value and field not in PLAIN_FIELDS and (message["role"], field) != ("tool", "name")
    }
    if len(pairs) > MAX_MESSAGE_FIELDS:
        raise RequestError(f"The messages hold over {MAX_MESSAGE_FIELDS} kinds of field.")
    return sorted(pairs)


def _left_out(what: str) -> RequestError:
    return RequestError(f"The model's chat template would skip {what}. Change it, or leave it out.")


def _for_template(message: Message) -> Message:
    """Give a message as templates expect it: content as one string, and arguments as objects."""
    if not isinstance(message.get("role"), str):
        raise RequestError("Each message needs a role.")
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"text": "" if content is None else content}]
    plain = {**message, "content": "\n".join(map(_text_of, parts))}
    if calls := plain.pop("tool_calls", None):  # Some templates ask only if the field is there.
        plain["tool_calls"] = (
            list(map(_with_parsed_arguments, calls)) if isinstance(calls, list) else calls
        )
    return plain


def _with_parsed_arguments(call: Any) -> Any:
    try:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        return {**call, "function": {"name": name, "arguments": json.loads(arguments or "{}")}}
    except (TypeError, LookupError, ValueError, RecursionError):
        return call  # The template gets whatever is not a JSON text as it is.


def _text_of(part: object) -> str:
    if isinstance(part, dict):
        if (kind := part.get("type", "text")) not in ("text", "input_text", "output_text"):
            raise RequestError(f"This engine takes only text, and no {kind!r:.80} part.")
        for field in part.keys() - PART_FIELDS:
            if part[field]:
                raise RequestError(f"This engine does not support {field!r:.80} in a text part.")
        if isinstance(text := part.get("text"), str):
            return text
    raise RequestError("A message's content must be text, or a list of text parts.")


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Write plain JSON.

    Jinja's own filter escapes HTML and sorts keys, unlike any training data.
    """
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
