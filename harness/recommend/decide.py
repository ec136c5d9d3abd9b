"""Ranks the candidates of `recommend`, divides its budget, and says why each loser lost."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from harness.metrics.slo import QUEUE_S, Slo, screen_slo
from harness.results.recommendation import Candidate, Recommendation, Selection
from harness.results.run import Cell
from harness.results.sizing import Sizing
from harness.run.slo_trials import least_confirming_s
from harness.size.fleets import tightest

# A replica that sustains this many times the whole rate is enough, and a faster one saves nothing.
ENOUGH = 2.0
HOPELESS = 1 / 3  # Of the best rate. An adapter's own flags hardly ever make up for more.
# An overload of a fifth breaks a limit on waiting in a probe that is this many times the limit.
PROBE_LIMITS = 5
SHORTEST_PROBE_S = 2.0
PROBES_PER_SCREENING = 7
SCREENING_SHARE, FINAL_SHARE = 0.3, 0.4  # Of the budget.
# Of the budget, and then the least and the most seconds.
VERIFYING = 0.04, 3.0, 120.0
CALIBRATING = 0.07, 20.0, 180.0
SEARCH_TRIALS = 2  # Those that `size` should have time for, before its confirming trial.
SLACK = 1.2


def portion_s(portion: tuple[float, float, float], budget_s: float) -> float:
    share, least_s, most_s = portion
    return min(max(share * budget_s, min(least_s, 2 * share * budget_s)), most_s)


def probe_s(slo: Slo, budget_s: float, candidates: int) -> float:
    """Return how long a search's probes last: long enough for a queue to show, if time allows."""
    waits_s = [e.limit_ms / 1e3 for e in slo.limits if e.name.startswith(("ttft_ms", "e2e_ms"))]
    wanted_s = PROBE_LIMITS * min(waits_s, default=QUEUE_S)
    affordable_s = SCREENING_SHARE * budget_s / candidates / PROBES_PER_SCREENING
    return min(max(min(max(wanted_s, affordable_s / 2), affordable_s), SHORTEST_PROBE_S), QUEUE_S)


def kept_for_final_s(selection: Selection, slo: Slo, left_s: float) -> float:
    """Return the time that screening and tuning must leave for verifying and sizing the winner.

    Tuning gives way first. Only a confirming trial that cannot fit at all gets no time.
    """
    budget_s, best = selection.budget_s, leader(selection.candidates)
    replicas = math.ceil(selection.rate / best.rate) + 1 if best and best.rate else 1
    start_s = max((t.start_s for each in selection.candidates for t in each.trials), default=0.0)
    before_s = start_s + portion_s(VERIFYING, budget_s) + portion_s(CALIBRATING, budget_s)
    least_s = before_s + SLACK * least_confirming_s(slo, selection.rate / replicas)
    if least_s > left_s:
        return min(FINAL_SHARE * budget_s, left_s)
    searching_s = min(SLACK * SEARCH_TRIALS * QUEUE_S, (left_s - least_s) / 4)
    return min(max(least_s + searching_s, FINAL_SHARE * budget_s), left_s)


def with_figures(candidate: Candidate, rate: float, cells: Sequence[Cell], slo: Slo) -> Candidate:
    """Add what the probes of a candidate's best setting showed. `rate` is 0 if none passed."""
    gpus = max([1, *(cell.telemetry.gpu.count for cell in cells if cell.telemetry)])
    above = (cell.rate for cell in cells if cell.rate and cell.rate > rate)
    found = replace(
        candidate,
        rate=rate,
        failed_rate=min(above, default=None),
        gpus=gpus,
        e2e_ms=next((cell.e2e_ms.p50 for cell in cells if cell.rate == rate), None),
        miss="",
        miss_ratio=None,
    )
    missed = [cell for cell in cells if cell.requests_ok and not screen_slo(slo, cell).met]
    if rate or not missed:
        return found
    closest = min(missed, key=lambda cell: tightest(cell, slo)[1])
    load = f"at {closest.rate:g} req/s" if closest.rate else f"at {closest.concurrency} streams"
    where = "with one request at a time" if closest.concurrency == 1 else load
    reason = screen_slo(slo, closest).reason.removesuffix(".")
    return replace(found, miss=f"{where}, {reason}", miss_ratio=tightest(closest, slo)[1])


def is_viable(candidate: Candidate) -> bool:
    return candidate.rate is not None and not candidate.failure and candidate.answers != "wrong"


