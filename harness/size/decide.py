"""Decides how many replicas are needed. Measurements of one replica overrule the simulator."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from harness.metrics.slo import Slo, SloStatus, screen_slo
from harness.plan.steps import LoadStep
from harness.results.run import Cell
from harness.results.sizing import Calibration, Comparison, Figures, Routing, Sizing, Trial
from harness.size.fleets import FleetSearch, figure_ms, tightest
from harness.size.predict import caveats, saturation

INDEPENDENT_TURNS = (
    "To hold the rate, a session's turns were sent without waiting for each other. Real turns are "
    "further apart, so they may get fewer cache hits."
)
MOST_TRIALS = 5
PESSIMISTIC = 1.25  # A prediction this far above the measurement may have asked for too many.


def judge(cell: Cell, comparison: Comparison, slo: Slo, replicas: int | None) -> Trial:
    """Check one trial against the SLO. A replica that fails part of its share misses it too."""
    check = screen_slo(slo, cell)
    meets, reason = None if check.status is SloStatus.UNKNOWN else check.met, check.reason
    if cell.requests_failed and cell.requests_ok and replicas:
        meets = False
        reason = f"{cell.requests_failed:,} requests failed ({cell.failures[0].cause})"
    return Trial(replicas=replicas, comparison=comparison, meets_slo=meets, reason=reason)


def _breach(figures: Figures, slo: Slo) -> str:
    limit, used = tightest(figures, slo)
    name, value_ms = limit.metric.short_name, used * limit.limit_ms
    return f"{name} is {value_ms:,.1f} ms, over {limit.limit_ms:,g} ms"


def corrected_slo(idle: Trial, slo: Slo) -> Slo:
    """Widen each limit by as much as the simulator overstated an idle server's figure."""
    limits = []
    for limit in slo.limits:
        predicted_ms = figure_ms(idle.comparison.predicted, limit) or 0
        bias = predicted_ms / (figure_ms(idle.comparison.measured, limit) or math.inf)
        limits.append(replace(limit, limit_ms=limit.limit_ms * max(bias, 1.0)))
    return Slo(tuple(limits))


def next_replicas(trials: Sequence[Trial], slo: Slo, least: int) -> int | None:
    """Pick the fleet to try next, or None: more after a miss, fewer after an easy pass."""
    loaded = [trial for trial in trials if trial.replicas]
    last = loaded[-1]
    if last.meets_slo is None or len(loaded) >= MOST_TRIALS:
        return None
    failed = max((trial.replicas or 0 for trial in loaded if not trial.meets_slo), default=0)
    passed = min((trial.replicas or 0 for trial in loaded if trial.meets_slo), default=0)
    if not passed:
        return failed + math.ceil(failed / 8) * (1 << (len(loaded) - 1))
    if failed:
        return (failed + passed) // 2 if passed - failed > 1 else None
    predicted, measured = (
        tightest(figures, slo)[1]
        for figures in (last.comparison.predicted, last.comparison.measured)
    )
    fewer = max(passed - math.ceil(passed / 8), least)
    return fewer if predicted > PESSIMISTIC * measured and fewer < passed else None


def _holds_over_time(trial: Trial, search: FleetSearch, routing: Routing) -> bool:
    """Return whether a pass with fewer replicas than predicted is more than a short trial's luck.

    It is if the simulator expected this trial to miss, or if a long simulation passes once it is
    scaled by measured ÷ predicted.
    """
    assert trial.replicas is not None
    steady = search.outcome(trial.replicas, routing).fleet.predicted
    figures = trial.comparison.predicted, trial.comparison.measured, steady
    predicted, measured, lasting = (tightest(each, search.slo)[1] for each in figures)
    return predicted > 1 or lasting * measured <= predicted


def conclude(
    calibration: Calibration,
    step: LoadStep,
    search: FleetSearch,
    routing: Routing,
    predicted: int | None,
    trials: Sequence[Trial],
) -> Sizing:
    slo, demand, last = step.slo, search.demand, trials[-1]
    assert slo is not None
    passes = {trial.replicas: trial for trial in trials if trial.replicas and trial.meets_slo}
    lucky = [
        count
        for count, trial in passes.items()
        if count < (predicted or 0) and not _holds_over_time(trial, search, routing)
    ]
    passed = min(passes.keys() - lucky, default=None)
    replicas = passed or (last.replicas if last.meets_slo is None else None)
    streams = search.outcome(replicas, routing).streams if replicas else 1.0
    doubts = caveats(calibration, step, streams)
    if last.meets_slo is None:
        doubts += (f"The last measurement cannot be used. {last.reason}",)
    doubts += tuple(
        f"With {count}, a short measurement met the SLO, but a longer load is predicted to miss it."
        for count in lucky
        if count < (replicas or math.inf)
    )
    if demand.load.rate and step.workload.conversations < len(step.workload.requests):
        doubts += (INDEPENDENT_TURNS,)
    sizing = Sizing(
        engine=calibration.engine,
        workload=step.workload.name,
        rate=demand.rate,
        peak_s=demand.peak_s,
        slo=str(slo),
        routing=routing,
        replicas=replicas,
        predicted_replicas=predicted,
        basis="measured" if passed or last.meets_slo is False else "predicted",
        trials=tuple(trials),
        caveats=doubts,
    )
    if replicas is None:
        return replace(sizing, limit=_why_none(search, last, slo))
    return _with_headroom(sizing, search, replicas)


def _why_none(search: FleetSearch, last: Trial, slo: Slo) -> str:
    if last.replicas:
        return f"with as many as {last.replicas:,}, {last.reason}"
    if last.meets_slo is False:
        return f"even on an idle server, {last.reason}"
    if tightest(search.idle, slo)[1] > 1:
        return f"even on an idle server, the predicted {_breach(search.idle, slo)}"
    return "every fleet that was simulated misses it"


def _with_headroom(sizing: Sizing, search: FleetSearch, replicas: int) -> Sizing:
    """Add the simulated fleets, and the headroom if no measurement overruled the simulator."""
    doubts = sizing.caveats + saturation(search.capacity_share(replicas))
    sizing = replace(sizing, fleets=search.curves(replicas), caveats=doubts)
    if replicas == sizing.predicted_replicas:
        headroom, limit = search.headroom(replicas, sizing.routing)
        return replace(sizing, predicted_headroom=headroom, limit=limit)
    misses = [trial for trial in sizing.trials if trial.meets_slo is False]
    limits = [f"with {trial.replicas}, {trial.reason}" for trial in misses]
    return replace(sizing, limit=limits[-1] if limits else "")


def priced(sizing: Sizing, search: FleetSearch, replica_price: float | None) -> Sizing:
    if replica_price is None or sizing.replicas is None:
        return sizing
    workload, cost = search.demand.workload, replica_price * sizing.replicas
    tokens_per_hour = 3600 * sizing.rate * workload.output_tokens / len(workload.requests)
    return replace(sizing, cost_per_hour=cost, cost_per_million_tokens=1e6 * cost / tokens_per_hour)
