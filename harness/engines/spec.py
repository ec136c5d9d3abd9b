"""Reads an engine's spec, finds its adapter and model, and checks it before anything starts."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit

from msgspec.structs import force_setattr, replace

from harness.devices.host import other_accelerator
from harness.devices.nvidia import gpus
from harness.engines.adapter import Adapter
from harness.engines.limits import Limits
from harness.engines.registry import (
    adapter_of,
    adapter_or_generic,
    adapters,
    broken_plugins,
    kind_named,
    startable_kinds,
)
from harness.engines.spec_fields import SpecFields, check_headers, expand, refuse_secrets
from harness.keys import with_path_keys_in_variables
from harness.models.resolve import Model, resolve
from harness.urls import proxy_for
from tokendyno_errors import SpecError


class EngineSpec(SpecFields, frozen=True, kw_only=True):
    """An engine's settings, checked against the kinds of engine that are installed."""

    def __post_init__(self) -> None:
        force_setattr(self, "kind", kind_named(self.kind))
        host = _host(self.url) if self.url is not None else None
        force_setattr(self, "url", self.url and with_path_keys_in_variables(self.url))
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
        """True if its kind has no program, so that the user writes the whole command."""
        adapter = adapters().get(self.kind)
        return adapter is not None and not adapter.program

    @property
    def takes_model(self) -> bool:
        """True if its command line has a place for a model."""
        return not self.own_command or self.has_model_placeholder


def parse_spec(text: str) -> EngineSpec:
    """Parse `[label=]kind [the engine's own flags]` or `[label=]URL`."""
    labelled = re.fullmatch(r"((?:(?!://|:\d+\S*\?|\s-|\{)[^=])*)=(.*)", text.strip(), re.DOTALL)
    label, rest = labelled.groups() if labelled else ("", text)
    try:
        words = shlex.split(rest)
    except ValueError as error:
        raise SpecError(f"Cannot split the engine's flags into words: {error}.") from None
    if not words:
        kinds = ", ".join(startable_kinds())
        raise SpecError(f"An engine is a URL or one of {kinds}, such as 'fast=vllm -O3'.")
    first, flags = words[0], tuple(words[1:])
    if re.match(r"[\w.\[\]:-]+:\d+([/?]|$)", first):
        first = f"http://{first}"
    if "://" in first:
        return EngineSpec(label=label, url=first, flags=flags)
    return EngineSpec(label=label, kind=first, flags=flags)


def _host(url: str) -> str:
    if "@" in url.partition("?")[0]:  # The message leaves the URL out, as it may hold a password.
        raise SpecError(
            "An engine's URL may not hold a user or a password, because it is stored with the "
            "results. Put a key in a variable, and name that with --api-key-env or in a --header."
        )
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        shown = "/".join(url.partition("?")[0].split("/")[:3])  # The rest may hold a key.
        raise SpecError(f"{shown!r} is not a server's URL, such as http://127.0.0.1:8000.")
    return parts.netloc


def adapter_for(spec: EngineSpec, limits: Limits) -> Adapter:
    model = model_of(spec, limits)
    if model is None:
        if spec.takes_model:
            raise SpecError(
                f"The engine {spec.label} needs a model: give --model a Hub id, a folder, or a "
                "name such as synthetic:qwen3-0.6b."
            )
        model = Model(name="", folder=Path())
    adapter, devices = adapter_of(spec.kind), gpus(os.environ | expand(spec.env))
    if limits.dtype.lower() == "auto" and any(gpu.lacks_bfloat16 for gpu in devices):
        limits = replace(limits, dtype="float16")
    if not devices and adapter.uses_other_devices and other_accelerator():
        limits = replace(limits, other_device=True)
    return adapter(spec, limits, model, bool(devices))


def model_of(spec: EngineSpec, limits: Limits) -> Model | None:
    """Return the engine's own model or else the plan's, without fetching its weights."""
    model = adapter_or_generic(spec.kind).model_in_flags(spec)
    if model is None:
        if not (name := spec.model or limits.model):
            return None
        model = resolve(name, weights=False)
    if model.gguf and limits.model and limits.model != model.name:
        model = _as_conversion(model, resolve(limits.model, weights=False))
    if spec.tokenizer:
        return replace(model, tokenizer=resolve(spec.tokenizer, weights=False).tokenizer)
    return model


def _as_conversion(file: Model, original: Model) -> Model:
    """Treat a GGUF file as a conversion of the plan's model if their shapes match."""
    shapes = {
        (each.vocab_size, each.architecture and each.architecture.token_bytes(kv_bits=16))
        for each in (file, original)
    }
    if len(shapes) > 1:
        return file
    return replace(file, converted_from=original.name, tokenizer=original.tokenizer)


def check_specs(specs: Sequence[EngineSpec], limits: Limits, installed: bool = True) -> None:
    """Raise a SpecError for engines that cannot start. A dry run passes `installed=False`."""
    _check_pinning(specs, limits)
    refusals: list[str | None] = []
    for spec in specs:
        expand(spec.headers)
        proxy_for(spec.expanded_url)
        if spec.api_key_env and not os.environ.get(spec.api_key_env, "").strip():
            raise SpecError(f"The variable that {spec.label}'s api_key_env names is not set.")
        if spec.url is None and spec.kind in broken_plugins():
            refusals.append(broken_plugins()[spec.kind])
        elif spec.url is None:
            refusals.append(adapter_for(spec, limits).refusal())
            if installed:
                _check_program(spec)
    # A model that one engine cannot run is still measured on the others.
    if len(refusals) == len(specs) and refusals and all(refusals):
        raise SpecError(refusals[0])


def _check_pinning(specs: Sequence[EngineSpec], limits: Limits) -> None:
    """Refuse an accepted length that some engine of the run would not be held to."""
    if (length := limits.accept_length) is None:
        return
    able = ", ".join(kind for kind, adapter in adapters().items() if adapter.pins_acceptance)
    for spec in specs:
        if spec.url or spec.own_command or spec.kind in broken_plugins():
            raise SpecError(
                f"tokendyno cannot tell whether {spec.label} speculates, or pin its accepted "
                f"length. --accept-length is for engines that it starts by their kind: {able}."
            )
        adapter = adapter_for(spec, limits)
        if adapter.speculates and not adapter.pins_acceptance:
            raise SpecError(
                f"{spec.label} speculates, but {spec.kind} cannot pin the accepted length. "
                f"These can: {able}. Leave out that engine, or --accept-length."
            )
        if (most := adapter.most_step_tokens) and (adapter.accept_length or 0) > most:
            raise SpecError(
                f"A step of {spec.label} gives at most {most} tokens, its drafts and one more. "
                f"That is less than the accepted length of {length:g}."
            )


def _check_program(spec: EngineSpec) -> None:
    adapter = adapter_of(spec.kind)
    program = (spec.command or adapter.program or spec.flags)[0]
    advice = "" if spec.command else adapter.how_to_install
    if not shutil.which(program, path=expand(spec.env).get("PATH")):
        raise SpecError(f"Cannot find {program} for the engine {spec.label}. {advice}".strip())
    if adapter.program and not (spec.command or "PATH" in spec.env or adapter.installed()):
        raise SpecError(f"The engine {spec.label} cannot run here. {advice}")
