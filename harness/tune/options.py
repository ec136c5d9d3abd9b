"""Reads a plan for `tune`: picks its one load, and the settings to search for each engine."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from harness.engines.memory_budget import share_device
from harness.engines.search_space import BATCH_LIMIT, Dimension
from harness.engines.spec import adapter_for
from harness.plan.defaults import default_engines
from harness.plan.engine_entries import grid_choices
from harness.plan.quant_variants import Scheme, parse_scheme, scheme_flags, without_variants
from harness.plan.reading import listed_engines, make_plan
from harness.plan.schedule import Schedule, fills_the_gpu
from harness.plan.schema import Plan, PlanError, PlannedEngine
from harness.plan.tables import Table
from harness.precision import Precision
from harness.results.tuning import Setting
from harness.tune.space import Space, words
from tokendyno_errors import UsageError

TUNED_PLAN = "tuned.toml"


def plan_to_tune(
    file: Path | None, flags: Table, bounded: bool, picks_rates: bool
) -> tuple[Plan, list[str]]:
    """Narrow a plan to one load, and return it with notes on what was left out.

    `bounded` means that --max-kl was given, so --quant names precisions to search.
    """
    if not flags.get("engines") and not listed_engines(file, spread=False):
        flags = flags | {"engines": [default_engines()[0].kind]}
    plan = make_plan(file, flags, spread=False)
    plan = without_variants(plan) if bounded else plan
    planned, *others = plan.workloads
    if others:
        raise PlanError("Settings are tuned for one workload. Pick one with --workload.")
    engines_used = [
        each for each in plan.engines if each.label in (planned.engines or [each.label])
    ]
    if running := next((each for each in engines_used if each.url), None):
        raise PlanError(
            f"{running.label} is a running server, but tune must restart it with other flags. "
            "Name an engine such as vllm, or give a plan with the server's command and a grid."
        )
    notes = []
    if len(planned.levels()) > 1 and not picks_rates:
        notes.append("Only the heaviest load is tuned. Pick another with --concurrency or --rate.")
    if plan.fidelity and not bounded:
        notes.append("`tune` measures fidelity only under --max-kl.")
    heaviest = replace(
        planned,
        concurrency=tuple(sorted(planned.concurrency)[-1:]),
        rate=tuple(sorted(planned.rate)[-1:]),
        engines=(),
        profile=False,
    )
    narrowed = replace(plan, engines=tuple(engines_used), workloads=(heaviest,))
    return replace(narrowed, fidelity=bounded, reference=None), notes


def check_max_kl(max_kl: float | None) -> None:
    if max_kl is not None and not 0 < max_kl < math.inf:
        raise PlanError("--max-kl must be above 0, such as 0.02 nats per token.")


def space_of(schedule: Schedule, engine: PlannedEngine, bounded: bool) -> Space:
    """Return the engine's grid, or else its adapter's flags that the user has not set."""
    found = grid_space(engine.grid).dimensions or _offered(schedule, engine)
    if bounded:
        found += _precisions(schedule, engine)
    if not (found := tuple(each for each in found if any(each.choices))):
        raise PlanError(
            f"{engine.label} has no flag left to tune. List the flags to try in a plan, as in "
            'grid = { "--threads" = [2, 4, 8] }.'
        )
    return Space(found)


def grid_space(grid: Mapping[str, list[Any]]) -> Space:
    dimensions = []
    for name, values in grid.items():
        ordered = all(type(value) in (int, float) for value in values)
        choices = grid_choices(name, sorted(values) if ordered else values)
        dimensions.append(Dimension(tuple(dict.fromkeys(choices)), ordered))
    return Space(tuple(dimensions))


def _offered(schedule: Schedule, engine: PlannedEngine) -> tuple[Dimension, ...]:
    adapter = adapter_for(engine, schedule.limits_of(engine))
    (step,), flags, found = schedule.steps, adapter.flags(), []
    for each in adapter.space():
        limits_batch = BATCH_LIMIT in each.relieves
        fixed = any(flags.settled(name) or name in engine.env for name in each.names)
        if limits_batch and step.load.concurrency:  # The default already fits every stream.
            each = Dimension(each.choices[: each.choices.index(()) + 1], ordered=True)
        if not (fixed or (limits_batch and schedule.plan.slots)):
            found.append(each)
    # Dimensions are first tried in this order. A smaller batch seldom wins, so it comes last.
    return tuple(sorted(found, key=lambda each: each.ordered and not each.choices[-1]))


def _precisions(schedule: Schedule, engine: PlannedEngine) -> tuple[Dimension, ...]:
    plan = schedule.plan

    def dimension(schemes: Sequence[Scheme], *relieves: str) -> tuple[Dimension, ...]:
        choices = [flags for each in schemes if (flags := scheme_flags(plan, engine, each))]
        # The search tries the last choice first, so that must be the mildest quantisation.
        return (Dimension(((), *reversed(choices)), relieves=relieves),) if choices else ()

    if plan.quant or engine.grid:
        return dimension([parse_scheme(text) for text in plan.quant])
    usual = list(map(parse_scheme, adapter_for(engine, schedule.limits).tuned_schemes))
    weights = dimension([each for each in usual if each.weights], "memory_bandwidth", "compute")
    return weights + dimension([each for each in usual if each.kv], "kv_capacity")


def with_setting(engine: PlannedEngine, setting: Setting, label: str) -> PlannedEngine:
    flags = tuple(choice for choice in setting if choice[0].startswith("-"))
    env = dict(choice[0].split("=", 1) for choice in setting if choice not in flags)
    changed = {"flags": engine.flags + words(flags), "env": engine.env | env}
    return replace(engine, label=label, grid={}, **changed)


def precision_with(schedule: Schedule, engine: PlannedEngine, setting: Setting) -> Precision | None:
    """Return a setting's precision. It is None for a custom command or invalid flags."""
    changed = with_setting(engine, setting, engine.label)
    try:
        return None if engine.own_command else adapter_for(changed, schedule.limits).precision
    except UsageError:
        return None


def fits_twice(schedule: Schedule, engine: PlannedEngine) -> bool:
    limits = schedule.limits_of(engine)
    if not engine.own_command and adapter_for(engine, limits).flags().given("--port"):
        return False
    if fills_the_gpu(schedule.plan, engine):
        return False
    return len(share_device([engine, engine], limits).groups) == 1


def tuned_plan(plan: Plan, chosen: Mapping[str, tuple[Setting, Setting]]) -> Plan:
    """Make a plan with each engine's baseline as LABEL, and its best setting as LABEL-tuned."""
    engines, taken = [], {engine.label for engine in plan.engines}
    for engine in (each for each in plan.engines if each.label in chosen):
        (base, best), label = chosen[engine.label], engine.label
        while label in taken:
            label += "-tuned"
        taken.add(label)
        engines += [with_setting(engine, base, engine.label), with_setting(engine, best, label)]
    return replace(plan, engines=tuple(engines), quant=(), fidelity=None)
