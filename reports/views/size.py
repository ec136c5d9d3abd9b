"""The view of `size`: the replicas needed, the measurements that check it, and the calibration."""

from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace

from harness.budget import in_words
from harness.metrics.slo import Limit, parse_slo
from harness.results.findings import Verdict
from harness.results.run import Results
from harness.results.sizing import (
    BatchingModel,
    Calibration,
    Delays,
    Routing,
    Sizing,
    SlotModel,
    Trial,
)
from harness.size.fleets import figure_ms
from harness.size.probes import DESCRIPTION
from harness.size.simulator.replicas import decode_step_ms
from reports.charts.chart import Chart, Line, Lines
from reports.document import Block, Entry, Notes, Paragraph, Summary, Table, Text, Tone, section
from reports.numbers import MISSING, clock, counted, number, percent, whole
from reports.views.bench import fidelity, findings, setup
from reports.views.bench.grid import Grid
from reports.views.predict import caveat_notes, error_summary, side_by_side

STEEP = 8  # Values this many times apart need a logarithmic axis.
MOST_SENTENCES = 2
NOT_MET = "none found"


def without_probes(results: Results) -> Results:
    """Drop the calibration's own cells, except invalid ones."""
    probes = {each.name for each in results.workloads if each.description == DESCRIPTION}
    workloads = tuple(each for each in results.workloads if each.name not in probes)
    cells = (c for c in results.cells if c.workload not in probes or c.verdict is Verdict.INVALID)
    return replace(results, cells=tuple(cells), workloads=workloads)


def answer(results: Results) -> list[Block]:
    sizings = results.sizing
    if not sizings:
        doubts = ((each.engine, text) for each in results.calibration for text in each.misfit)
        checked = error_summary(results.prediction_checks)
        return [*checked, *caveat_notes(doubts, len(results.calibration))]
    sentences = [Paragraph(_sentence(sizing), Tone.STRONG) for sizing in sizings]
    doubts = ((_name(each, sizings), text) for each in sizings for text in each.caveats)
    return [*sentences, *caveat_notes(doubts, len(sizings))]


def summary(results: Results) -> Summary:
    """Summarise the answers. Beyond the first few, confirmed ones appear only in the table."""
    sizings, blocks = results.sizing, answer(results)
    doubts = [note for block in blocks if isinstance(block, Notes) for note in block.items]
    if not sizings:
        checked = counted(len(results.prediction_checks), "load")
        return Summary(
            answer=[Paragraph(f"Predictions were checked against {checked}.", Tone.STRONG)],
            tables=[block for block in blocks if isinstance(block, Table)],
            findings=doubts,
        )
    told = [
        each
        for place, each in enumerate(sizings)
        if place < MOST_SENTENCES or each.replicas is None or each.basis == "predicted"
    ]
    return Summary(
        answer=[Paragraph(" ".join(map(_sentence, told)), Tone.STRONG)],
        tables=_replicas(sizings),
        findings=doubts,
        rest=["the trials", "the calibration"],
    )


def blocks(results: Results, shown: Results, grid: Grid) -> list[Block]:
    """Build the whole report. `shown` and `grid` hold only what `without_probes` keeps."""
    sizings = results.sizing
    trials = [trial.comparison for sizing in sizings for trial in sizing.trials]
    held_out = [each for calibration in results.calibration for each in calibration.held_out]
    charts = [_chart(place, each, sizings) for place, each in enumerate(sizings, 1) if each.fleets]
    measured = [*_trials(sizings), *side_by_side([*trials, *results.prediction_checks])]
    model = [
        *models(results.calibration),
        *side_by_side(held_out, "These loads were not used for calibration."),
    ]
    return [
        *findings.warnings(shown),
        *answer(results),
        *section("Replicas", [*_replicas(sizings), *_routings(sizings), *charts]),
        *section("Predictions and measurements", measured),
        *section("Calibration", model),
        *section("Speed, memory and fidelity", fidelity.blocks(shown, grid)),
        *section("Findings", findings.trust(shown, grid, setup.differences(shown))),
    ]


def _name(sizing: Sizing, sizings: Sequence[Sizing]) -> str:
    """Name an answer by its engine, adding workload and rate only where the answers differ."""
    parts = [sizing.engine]
    if len({each.workload for each in sizings}) > 1:
        parts.append(sizing.workload)
    same_engine = [each for each in sizings if each.engine == sizing.engine]
    if sum(each.workload == sizing.workload for each in same_engine) > 1:
        parts.append(f"{sizing.rate:g} req/s")
    return " · ".join(parts)


