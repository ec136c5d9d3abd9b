"""The view of `recommend`: the decision, its evidence, the runners-up and the frontier."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from harness.budget import in_words
from harness.metrics.slo import Slo, parse_slo, screen_slo
from harness.results.folder import PLAN
from harness.results.recommendation import RECOMMENDED_PLAN, Candidate, Recommendation, Selection
from harness.results.run import Cell, Results
from harness.results.sizing import Sizing, Trial
from harness.tune.space import named
from reports.charts.chart import Chart, Dot, Scatter
from reports.document import (
    Block,
    Code,
    Document,
    Entry,
    FileOnly,
    NextCommand,
    Note,
    Paragraph,
    Summary,
    Table,
    Text,
    Tone,
    folded,
    note_list,
    section,
)
from reports.numbers import MISSING, counted, number, percent
from reports.views.bench import next_step, setup

SOURCES = {"given": "", "trace": " (the trace's peak)", "watch": " (from the watch)"}
MILLION_PER_HOUR = 1e6 / 3600  # In tokens per second.


def document(results: Results, run: Path | None, title: str) -> Document:
    selection = results.selection
    assert selection is not None
    answer, latencies = _answer(results, selection), _latencies(results, selection)
    losers, notes = _runners_up(results, selection), _notes(results, selection)
    guard = _guard(results, run)
    blocks = [
        *answer,
        *section("Latency beside the SLO", latencies),
        *section("Answers", _answers(results, selection)),
        *section("Runners-up" if results.recommendation else "Candidates", losers),
        FileOnly(section("Cost against one user's speed", _chart(results, selection))),
        *section("Notes", note_list(notes)),
        *section("Guard it in CI", [Code(guard.command)] if guard else []),
        *folded("Every trial", _trials(selection)),
        FileOnly(section("Reproduce", setup.reproduction(results))),
    ]
    has_plan = run is not None and (_folder(run) / PLAN).is_file()
    summary = Summary(
        answer=[*answer, *latencies],
        tables=[block for block in losers if isinstance(block, Table)],
        fewest_rows=3,
        findings=notes,
        next_step=next_step.resume(results, _folder(run))
        if run and has_plan and not results.complete
        else guard,
        rest=["the check of the answers"],
    )
    parts = [setup.hardware(results.environment), results.workloads[0].name]
    return Document(title, blocks, " · ".join(filter(None, parts)), summary)


def _answer(results: Results, selection: Selection) -> list[Block]:
    found = results.recommendation
    load = f"{selection.rate:,.4g} req/s{SOURCES[selection.rate_source]} within {selection.slo}"
    if found is None:
        return [Paragraph(_no_deployment(results, selection, load), Tone.BAD)]
    what = f"{counted(found.replicas, 'replica')} of {found.engine}"
    what += f" in {found.precision}" if found.precision else ""
    if found.basis == "measured":
        opening = [Paragraph(f"Deploy {what}, for {load}.", Tone.STRONG)]
    else:
        opening = [
            Paragraph(f"Unconfirmed: {what} may serve {load}.", Tone.WARN),
            Paragraph(" ".join([found.unconfirmed, *_what_would_confirm(results)])),
        ]
    command: list[Block] = [Paragraph("It is a running server, so its command is not known.")]
    if found.command:
        tuned = f" Tuning added {setup.shell_line(found.flags)}." if found.flags else ""
        command = [
            Paragraph(f"Each replica runs this command, which is the one measured.{tuned}"),
            Code(setup.shell_line(found.command)),
        ]
    return [*opening, Paragraph(_cost(found)), *command]


def _cost(found: Recommendation) -> str:
    if found.cost_per_hour is None:
        return "Give --gpu-price to see its cost."
    per_token = found.cost_per_million_tokens
    tokens = "" if per_token is None else f", or {number(per_token)} per 1M output tokens"
    return f"It costs {found.cost_per_hour:,.2f} per hour{tokens}."


def _what_would_confirm(results: Results) -> list[str]:
    sizing, found = _sizing(results), results.recommendation
    if found and found.basis == "unverified":
        return [
            "Add a second engine to compare it with, or name one that you trust as --reference."
        ]
    if not (sizing and sizing.confirming_s):
        return ["Resume it with a larger --budget."] if results.complete and not sizing else []
    return [
        f"A confirming trial takes {in_words(sizing.confirming_s)} or more: resume with a larger "
        "--budget."
    ]


def _no_deployment(results: Results, selection: Selection, load: str) -> str:
    measured = [each for each in selection.candidates if each.rate is not None]
    sound = [each for each in measured if each.answers != "wrong"]
    if not sound:
        cause = "No engine gave right answers" if measured else "No engine was measured"
        return f"{cause}, so there is no deployment for {load}."
    closest = sound[0]
    sizing = next((each for each in results.sizing if each.engine == closest.measured_as), None)
    sure = sizing and sizing.basis == "measured"
    why = f"It misses the SLO: {sizing.limit}." if sizing and sure else closest.lost
    return f"No deployment was found for {load}. {closest.engine} came closest. {why}"


def _sizing(results: Results) -> Sizing | None:
    label = results.recommendation and results.recommendation.measured_as
    return next((each for each in results.sizing if each.engine == label), None)


def _final_trial(results: Results) -> Trial | None:
    """Return the last trial of one replica at its share of the recommended fleet's load."""
    sizing = _sizing(results)
    trials = reversed(sizing.trials) if sizing else ()
    return next((each for each in trials if sizing and each.replicas == sizing.replicas), None)


