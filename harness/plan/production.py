"""Fixes the limits of servers that a user will deploy, so that no later load changes them."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from harness.devices.nvidia import gpus
from harness.engines.continuations import CONTEXT as FIDELITY_CONTEXT
from harness.engines.limits import CHAT_TEMPLATE_TOKENS
from harness.engines.memory_budget import share_device
from harness.plan.schedule import Schedule, arrange, limits_for, step_maker
from harness.plan.schema import Plan, PlanError, Production
from harness.plan.steps import LoadStep
from harness.plan.tables import Table, read_table
from harness.results.folder import PLAN

USUAL_CONTEXT = 4096
CPU_CONTEXTS = 4  # On a CPU, a paged KV cache holds at least this many whole contexts.


def for_production(plan: Plan, steps: Sequence[LoadStep]) -> Schedule:
    """Arrange these steps on servers that are fit to deploy. The schedule's plan keeps them so."""
    if plan.accept_length:
        raise PlanError(
            "With --accept-length an engine's output is not the model's, so its command cannot be "
            "deployed. Leave it out, or compare the engines with `tokendyno bench`."
        )
    production, asked = plan.production, plan.workloads[0].spec.context
    if production is None or asked:
        fresh = _sized(replace(plan, production=None), steps, asked)
        production = production if production and production.context == fresh.context else fresh
    return arrange(step_maker(replace(plan, production=production)), steps)


def kept_production(folder: Path) -> Table:
    """Return a stored run's limits as a flag. Free memory differs, so a resumed run keeps them."""
    stored = read_table(folder / PLAN) if (folder / PLAN).exists() else {}
    return {"production": stored["production"]} if "production" in stored else {}


def _sized(plan: Plan, steps: Sequence[LoadStep], asked: int | None) -> Production:
    needs = limits_for(plan, steps)
    least = needs.context + (CHAT_TEMPLATE_TOKENS if needs.chat else 0)
    least = max(least, FIDELITY_CONTEXT if plan.fidelity else 0)
    context = max(asked, least) if asked else max(USUAL_CONTEXT, 1 << (least - 1).bit_length())
    context = min(context, step_maker(plan).context or context)
    kv_tokens = None if gpus() else max(needs.kv_tokens or 0, CPU_CONTEXTS * context)
    wanted = replace(needs, context=context, chat=False, kv_tokens=kv_tokens)
    return Production(
        context=context,
        slots=needs.slots,
        kv_bytes=share_device(plan.engines, wanted).limits.kv_bytes,
        reuses_prompts=bool(needs.cache_tokens) and not needs.verbatim,
    )
