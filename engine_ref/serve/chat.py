"""A checkpoint's chat template, rendered as transformers renders it, in Jinja's sandbox."""

import json
import re
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine_ref.errors import RequestError

Message = Mapping[str, Any]

# transformers' own block, which marks the assistant's words for training and prints them as is.
GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    """A missing or broken template refuses chats, and leaves plain completions alone."""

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
        template = self._template
        context = {"tools": None, "documents": None, **(variables or {})}
        context["messages"] = [_as_text(message) for message in messages]
        context["add_generation_prompt"] = add_generation_prompt
        try:
            return template.render(context)
        except Exception as error:  # The template is the checkpoint's code, and may raise anything.
            raise RequestError(f"The chat template refused these messages: {error}") from None

    @cached_property
    def _template(self) -> Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(raise_exception=_raise, strftime_now=time.strftime)
        try:
            config = json.loads(self._read("tokenizer_config.json") or "{}")
            source = self._read("chat_template.jinja") or _default_template(config)
            source = GENERATION_TAG.sub(
                lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source
            )
            template = environment.from_string(source, _special_tokens(config))
        except (OSError, ValueError, LookupError, AttributeError, TemplateError) as error:
            raise RequestError(f"The model's chat template cannot be read: {error}") from None
        if not source:
            raise RequestError("The model has no chat template. Send it a plain prompt instead.")
        return template

    def _read(self, name: str) -> str:
        path = self._folder / name
        return path.read_text(encoding="utf-8-sig") if path.exists() else ""


def _default_template(config: dict[str, Any]) -> str:
    found = config.get("chat_template")
    if isinstance(found, list):
        found = {entry["name"]: entry["template"] for entry in found}.get("default")
    return str(found or "")


def _special_tokens(config: dict[str, Any]) -> dict[str, str]:
    """bos_token and its kin, each saved as text or as an added token's fields."""
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    texts = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in named.items()
    }
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def _as_text(message: Message) -> Message:
    """Templates expect content as one string, and OpenAI's API also allows a list of parts."""
    if not isinstance(message.get("role"), str):
        raise RequestError("Each message needs a role.")
    content = message.get("content")
    parts = content if isinstance(content, list) else [{"text": "" if content is None else content}]
    texts = [part.get("text") if isinstance(part, dict) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError("A message's content must be text, or a list of text parts.")
    return {**message, "content": "\n".join(map(str, texts))}


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)