def _latencies(results: Results, selection: Selection) -> list[Block]:
    if not (trial := _final_trial(results)) or not trial.replicas:
        return []
    rows: list[list[Entry]] = []
    for limit in parse_slo(selection.slo).limits:
        took_ms = limit.metric.read(trial.comparison.measured)
        tone = Tone.BAD if took_ms and took_ms > limit.limit_ms else Tone.PLAIN
        used = Text(percent(took_ms and took_ms / limit.limit_ms), tone)
        rows.append([limit.metric.short_name, number(took_ms), number(limit.limit_ms), used])
    caption = (
        f"One replica at its share, {number(selection.rate / trial.replicas)} req/s: "
        f"{counted(trial.requests or 0, 'request')} in {in_words(trial.duration_s or 0)}."
    )
    return [Table(["metric", "measured ms", "SLO ms", "of the limit"], rows, caption=caption)]


def _answers(results: Results, selection: Selection) -> list[Block]:
    if not (found := results.recommendation):
        return []
    winner = selection.candidates[0]
    notes = [Note(f"Its answers are {winner.answers}. {winner.answers_reason}")]
    for each in (each for each in results.fidelity if each.engine == found.measured_as):
        kl = f"a KL of {each.kl.value:.2g} nats per token, and " if each.kl else ""
        same = f"the same top token {percent(each.top1_share.value)} of the time"
        notes.append(Note(f"Fidelity to {each.reference}: {kl}{same}."))
    for probed in (each for each in results.verification if each.engine == found.measured_as):
        opening = (
            ""
            if probed.outcome == "pass"
            else "Probes under load found no fault, but did not pass. "
        )
        notes.append(Note(f"{opening if not probed.faults else ''}{probed.reason}"))
    return note_list(notes)


def _runners_up(results: Results, selection: Selection) -> list[Block]:
    if results.recommendation and len(selection.candidates) == 1:
        return []
    engines = results.environment.engines
    unfair = {each.label: " Its build is unfairly slow." for each in engines if each.handicaps}
    rows: list[list[Entry]] = [
        [
            each.engine,
            each.precision or MISSING,
            number(each.rate),
            Text(
                each.lost + unfair.get(each.measured_as, ""),
                Tone.BAD if each.answers == "wrong" else Tone.PLAIN,
            )
            if each.lost
            else Text("Recommended.", Tone.STRONG),
        ]
        for each in selection.candidates
    ]
    caption = (
        "Each rate is the highest that one replica met in short probes, up to twice the rate "
        "that you need. Use it only to rank the engines."
    )
    columns = ["engine", "precision", "req/s", "why it lost"]
    return [Table(columns, rows, prose=[1, 3], caption=caption)]


def _notes(results: Results, selection: Selection) -> list[Note]:
    found, sizing = results.recommendation, _sizing(results)
    records = {record.label: record for record in results.environment.engines}
    texts = [] if results.complete else ["The run stopped before its end."]
    for each in selection.candidates:
        handicaps = records[each.measured_as].handicaps if each.measured_as in records else ()
        texts += [f"{each.origin}: {text}" for text in handicaps]
    if found:
        texts += [*records[found.measured_as].notes, *(sizing.caveats if sizing else ())]
    untuned = [each.engine for each in selection.candidates if each.wanted_tuning]
    if untuned:
        texts.append(f"The budget left no time to tune {', '.join(untuned)}.")
    texts += [*results.workloads[0].notes, *results.notes]
    return [Note(text) for text in dict.fromkeys(texts)]


