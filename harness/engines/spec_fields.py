"""Defines the fields of an engine's spec, and the checks that hold for every kind of engine."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import parse_qsl

from msgspec import Meta, Struct, field, json

from harness.keys import SECRET_NAME, is_secret_header, is_secret_parameter, secret_in
from tokendyno_errors import SpecError
from workloads.credentials import key_spans

GENERIC_KIND = "openai"  # The kind of a server that no adapter recognises.
START_TIMEOUT_S = 900.0
VARIABLE = re.compile(r"\$\{(\w+)\}")
HIDDEN_PART = (
    " It stands for a part of the URL that may be a key. Set it to that part, or give the whole "
    "URL with --engine."
)
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


class SpecFields(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """An engine's settings as the user gave them, which is all that an adapter reads.

    They are safe to store: `url`, `env` and `headers` refer to a secret as ${VARIABLE}.
    """

    label: str = ""  # By default the kind, or the URL's host and port.
    kind: str = GENERIC_KIND
    flags: tuple[str, ...] = ()
    url: str | None = None  # Attach to this server, and start none.
    command: tuple[str, ...] = ()  # In place of the program on PATH.
    env: dict[str, str] = field(default_factory=dict)
    model: str | None = None  # In place of the plan's.
    tokenizer: str | None = None  # A model to take it from, where `model` brings none.
    headers: dict[str, str] = field(default_factory=dict)
    api_key_env: str | None = None
    body: dict[str, Any] = field(default_factory=dict)
    start_timeout_s: Annotated[float, Meta(gt=0)] = START_TIMEOUT_S

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.command + self.flags

    @property
    def expanded_url(self) -> str:
        return expand({"url": self.url or ""})["url"]

    @property
    def has_model_placeholder(self) -> bool:
        return any("{model}" in word for word in self.arguments)


def expand(values: Mapping[str, str]) -> dict[str, str]:
    """Fill in each ${VARIABLE} from the environment."""

    def value_of(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            advice = HIDDEN_PART if match[1].startswith("URL_SECRET_") else ""
            raise SpecError(f"An engine's settings use {match[0]}, which is not set.{advice}")
        return os.environ[match[1]].strip()

    return {name: VARIABLE.sub(value_of, value) for name, value in values.items()}


def check_headers(headers: Mapping[str, str]) -> None:
    for name, value in headers.items():
        if not HEADER_NAME.fullmatch(name) or not value.isprintable():
            raise SpecError(f"The header {name!r} holds characters that HTTP does not allow.")


def refuse_secrets(spec: SpecFields) -> None:
    address, _, query = (spec.url or "").partition("?")
    written = (" ".join(spec.arguments), address, spec.label, json.encode(spec.body).decode())
    if secret := next(filter(None, map(secret_in, written)), None):
        raise SpecError(
            f"{secret} would be stored with the results. Set the engine's own variable, such as "
            "VLLM_API_KEY, LLAMA_API_KEY or HF_TOKEN, in the environment instead."
        )
    secret_names = [name for name, value in spec.headers.items() if is_secret_header(name, value)]
    secret_names += filter(SECRET_NAME.search, spec.env)
    parameters = parse_qsl(query)
    secret_names += [name for name, value in parameters if is_secret_parameter(name, value)]
    for name, value in (*spec.env.items(), *spec.headers.items(), *parameters):
        if value and (name in secret_names or secret_in(value)) and not VARIABLE.search(value):
            raise SpecError(
                f"The value of {name} would be stored with the results. Put it in an environment "
                "variable, and write ${THAT_VARIABLE} in its place."
            )
    if key_spans(query):
        raise SpecError("The URL's query holds a key, which would be stored. Write ${VARIABLE}.")
    if spec.api_key_env is not None and not re.fullmatch(r"[A-Za-z_]\w*", spec.api_key_env):
        raise SpecError("api_key_env takes the name of an environment variable, not the key.")