def _sentence(sizing: Sizing) -> str:
    load = f"{sizing.rate:,.6g} req/s of {sizing.workload}"
    if sizing.peak_s:
        start, end = map(clock, sizing.peak_s)
        load = f"the peak of {sizing.workload} ({number(sizing.rate)} req/s from {start} to {end})"
    if sizing.basis == "predicted":
        return _unconfirmed(sizing, f"{load} within {sizing.slo}")
    if sizing.replicas is None:
        return f"No number of replicas of {sizing.engine} meets {sizing.slo}: {sizing.limit}."
    cost = "" if sizing.cost_per_hour is None else f", at {sizing.cost_per_hour:,.2f} per hour"
    need = f"{counted(sizing.replicas, 'replica')} for {load} within {sizing.slo}{cost}"
    text = f"{sizing.engine} needs {need}."
    if final := next((trial for trial in sizing.trials if trial.confirming), None):
        seen = f"{counted(final.requests or 0, 'request')} in {in_words(final.duration_s or 0)}"
        text += f" One replica confirmed this at its share of the load, on {seen}."
    else:
        text += " This rests on a short measurement, and no confirming trial."
    if sizing.replicas != sizing.predicted_replicas:
        predicted = sizing.predicted_replicas or "that no number would be enough"
        text += f" The simulator predicted {predicted}."
    return text


def _unconfirmed(sizing: Sizing, goal: str) -> str:
    least, most = sizing.replica_range or (sizing.replicas or 1, None)
    if sizing.replicas is None:
        text = f"no number of replicas of {sizing.engine} was found to serve {goal}"
        text += f": {sizing.limit}." if sizing.limit else "."
        text += f" It would take at least {least:,}." if least > 1 else ""
    else:
        count = f"at least {counted(least, 'replica')}"
        if most and most > least:
            count = f"an estimated {least:,} to {most:,} replicas"
        text = f"{sizing.engine} needs {count} for {goal}."
        text += (
            f" The estimate is {sizing.replicas:,}." if not most and least < sizing.replicas else ""
        )
    text = f"Unconfirmed: {text} {sizing.unconfirmed or 'No measurement confirms this.'}"
    if sizing.confirming_s:
        text += f" Confirming takes a trial of at least {in_words(sizing.confirming_s)}."
    return text


def _is_confirmed(sizing: Sizing) -> bool:
    """Return whether a confirming trial passed. Runs of earlier releases had none."""
    return sizing.basis == "measured" and any(trial.confirming for trial in sizing.trials)


def _replicas(sizings: Sequence[Sizing]) -> list[Table]:
    priced = any(each.cost_per_hour is not None for each in sizings)
    rows: list[list[Entry]] = [
        [
            _name(each, sizings),
            whole(each.replicas),
            "yes" if _is_confirmed(each) else Text("no", Tone.WARN),
            percent(each.predicted_headroom),
            *([number(each.cost_per_hour), number(each.cost_per_million_tokens)] if priced else []),
            each.limit or MISSING,
        ]
        for each in sizings
        if each.replicas
    ]
    costs = ["cost per hour", "cost per 1M tokens"] if priced else []
    headings = ["engine", "replicas", "confirmed", "predicted headroom", *costs, "limiting metric"]
    caption = "Headroom is how much the load can grow."
    if priced:
        caption += " The cost per 1M tokens counts output tokens, at this request rate."
    return [Table(headings, rows, prose=[len(headings) - 1], caption=caption)] if rows else []


def _routings(sizings: Sequence[Sizing]) -> list[Block]:
    def fewest(sizing: Sizing, routing: Routing) -> str:
        enough = (f.replicas for f in sizing.fleets if f.routing == routing and f.meets_slo)
        return whole(min(enough, default=None))

    routings = get_args(Routing)
    rows = [
        [_name(each, sizings), *(fewest(each, routing) for routing in routings)]
        for each in sizings
        if each.fleets
    ]
    if not rows:
        return []
    caption = f"Predicted replicas for each kind of routing. The answer uses {sizings[0].routing}."
    return [Table(["engine", *routings], rows, caption=caption)]


def _trials(sizings: Sequence[Sizing]) -> list[Block]:
    """Build a table of the trials, and one that sets each limit beside its own figures."""
    outcomes: dict[bool | None, Entry] = {
        True: Text("met", Tone.GOOD),
        False: Text("missed", Tone.WARN),
        None: "unknown",
    }
    trials: list[list[Entry]] = []
    limits: list[list[Entry]] = []
    for sizing in sizings:
        for place, trial in enumerate(sizing.trials, 1):
            share = f"1 of {trial.replicas:,}" if trial.replicas else "idle"
            keys = [_name(sizing, sizings), f"{place}. {share}"]
            size = [whole(trial.requests), number(trial.duration_s)]
            purpose = "confirm" if trial.confirming else "search"
            reason = "" if trial.meets_slo else trial.reason
            trials.append([*keys, purpose, *size, outcomes[trial.meets_slo], reason])
            limits += ([*keys, *_against(trial, each)] for each in parse_slo(sizing.slo).limits)
    if not trials:
        return []
    keys = ["engine", "share of load"]
    return [
        Table(
            [*keys, "purpose", "requests", "seconds", "SLO", "reason"],
            trials,
            keys=3,
            prose=[5, 6],
            caption="One replica at its share of the load, in the order tried.",
        ),
        Table(
            [*keys, "SLO limit", "predicted", "measured", "figure is"],
            limits,
            keys=3,
            prose=[5],
            caption="Times are in ms.",
        ),
    ]