def _guard(results: Results, run: Path | None) -> NextCommand | None:
    if not results.recommendation or run is None:
        return None
    plan, label = _folder(run) / RECOMMENDED_PLAN, results.recommendation.engine
    started = [label, "--candidate-command", "NEW/BUILD"]
    sides = ["--baseline", label, "--candidate"]
    sides += started if results.recommendation.command else ["http://NEW:8000"]
    return next_step.step("gate a new build", "gate", plan, *sides) if plan.is_file() else None


def _folder(run: Path) -> Path:
    return run if run.is_dir() else run.parent


def _trials(selection: Selection) -> list[Block]:
    rows = [
        [each.engine, named(trial.setting), number(trial.value), trial.reason or ""]
        for each in selection.candidates
        for trial in each.trials
    ]
    return [Table(["engine", "setting", "req/s", "note"], rows, prose=[1, 3])] if rows else []


def _chart(results: Results, selection: Selection) -> list[Block]:
    slo = parse_slo(selection.slo)
    limit = next((each for each in slo.limits if each.name.startswith("tpot_ms")), None)
    statistic = limit.statistic if limit else "p50"
    dots = _on_frontier(list(_dots(results, selection, slo, statistic)))
    if not dots:
        return []
    cost = "cost" if selection.gpu_price else "GPU-hours" if results.environment.gpus else "hours"
    panel = Scatter(
        f"{cost} per 1M output tokens",
        f"one user's tok/s (1 ÷ TPOT {statistic})",
        dots,
        floor=(1e3 / limit.limit_ms, f"SLO: {limit}") if limit else None,
        hollow="misses the SLO",
    )
    caption = (
        "Each point is one replica at one rate, with its best setting. Up and to the left is "
        "better. The frontier joins the best points that meet the SLO with right answers. The "
        "recommended point keeps room for bursts, so it costs more than the probes."
    )
    return [Chart("frontier", "Cost against one user's speed", [panel], caption)]


def _dots(
    results: Results, selection: Selection, slo: Slo, statistic: str
) -> Iterator[tuple[Dot, bool]]:
    """Yield a dot per load, and whether its answers are acceptable."""

    def dot(name: str, each: Candidate, cell: Cell) -> Iterator[tuple[Dot, bool]]:
        tpot_ms, tokens = getattr(cell.tpot_ms, statistic, None), cell.output_tokens
        if tpot_ms and tokens and cell.requests_per_s:
            per_s = (cell.rate or cell.requests_per_s) * tokens / cell.requests_ok
            met = screen_slo(slo, cell).met
            per_s = per_s if met else cell.output_tokens_per_s or per_s
            cost = (selection.gpu_price or 1.0) * each.gpus * MILLION_PER_HOUR / per_s
            point = Dot(name, cost, 1e3 / tpot_ms, (cost, cost), hollow=not met)
            yield point, each.answers == "acceptable"

    final, sizing = _final_trial(results), _sizing(results)
    sized = {(t.comparison.workload, t.comparison.rate) for t in (sizing.trials if sizing else ())}
    for each in selection.candidates:
        cells = [cell for cell in results.cells if cell.engine == each.measured_as]
        name = each.engine + (" (wrong answers)" if each.answers == "wrong" else "")
        for cell in cells:
            is_probe = cell.workload == results.workloads[0].name and cell.rate
            if is_probe and (each.lost or (cell.workload, cell.rate) not in sized):
                yield from dot(name, each, cell)
        if final and not each.lost:
            key = final.comparison.workload, final.comparison.rate
            for cell in [cell for cell in cells if (cell.workload, cell.rate) == key][-1:]:
                yield from dot("recommended", each, cell)


def _on_frontier(dots: Sequence[tuple[Dot, bool]]) -> list[Dot]:
    """Mark each sound dot that is clearly faster than every cheaper one."""
    sound = sorted((dot for dot, right in dots if right and not dot.hollow), key=lambda d: d.x)
    fastest = itertools.accumulate((dot.y for dot in sound), max, initial=0.0)
    best = [dot for dot, cheaper in zip(sound, fastest, strict=False) if dot.y > 1.02 * cheaper]
    return [replace(dot, on_frontier=dot in best) for dot, _ in dots]
