"""Decides how many replicas are needed, and whether the trials confirm it."""

from collections.abc import Sequence

from msgspec.structs import replace

from harness.metrics.evidence import Tally
from harness.metrics.slo import Slo, SloCheck, SloStatus, check_slo, screen_slo
from harness.plan.steps import LoadStep
from harness.results.sizing import Calibration, Sizing, Trial
from harness.run.slo_trials import needed_s
from harness.size.fleets import FleetSearch, can_predict, tightest
from harness.size.predict import caveats, saturation
from harness.size.tails import pooled
from harness.size.trials import Measured, TrialPlanner

INDEPENDENT_TURNS = (
    "To hold the rate, a session's turns were sent without waiting for each other. Real turns are "
    "further apart, so they may get fewer cache hits."
)


def conclude(planner: TrialPlanner, done: Sequence[Measured]) -> Sizing:
    """Give the answer that the trials support. Only the confirming trial can confirm a fleet."""
    search, predicted = planner.search, planner.predicted
    slo, demand = search.slo, search.demand
    loaded = [each for each in done if each.replicas]
    lightest = max((each.replicas or 0 for each in loaded), default=None)
    sizing = Sizing(
        engine=done[0].cell.engine,
        workload=demand.workload.name,
        rate=demand.rate,
        peak_s=demand.peak_s,
        slo=str(slo),
        routing=planner.routing,
        replicas=None,
        predicted_replicas=predicted,
        trials=tuple(_stored(each, slo) for each in done),
        # At a heavier load, a queue that the simulator underrates would pass for a tail.
        tails=pooled([each.tails for each in done if each.replicas in (None, lightest)]),
    )
    if reason := planner.why_no_fleet(done):
        return replace(sizing, basis="measured", limit=reason)
    missed = [
        each
        for each in loaded
        if check_slo(slo, each.cell).missed and (each.confirming or not planner.passes(each))
    ]
    worst = max(missed, key=lambda each: each.replicas or 0, default=None)
    least = (worst.replicas or 0) + 1 if worst else search.least
    if worst:
        limit = f"with {worst.replicas}, {screen_slo(slo, worst.cell).reason}"
        sizing = replace(sizing, limit=limit)
    final = next((each for each in done if each.confirming), None)
    check = _confirmation(final, done, slo) if final else _without_confirming(planner, done)
    if final and final.replicas and check.met:
        span = min(least, final.replicas), final.replicas
        if worst and least < final.replicas:
            sizing = replace(sizing, caveats=(f"No trial ruled out {least:,} replicas.",))
        return replace(sizing, replicas=final.replicas, basis="measured", replica_range=span)
    passed = final.replicas if final else planner.best(loaded)
    # A trial that confirms nothing cannot overrule the simulator in the fleet's favour.
    replicas = max(passed or 0, predicted) if predicted else None
    if worst and (replicas or 0) < least:
        replicas = None
    if not predicted and not worst:
        sizing = replace(sizing, limit=_why_none_predicted(search))
    least = min(least, replicas or least)
    return replace(
        sizing,
        replicas=replicas,
        replica_range=(least, replicas if passed else None),
        unconfirmed=check.reason,
        confirming_s=needed_s(
            slo, demand.rate / (replicas or least), final.cell if final else None
        ),
    )


def _stored(trial: Measured, slo: Slo) -> Trial:
    check = check_slo(slo, trial.cell)
    return Trial(
        replicas=trial.replicas,
        comparison=trial.comparison,
        meets_slo=None if check.status is SloStatus.UNKNOWN else check.met,
        reason=check.reason,
        confirming=trial.confirming,
        requests=trial.cell.requests_ok + trial.cell.requests_failed,
        duration_s=trial.cell.duration_s,
    )


def _confirmation(final: Measured, done: Sequence[Measured], slo: Slo) -> SloCheck:
    """Check the confirming trial. Slow requests in trials at no more load count against it too."""
    check = check_slo(slo, final.cell)
    if check.missed:
        return replace(check, reason=f"The confirming trial missed the SLO: {check.reason}.")
    lighter = [e.cell for e in done if not e.replicas or e.replicas >= (final.replicas or 0)]
    for limit in slo.limits if check.met else ():
        tally = sum((limit.tally(cell) for cell in lighter), Tally())
        is_percentile = limit.statistic.startswith("p")
        if is_percentile and tally.over and not tally.is_surely_under(limit.allowed_share):
            reason = f"The last trial met {limit}, but earlier ones had too many slow requests."
            return SloCheck(SloStatus.UNKNOWN, reason)
    return check


def _without_confirming(planner: TrialPlanner, done: Sequence[Measured]) -> SloCheck:
    """Say why there was no confirming trial."""
    last, searched = screen_slo(planner.search.slo, done[-1].cell), [e for e in done if e.replicas]
    if last.status is SloStatus.UNKNOWN:
        return last
    if searched and not planner.best(searched):
        reason = "No fleet that was tried met the SLO with room to spare."
    elif planner.planned.requests or planner.planned.duration:
        reason = "--requests or --duration made the trials too short to confirm it."
    else:
        reason = "The budget left no time for a confirming trial."
    return SloCheck(SloStatus.UNKNOWN, reason)


def _why_none_predicted(search: FleetSearch) -> str:
    limit, used = tightest(search.idle, search.slo)
    if used <= 1:
        return "every fleet that was simulated misses it"
    figure = f"{limit.metric.short_name} is {used * limit.limit_ms:,.1f} ms"
    return f"even on an idle server, the predicted {figure}, over {limit.limit_ms:,g} ms"


def explained(
    sizing: Sizing,
    calibration: Calibration,
    step: LoadStep,
    search: FleetSearch,
    in_brief: bool = False,
) -> Sizing:
    """Add the caveats, the simulated fleets, and the headroom if the simulator was right."""
    replicas, routing = sizing.replicas, sizing.routing
    streams = search.outcome(replicas, routing).streams if replicas else 1.0
    doubts = sizing.caveats + caveats(calibration, step, streams)
    if search.demand.load.rate and step.workload.conversations < len(step.workload.requests):
        doubts += (INDEPENDENT_TURNS,)
    if replicas is None:
        return replace(sizing, caveats=doubts)
    doubts += saturation(search.capacity_share(replicas))
    doubts += tuple(
        f"{each.replicas} may be enough: a trial met the SLO, with too little room to confirm it."
        for each in sizing.trials
        if each.replicas
        and sizing.replica_range
        and sizing.replica_range[0] <= each.replicas < replicas
        and tightest(each.comparison.measured, search.slo)[1] <= 1
    )
    if in_brief:
        return replace(sizing, caveats=doubts)
    sizing = replace(sizing, fleets=search.curves(replicas), caveats=doubts)
    if replicas != sizing.predicted_replicas or not can_predict(search.slo):
        return sizing
    headroom, limit = search.headroom(replicas, routing)
    return replace(sizing, predicted_headroom=headroom, limit=limit)


def priced(sizing: Sizing, search: FleetSearch, replica_price: float | None) -> Sizing:
    if replica_price is None or sizing.replicas is None:
        return sizing
    workload, cost = search.demand.workload, replica_price * sizing.replicas
    tokens_per_hour = 3600 * sizing.rate * workload.output_tokens / len(workload.requests)
    return replace(sizing, cost_per_hour=cost, cost_per_million_tokens=1e6 * cost / tokens_per_hour)
