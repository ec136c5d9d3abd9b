"""From a spec to its adapter and its model, and the checks that need no engine started."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from harness.devices.nvidia import gpus
from harness.engines.adapter import Adapter
from harness.engines.limits import Limits
from harness.engines.registry import adapter_of, adapter_or_generic, adapters, broken_plugins
from harness.engines.spec import EngineSpec
from harness.engines.spec_fields import expand
from harness.models.resolve import Model, resolve
from tokendyno_errors import SpecError


def installed_kinds() -> list[str]:
    return [kind for kind, adapter in adapters().items() if adapter.installed()]


def adapter_for(spec: EngineSpec, limits: Limits) -> Adapter:
    model = model_of(spec, limits)
    if model is None:
        if spec.takes_model:
            raise SpecError(
                f"The engine {spec.label} needs a model: give --model a Hub id, a folder, or a "
                "name such as synthetic:qwen3-0.6b."
            )
        model = Model(name="", folder=Path())
    return adapter_of(spec.kind)(spec, limits, model, bool(gpus(os.environ | expand(spec.env))))


def model_of(spec: EngineSpec, limits: Limits) -> Model | None:
    """The engine's own model or else the plan's, without its weights."""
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
    """A GGUF file with the shapes of the plan's model is held to that model's answers."""
    shapes = {
        (each.vocab_size, each.architecture and each.architecture.token_bytes(kv_bits=16))
        for each in (file, original)
    }
    if len(shapes) > 1:
        return file
    return replace(file, converted_from=original.name, tokenizer=original.tokenizer)


def check_specs(specs: Sequence[EngineSpec], limits: Limits, installed: bool = True) -> None:
    """Refuse what cannot work before anything starts. A dry run need not have them `installed`."""
    refusals: list[str | None] = []
    for spec in specs:
        expand(spec.headers)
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


def _check_program(spec: EngineSpec) -> None:
    adapter = adapter_of(spec.kind)
    program = (spec.command or adapter.program or spec.flags)[0]
    advice = "" if spec.command else adapter.how_to_install
    if not shutil.which(program, path=expand(spec.env).get("PATH")):
        raise SpecError(f"Cannot find {program} for the engine {spec.label}. {advice}".strip())
    if adapter.program and not (spec.command or "PATH" in spec.env or adapter.installed()):
        raise SpecError(f"The engine {spec.label} cannot run here. {advice}")
