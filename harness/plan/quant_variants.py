"""Implements `--quant`: adds a variant of each engine for each scheme that it supports."""

import itertools
import re

from msgspec import Struct
from msgspec.structs import replace

from harness.engines.adapter import Adapter
from harness.engines.limits import Limits
from harness.engines.registry import adapters
from harness.engines.spec import adapter_for
from harness.plan.schema import Plan, PlanError, PlannedEngine

KV_PREFIX = re.compile("kv[-_:=]", re.IGNORECASE)


class Scheme(Struct, frozen=True):
    """A format for the weights, for the KV cache, or for both, as in Q4_K_M+kv-q8_0."""

    weights: str | None = None
    kv: str | None = None

    def __str__(self) -> str:
        return "+".join(filter(None, (self.weights, self.kv and f"kv-{self.kv}")))


def parse_scheme(text: str) -> Scheme:
    kinds = adapters().values()
    known = {name: Scheme(weights=name) for kind in kinds for name in kind.weight_formats}
    known |= {f"kv-{name}": Scheme(kv=name) for kind in kinds for name in kind.kv_flags}
    spellings = {name.lower(): scheme for name, scheme in known.items()}
    parts = []
    for word in map(str.strip, text.split("+")):
        if (part := spellings.get(KV_PREFIX.sub("kv-", word).lower())) is None:
            raise PlanError(f"There is no scheme {word!r}. Choose from: {', '.join(known)}.")
        parts.append(part)
    weights = [part.weights for part in parts if part.weights]
    kv = [part.kv for part in parts if part.kv]
    if len(weights) > 1 or len(kv) > 1:
        raise PlanError(f"{text!r} has two formats of the same kind. Put a comma between schemes.")
    return Scheme(next(iter(weights), None), next(iter(kv), None))


def with_variants(plan: Plan) -> Plan:
    """Add each engine's variants after it, with the same workloads. A second call adds nothing."""
    plan = replace(plan, quant=tuple(dict.fromkeys(str(parse_scheme(text)) for text in plan.quant)))
    new: dict[str, list[PlannedEngine]] = {engine.label: [] for engine in plan.engines}
    for engine, scheme in _pairs(plan):
        if not _kind_refusal(engine, scheme) and _label(engine, scheme) not in new:
            new[engine.label].append(_variant(engine, scheme))
    engines = tuple(each for engine in plan.engines for each in (engine, *new[engine.label]))
    workloads = []
    for workload in plan.workloads:
        added = (variant.label for label in workload.engines for variant in new.get(label, ()))
        workloads.append(replace(workload, engines=(*workload.engines, *added)))
    return replace(plan, engines=engines, workloads=tuple(workloads))


def missing_variants(plan: Plan) -> tuple[set[str], list[str]]:
    """Return the labels of the variants that cannot run, and notes that say why."""
    labels, schemes = set(), dict[tuple[str, str], list[str]]()
    for engine, scheme in _pairs(plan):
        if reason := _kind_refusal(engine, scheme) or _model_refusal(plan, engine, scheme):
            labels.add(_label(engine, scheme))
            schemes.setdefault((engine.label, reason), []).append(str(scheme))
    return labels, [
        f"{label} has no variant for {', '.join(names)}: {reason}."
        for (label, reason), names in schemes.items()
    ]


def without_variants(plan: Plan) -> Plan:
    originals = {engine.label: engine for engine, _ in _pairs(plan)}
    return replace(plan, engines=tuple(originals.values()) or plan.engines)


def origin_of(plan: Plan, label: str) -> str:
    """Return the label of the engine that this one is a variant of, or else its own."""
    return next(
        (each.label for each, scheme in _pairs(plan) if _label(each, scheme) == label), label
    )


def scheme_flags(plan: Plan, engine: PlannedEngine, scheme: Scheme) -> tuple[str, ...]:
    """Return the flags that a scheme adds to an engine, or none if the engine cannot use it."""
    if _kind_refusal(engine, scheme) or _model_refusal(plan, engine, scheme):
        return ()
    return _variant(engine, scheme).flags[len(engine.flags) :]


def _pairs(plan: Plan) -> list[tuple[PlannedEngine, Scheme]]:
    """Pair each engine with each scheme. Skip engines that are variants, as in a stored plan."""
    pairs = list(itertools.product(plan.engines, map(parse_scheme, plan.quant)))
    variants = {_label(*pair) for pair in pairs}
    return [(engine, scheme) for engine, scheme in pairs if engine.label not in variants]


def _kind_refusal(engine: PlannedEngine, scheme: Scheme) -> str | None:
    kind = adapters().get(engine.kind, Adapter)
    if engine.url:
        return "it is a running server"
    takes_weights = scheme.weights is None or scheme.weights in kind.weight_formats
    takes_kv = scheme.kv is None or scheme.kv in kind.kv_flags
    return None if takes_weights and takes_kv else "it has no such format"


def _model_refusal(plan: Plan, engine: PlannedEngine, scheme: Scheme) -> str | None:
    if plan.placed:
        return None  # Only its node knows the model.
    limits = Limits(model=plan.model, dtype=plan.dtype)
    original = adapter_for(engine, limits)
    if original.refusal():
        return "it cannot run the model"
    if scheme.weights and original.precision.quantised:
        return f"its weights are {original.precision.weights} already"
    if scheme.kv and original.precision.quantised_kv:
        return f"its KV cache is {original.precision.kv} already"
    refusal = adapter_for(_variant(engine, scheme), limits).refusal()
    return refusal and refusal.removesuffix(".")


def _label(engine: PlannedEngine, scheme: Scheme) -> str:
    return f"{engine.label} {scheme}"


def _variant(engine: PlannedEngine, scheme: Scheme) -> PlannedEngine:
    flags = engine.flags + (("--quantization", scheme.weights) if scheme.weights else ())
    if scheme.kv:
        flags += adapters()[engine.kind].kv_flags[scheme.kv]
    return replace(engine, label=_label(engine, scheme), flags=flags)