def _against(trial: Trial, limit: Limit) -> list[Entry]:
    measured_ms = limit.metric.read(trial.comparison.measured)
    side: Entry = "not measured"
    if measured_ms is not None:
        side = Text("over", Tone.WARN) if measured_ms > limit.limit_ms else "within"
    predicted_ms = figure_ms(trial.comparison.predicted, limit)
    return [str(limit), number(predicted_ms), number(measured_ms), side]


def _chart(place: int, sizing: Sizing, sizings: Sequence[Sizing]) -> Chart:
    panels = [_against_replicas(sizing, limit) for limit in parse_slo(sizing.slo).limits]
    title = f"{_name(sizing, sizings)}: tail latency against replicas"
    caption = "With too few replicas the queue keeps growing, so a longer load is slower still."
    return Chart(f"replicas-{place}", title, panels, caption)


def _against_replicas(sizing: Sizing, limit: Limit) -> Lines:
    counts = sorted({fleet.replicas for fleet in sizing.fleets})
    alike: dict[tuple[float, ...], list[str]] = {}  # Equal lines would hide each other.
    for routing in get_args(Routing):
        own = (each.predicted for each in sizing.fleets if each.routing == routing)
        heights_ms = tuple(float(f"{figure_ms(each, limit) or 0:.3g}") for each in own)
        alike.setdefault(heights_ms, []).append(routing)
    lines = [
        Line(
            f"{' or '.join(names) if len(alike) > 1 else 'any router'}, predicted",
            counts,
            [y or None for y in ys],
        )
        for ys, names in alike.items()
    ]
    for trial in sizing.trials:
        if trial.replicas and (height_ms := figure_ms(trial.comparison.measured, limit)):
            lines.append(Line("one replica, measured", [trial.replicas], [height_ms], joined=False))
    ends = [min(x for line in lines for x in line.x), max(x for line in lines for x in line.x)]
    lines.append(Line("SLO", ends, [limit.limit_ms] * 2, estimate=True))
    name = f"{limit.metric.heading}, ms"
    heights = [height for line in lines for height in line.y if height]
    steep = max(heights) > STEEP * min(heights)
    return Lines("replicas", name, lines, x_levels=True, y_log=steep)


def models(calibrations: Sequence[Calibration]) -> list[Block]:
    described = [_described(each) for each in calibrations]
    names = dict.fromkeys(name for each in described for name in each)
    rows = [[name, *(each.get(name, MISSING) for each in described)] for name in names]
    caption = "Estimated from short test loads, which results.json holds. Times are in ms."
    headings = ["", *(each.engine for each in calibrations)]
    return [Table(headings, rows, caption=caption)] if rows else []


def _described(calibration: Calibration) -> dict[str, str]:
    server, probed = calibration.server, calibration.probed
    limit = whole(server.batch_limit) if server.batch_limit else f"{probed.streams:,} or more"
    if isinstance(server, BatchingModel):
        manner, times = "in shared steps", _steps(server, probed.kv_tokens)
    else:
        manner, times = "each in its own slot", _slot(server)
    return {
        "serves requests": manner,
        "batch limit": limit,
        **times,
        "late first tokens": _late(server.tails.first_token),
        "answers with a long pause": _late(server.tails.later_tokens),
        "caches prefixes": "yes" if server.caches_prefixes else "no",
        "longest prompt tested, tokens": whole(probed.input_tokens),
        "calibration time, min:s": clock(calibration.probing_s),
    }


def _late(delays: Delays) -> str:
    if not delays.ms:
        return NOT_MET
    return f"{delays.late:,} of {delays.requests:,}, by up to {number(delays.ms[-1])}"


def _steps(server: BatchingModel, held_tokens: int) -> dict[str, str]:
    streams, step_ms = server.decode_ms[-1]
    prompt_ms = 1000 * (server.prompt_token_ms + 500 * server.prompt_pair_ms)
    return {
        "token limit per step": whole(server.token_budget) if server.token_budget else NOT_MET,
        "time limit per step": number(server.stall_ms) if server.stall_ms else NOT_MET,
        "KV cache size, tokens": whole(server.kv_tokens)
        if server.kv_tokens
        else f"{held_tokens:,} or more",
        "step time for 1 stream": number(decode_step_ms(server, 1)),
        "step time for the largest batch": f"{number(step_ms)} for {streams:,}",
        "time for a 1,000-token prompt": number(prompt_ms),
        "step time per 1,000 context tokens": number(1000 * server.context_token_ms),
        "streams with the same prefix": _sharing(server),
    }


def _sharing(server: BatchingModel) -> str:
    if server.copies_prefixes or not server.caches_prefixes:
        return "each hold a copy"
    return f"share it, and read {server.shared_saving:.0%} less"


def _slot(server: SlotModel) -> dict[str, str]:
    return {
        "time per request": number(server.first_ms + server.span_ms + server.closing_ms),
        "time for a 1,000-token prompt": f"{1000 * server.prompt_token_ms:,.1f}",
        "time per output token": f"{server.token_ms + server.held_token_ms:,.2f}",
    }
