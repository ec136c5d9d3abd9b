"""Reads what `recommend` was asked: the traffic and its rate, the candidates, and the budget."""

import hashlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace as changed

from harness.budget import Budget
from harness.engines.registry import adapter_or_generic
from harness.metrics.slo import Slo
from harness.plan.defaults import default_engines
from harness.plan.production import for_production, kept_production
from harness.plan.quant_variants import origin_of, parse_scheme, with_variants
from harness.plan.reading import listed_engines, make_plan
from harness.plan.schedule import Schedule
from harness.plan.schema import Plan, PlanError, PlannedEngine, PlannedWorkload
from harness.plan.steps import LoadStep
from harness.results.folder import RESULTS, load_results
from harness.results.recommendation import Candidate, Selection
from harness.results.run import Command
from harness.results.watch import WORKLOAD, watched_rate
from harness.run.destination import Invocation
from harness.run.resume import refuse
from harness.size.fleets import demands
from harness.size.options import sizing_schedule
from harness.tune.options import check_max_kl
from harness.tune.search import reopened
from harness.watch.decide import peak_to_mean
from workloads.build import build
from workloads.spec import WorkloadSpec

DEFAULT_BUDGET_S = 1800.0
GATE_REPEATS = 5
GATE_S, GATE_REQUESTS = 30, 24  # The least load in one of the gate's repeats.


@dataclass(frozen=True)
class Brief:
    """A brief holds what one run of `recommend` was asked to do."""

    schedule: Schedule  # Its one step is the whole fleet's load.
    selection: Selection  # As the run begins or resumes.
    budget: Budget

    @property
    def slo(self) -> Slo:
        assert self.schedule.steps[0].slo is not None
        return self.schedule.steps[0].slo

    @property
    def probing(self) -> Schedule:
        """The schedule for searches. Its arrivals are even, so that short probes are alike."""
        (step,) = self.schedule.steps
        planned = changed(step.planned, rate=(), replay=False, requests=None, duration=None)
        # A search opens with a pilot load, which warms the engine up.
        planned = changed(planned, arrival="constant", warmup=planned.warmup or 0)
        load = changed(step.load, rate=self.selection.rate, arrival="constant", burstiness=1.0)
        return replace(self.schedule, steps=(LoadStep(planned, step.workload, load),))


def plan_brief(asked: Invocation, budget: Budget, max_kl: float | None) -> Brief:
    """Plan a run of `recommend`. A resumed run keeps the options that are not given again."""
    earlier = _earlier(asked)
    if math.isinf(budget.total_s):
        budget.total_s = earlier.budget_s if earlier else DEFAULT_BUDGET_S
    max_kl = earlier.max_kl if earlier and max_kl is None else max_kl
    check_max_kl(max_kl)
    plan = _with_precisions(_plan(asked), max_kl)
    planned, source = _with_rate(plan.workloads[0])
    notes = ["Only the highest rate is planned for."] if len(planned.rate) > 1 else []
    planned = changed(planned, rate=tuple(sorted(planned.rate)[-1:]), engines=(), profile=False)
    if (label := _stops_at_its_end_token(plan)) and _may_stop_early(planned.spec):
        planned = changed(planned, spec=changed(planned.spec, ignore_eos=False))
        notes.append(f"{label} cannot ignore the end token, so every engine may stop there.")
    # Fidelity is measured only for a candidate that may win.
    sized = sizing_schedule(changed(plan, workloads=(planned,), fidelity=False), check=False)
    schedule = for_production(sized.plan, sized.steps).one_at_a_time(notes)
    (step,) = schedule.steps
    work = msgspec.json.encode((step.hash, str(step.slo), max_kl))
    peak = max(demands(step.workload, step.load), key=lambda demand: demand.rate)
    selection = Selection(
        rate=peak.rate,
        output_tokens_per_s=peak.rate * peak.workload.output_tokens / len(peak.workload.requests),
        rate_source=source,
        slo=str(step.slo),
        max_kl=max_kl,
        gpu_price=plan.gpu_price,
        budget_s=budget.total_s,
        work=hashlib.sha256(work).hexdigest()[:16],
        candidates=tuple(_candidate(plan, engine) for engine in schedule.engines),
    )
    return Brief(schedule, _resumed(asked.folder, earlier, selection), budget)


def _earlier(asked: Invocation) -> Selection | None:
    if not asked.resume or not (asked.folder / RESULTS).exists():
        return None
    results = load_results(asked.folder)
    if results.cells and results.made_by is not Command.RECOMMEND:
        refuse(asked.folder, "it was not a run of `recommend`")
    return results.selection


