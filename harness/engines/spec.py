"""An engine as a user names it, on the command line or in a plan."""

import re
import shlex
from urllib.parse import urlsplit

from msgspec.structs import force_setattr

from harness.engines.registry import adapters, kind_named, startable_kinds
from harness.engines.spec_fields import SpecFields, check_headers, refuse_secrets
from tokendyno_errors import SpecError


class EngineSpec(SpecFields, frozen=True, kw_only=True):
    """An engine's settings, checked against the kinds of engine that are installed."""

    def __post_init__(self) -> None:
        force_setattr(self, "kind", kind_named(self.kind))
        host = _host(self.url) if self.url is not None else None
        force_setattr(self, "label", self.label.strip() or host or self.kind)
        if self.url and (self.flags or self.command or self.env):
            raise SpecError(
                f"The engine {self.label} is a running server, so it takes no flags, command or "
                "environment."
            )
        if not self.url and self.own_command and "{port}" not in "".join(self.arguments):
            raise SpecError(
                f"The engine {self.label} needs a kind ({', '.join(startable_kinds())}), a url, "
                "or a command with {port} in it."
            )
        check_headers(self.headers)
        refuse_secrets(self)

    @property
    def own_command(self) -> bool:
        """Whether its kind has no program, so that the user writes the whole command."""
        adapter = adapters().get(self.kind)
        return adapter is not None and not adapter.program

    @property
    def takes_model(self) -> bool:
        """Whether its command line has a place for a model. The user's own may have none."""
        return not self.own_command or self.has_model_placeholder


def parse_spec(text: str) -> EngineSpec:
    """`[label=]kind [the engine's own flags]`, or `[label=]URL`."""
    labelled = re.fullmatch(r"((?:(?!://|\s-|\{)[^=])*)=(.*)", text.strip(), re.DOTALL)
    label, rest = labelled.groups() if labelled else ("", text)
    try:
        words = shlex.split(rest)
    except ValueError as error:
        raise SpecError(f"Cannot split the engine's flags into words: {error}.") from None
    if not words:
        kinds = ", ".join(startable_kinds())
        raise SpecError(f"An engine is a URL or one of {kinds}, such as 'fast=vllm -O3'.")
    first, flags = words[0], tuple(words[1:])
    if re.match(r"[\w.\[\]:-]+:\d+(/|$)", first):
        first = f"http://{first}"
    if "://" in first:
        return EngineSpec(label=label, url=first, flags=flags)
    return EngineSpec(label=label, kind=first, flags=flags)


def _host(url: str) -> str:
    if "@" in url or "?" in url:  # The message leaves the URL out, as it may hold a password.
        raise SpecError(
            "An engine's URL may not hold a user, a password or a query, because it is stored "
            "with the results. Put an API key in OPENAI_API_KEY."
        )
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise SpecError(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000.")
    return parts.netloc