def ranked(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Sort the best first. Answers that are known to be right count for more than any cost."""

    def badness(each: Candidate) -> tuple[object, ...]:
        return (
            not is_viable(each),
            not each.rate,
            each.answers != "acceptable",
            -_rate_per_gpu(each),
            each.miss_ratio or math.inf,
            each.quantised,
            each.e2e_ms or math.inf,
        )

    return sorted(candidates, key=badness)


def leader(candidates: Sequence[Candidate]) -> Candidate | None:
    return next(filter(is_viable, ranked(candidates)), None)


def could_lead(candidate: Candidate, candidates: Sequence[Candidate]) -> bool:
    """Return whether a candidate would be the best if its answers were right."""
    hoped = replace(candidate, answers="acceptable")
    others = [each for each in candidates if each.engine != candidate.engine]
    return leader([*others, hoped]) is hoped


def worth_tuning(selection: Selection) -> list[Candidate]:
    """Return each engine's best precision, unless it is hopeless or nothing is left to gain."""
    best = leader(selection.candidates)
    if best is None or (best.gpus == 1 and (best.rate or 0) >= _enough(selection)):
        return []
    firsts: dict[str, Candidate] = {}
    for each in filter(is_viable, ranked(selection.candidates)):
        firsts.setdefault(each.origin, each)
    return [
        each
        for each in firsts.values()
        if each.answers == "acceptable" or best.answers != "acceptable"
        if each.has_grid or not _is_hopeless(each, best)
    ]


def _enough(selection: Selection) -> float:
    return 0.99 * ENOUGH * selection.rate  # Probes round their rates.


def _is_hopeless(candidate: Candidate, best: Candidate) -> bool:
    if not candidate.rate and best.rate:
        return (candidate.miss_ratio or math.inf) > 1 / HOPELESS
    return _rate_per_gpu(candidate) < HOPELESS * _rate_per_gpu(best)


def _rate_per_gpu(candidate: Candidate) -> float:
    return (candidate.rate or 0.0) / candidate.gpus


def replicas_of(sizing: Sizing) -> int | None:
    """Return the sized fleet or, if a trial ruled that out, the fewest that may still be enough."""
    may_exist = sizing.basis == "predicted" and sizing.predicted_replicas
    fewest = sizing.replica_range[0] if may_exist and sizing.replica_range else None
    return sizing.replicas or fewest


def recommend(
    selection: Selection, winner: Candidate, sizing: Sizing | None, checked: bool
) -> Recommendation | None:
    """Give the answer that the evidence supports. Without a sizing, it rests on the probes."""
    if sizing:
        replicas, doubt = replicas_of(sizing), sizing.unconfirmed
    else:
        replicas = math.ceil(selection.rate / winner.rate) if winner.rate else None
        doubt = "The run ended before it was sized, so the replicas come from short probes."
    if replicas is None or not is_viable(winner):
        return None
    is_sized = sizing is not None and sizing.basis == "measured"
    is_right = winner.answers == "acceptable" or not checked
    doubts = [] if is_sized else [doubt]
    doubts += [] if is_right else [f"Its answers are unknown. {winner.answers_reason}"]
    price, tokens_per_hour = selection.gpu_price, 3600 * selection.output_tokens_per_s
    cost = None if price is None else price * winner.gpus * replicas
    return Recommendation(
        engine=winner.engine,
        precision=winner.precision,
        command=(),
        replicas=replicas,
        cost_per_hour=cost,
        cost_per_million_tokens=cost and 1e6 * cost / tokens_per_hour,
        basis="predicted" if not is_sized else "measured" if is_right else "unverified",
        flags=tuple(word for choice in winner.setting for word in choice),
        measured_as=winner.measured_as,
        unconfirmed=" ".join(doubts),
    )


def why_it_lost(candidate: Candidate, winner: Candidate | None, selection: Selection) -> str:
    if candidate.answers == "wrong":
        return f"Its answers are wrong. {candidate.answers_reason}"
    if candidate.failure:
        return candidate.failure
    if candidate.rate is None:
        return "The run ended before it was measured."
    if not candidate.rate:
        return f"It misses the SLO: {candidate.miss}." if candidate.miss else "No probe passed."
    if winner is None or not winner.rate:
        return "The run ended before it was sized."
    share = _rate_per_gpu(candidate) / _rate_per_gpu(winner)
    if share >= 1 and candidate.answers != winner.answers:
        return f"Its answers are unknown. {candidate.answers_reason}"
    if min(candidate.rate, winner.rate) >= _enough(selection) and candidate.gpus == winner.gpus:
        worse = "less precise" if candidate.quantised > winner.quantised else "no faster"
        return f"One replica of it is enough too, but it is {worse}."
    unit = "GPU" if max(candidate.gpus, winner.gpus) > 1 else "replica"
    # Probes stop early at a rate that is plenty, so the winner's may be higher still.
    bound = "at most " if winner.failed_rate is None and candidate.failed_rate else ""
    reason = f"It sustains {bound}{share:.0%} of {winner.engine}'s rate per {unit}."
    if candidate.failed_rate is None:
        reason += " The budget ended its probes early, so it may sustain more."
    elif candidate.failed_rate / candidate.gpus >= _rate_per_gpu(winner):
        reason += " Short probes cannot tell the two apart."
    return reason
