"""Turns the options of `size` and `predict` into the loads to measure or simulate."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from harness.load.spec import Load
from harness.plan.reading import LEVELS, make_plan
from harness.plan.schedule import Schedule, arrange, step_maker
from harness.plan.schema import Plan, PlanError, PlannedWorkload
from harness.plan.steps import LoadStep, LoadStepMaker
from harness.plan.tables import Table
from harness.results.sizing import Routing
from harness.run.slo_trials import whole_step
from tokendyno_errors import UsageError, suggest
from workloads.sampling import sample

# Probes reach this far even for a shorter workload, so that `predict` can answer for others.
PROBED_CONTEXT = 1024


def parse_routing(text: str) -> Routing:
    routings: tuple[Routing, ...] = get_args(Routing)
    for routing in routings:
        if routing == str(text).strip().lower().replace("_", "-"):
            return routing
    raise UsageError(f"There is no routing {text!r}. {suggest(str(text), routings)}")


def sizing_schedule(plan: Plan, check: bool) -> Schedule:
    """Make one step per workload and rate. It sets the engines' limits, and trials use it."""
    workloads = plan.workloads if check else tuple(map(_as_demand, plan.workloads))
    maker = step_maker(replace(plan, repeats=1, workloads=workloads))
    make = maker.make if check else lambda planned, load: _demanded(maker, planned, load)
    steps = [make(each, load) for each in workloads for load in each.levels()]
    _refuse_embeddings(steps)
    return arrange(maker, steps, min(PROBED_CONTEXT, maker.context or PROBED_CONTEXT))


def _as_demand(planned: PlannedWorkload) -> PlannedWorkload:
    if not planned.slo:
        raise PlanError("Sizing needs limits to meet: --slo ttft.p99=500ms,tpot.p99=50ms.")
    if planned.rate:
        return planned
    return replace(planned, concurrency=(), requests_per_stream=None, replay=True)


def _demanded(maker: LoadStepMaker, planned: PlannedWorkload, load: Load) -> LoadStep:
    """Make the step to size for. --requests and --duration only limit the trial's length."""
    step = whole_step(maker, planned, load)
    if load.replay and not step.workload.duration_s:
        raise PlanError(
            f"Sizing needs a request rate, and {step.workload.name} has no timestamps. "
            "Give --rate, such as --rate 100."
        )
    return step


def prediction_steps(file: Path, flags: Table) -> list[LoadStep]:
    """Make the loads to predict, from a stored run's plan file with `flags` laid over it."""
    if not file.exists():  # The results file has no plan beside it.
        plan = make_plan(None, flags)
        maker = LoadStepMaker(plan, context=None, tokenizer=None)
    else:
        plan = make_plan(file, _with_inherited(flags, make_plan(file).workloads))
        try:
            maker = step_maker(plan)
        except UsageError:  # The model need not be on this machine.
            maker = LoadStepMaker(plan, context=None, tokenizer=None)
    steps = [_predicted(maker, each, load) for each in plan.workloads for load in each.levels()]
    _refuse_embeddings(steps)
    return steps


def _predicted(maker: LoadStepMaker, planned: PlannedWorkload, load: Load) -> LoadStep:
    """Make a step to predict. A load that is shorter than a file draws from all of its rows."""
    count = load.requests or round((load.rate or 0) * (load.duration_s or 0))
    if planned.spec.is_preset or load.replay or not count:
        return maker.make(planned, load)
    whole = whole_step(maker, planned, load)
    drawn = sample(whole.workload, min(count, len(whole.workload.requests)), whole.load.seed)
    return LoadStep(planned, drawn, whole.load)


def _with_inherited(flags: Table, own: Sequence[PlannedWorkload]) -> Table:
    """Give a new workload the SLO and load of the run's first. Two lengths make a new one."""
    if not flags.get("workloads") and flags.get("input_len") and flags.get("output_len"):
        flags = flags | {"workloads": [{"name": "fixed"}]}
    labels = [each.spec.label or each.spec.name for each in own]
    if all(entry in labels for entry in flags.get("workloads") or ()):
        return flags
    inherited: Table = {"slo": own[0].slo}
    if not any(map(flags.get, LEVELS)):
        inherited |= {"rate": own[0].rate or None, "concurrency": own[0].concurrency or None}
    return inherited | flags


def _refuse_embeddings(steps: Iterable[LoadStep]) -> None:
    if any(step.workload.embeds for step in steps):
        raise UsageError("Embeddings cannot be simulated. Use `tokendyno capacity` for them.")