def _resumed(folder: Path, earlier: Selection | None, fresh: Selection) -> Selection:
    if earlier is None or not any(each.rate is not None for each in earlier.candidates):
        return fresh
    if earlier.work != fresh.work:
        refuse(folder, "it had another workload, rate, SLO or --max-kl")
    same_budget = earlier.budget_s == fresh.budget_s
    known = {
        each.engine: each
        if same_budget
        else changed(each, tuned=False, failure="", trials=tuple(reopened(each.trials)))
        for each in earlier.candidates
        if each.rate is not None
    }
    return changed(
        fresh,
        rate_source=earlier.rate_source,
        spent_s=earlier.spent_s if same_budget else 0.0,
        sizing_s=earlier.sizing_s if same_budget else {},
        candidates=tuple(known.get(each.engine, each) for each in fresh.candidates),
    )


def _plan(asked: Invocation) -> Plan:
    flags = asked.flags | (kept_production(asked.folder) if asked.resume else {})
    if flags.get("concurrency"):
        raise PlanError(
            "recommend takes no --concurrency. Give --rate, or a trace with timestamps."
        )
    if not flags.get("engines") and not listed_engines(asked.plan_file, spread=False):
        flags |= {"engines": list(dict.fromkeys(each.kind for each in default_engines()))}
    plan = make_plan(asked.plan_file, flags, spread=False)
    planned, *others = plan.workloads
    if others:
        raise PlanError("A deployment is chosen for one workload. Pick one with --workload.")
    if not planned.slo:
        raise PlanError("recommend needs limits to meet: --slo ttft.p99=500ms,tpot.p99=50ms.")
    takers = [each for each in plan.engines if each.label in (planned.engines or [each.label])]
    return changed(plan, engines=tuple(takers))


def _with_precisions(plan: Plan, max_kl: float | None) -> Plan:
    """Add each engine's usual formats of weights under --max-kl, unless --quant names others."""
    if plan.quant and not max_kl:
        raise PlanError("--quant needs --max-kl, the most KL that you accept, such as 0.02.")
    if plan.quant or not max_kl:
        return plan
    kinds = (adapter_or_generic(each.kind) for each in plan.engines if not each.own_command)
    usual = (name for kind in kinds for name in kind.tuned_schemes if parse_scheme(name).weights)
    return with_variants(changed(plan, quant=tuple(usual)))


def _with_rate(
    planned: PlannedWorkload,
) -> tuple[PlannedWorkload, Literal["given", "trace", "watch"]]:
    """Take a missing rate from a watch run's busiest minute, or else leave it to the trace."""
    path = Path(planned.spec.name).expanduser()
    if not planned.spec.is_preset and (path / WORKLOAD).is_file():
        path /= WORKLOAD
        planned = changed(planned, spec=changed(planned.spec, name=str(path)))
    if planned.rate:
        return planned, "given"
    if path.suffix.lower() == ".toml" and (rate := watched_rate(path)):
        if (path.parent / RESULTS).exists():
            rate *= peak_to_mean(load_results(path.parent).watch)
        no_other_load = {"concurrency": (), "requests_per_stream": None, "replay": False}
        return changed(planned, rate=(rate,), **no_other_load), "watch"
    return planned, "trace"


def _stops_at_its_end_token(plan: Plan) -> str | None:
    kinds = ((each.label, adapter_or_generic(each.kind)) for each in plan.engines)
    return next((label for label, kind in kinds if not kind.takes_ignore_eos), None)


def _may_stop_early(spec: WorkloadSpec) -> bool:
    """Return whether the model's own answers are the traffic. They are not for random prompts."""
    is_open = spec.ignore_eos is None and not spec.is_preset
    return is_open and build(spec, 1).has_own_text


def _candidate(plan: Plan, engine: PlannedEngine) -> Candidate:
    label = engine.label
    return Candidate(
        engine=label, origin=origin_of(plan, label), measured_as=label, has_grid=bool(engine.grid)
    )


def recommended_plan(plan: Plan, engine: PlannedEngine, replica_rate: float) -> Plan:
    """Make the plan of one replica under its share of the load, which `gate` and `bench` take."""
    share = changed(
        plan.workloads[0],
        rate=(float(f"{replica_rate:.4g}"),),
        replay=False,
        requests=None,
        duration=float(max(GATE_S, math.ceil(GATE_REQUESTS / replica_rate))),
    )
    return changed(
        plan,
        engines=(engine,),
        workloads=(share,),
        repeats=GATE_REPEATS,
        extra_repeats=0,
        quant=(),
        fidelity=None,
        reference=None,
    )
