"""How many replicas meet an SLO, what was measured to check that, and the model behind it."""

from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace

from harness.metrics.slo import Limit, parse_slo
from harness.results.findings import Verdict
from harness.results.run import Results
from harness.results.sizing import BatchingModel, Calibration, Routing, Sizing, SlotModel
from harness.size.fleets import figure_ms
from harness.size.probes import DESCRIPTION
from harness.size.simulator.batching import decode_step_ms
from reports.charts.chart import Chart, Line, Lines
from reports.document import Block, Entry, Notes, Paragraph, Summary, Table, Text, Tone, section
from reports.numbers import MISSING, clock, counted, number, percent, whole
from reports.views.predict import caveat_notes, error_summary, side_by_side

STEEP = 8  # Heights this far apart need a logarithmic axis.
MOST_SENTENCES = 2
NOT_MET = "none found"


def without_probes(results: Results) -> Results:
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
    """Of many answers, the table gives those that a measurement bore out."""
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
        rest="the trials and the calibration",
    )


def sections(results: Results) -> list[Block]:
    sizings = results.sizing
    trials = [trial.comparison for sizing in sizings for trial in sizing.trials]
    held_out = [each for calibration in results.calibration for each in calibration.held_out]
    charts = [_chart(place, each, sizings) for place, each in enumerate(sizings, 1) if each.fleets]
    measured = [*_trials(sizings), *side_by_side([*trials, *results.prediction_checks])]
    model = [*models(results.calibration), *side_by_side(held_out, "Held out of the fit.")]
    return [
        *section("Replicas", [*_replicas(sizings), *_routings(sizings), *charts]),
        *section("Predicted beside measured", measured),
        *section("Calibration", model),
    ]


def _name(sizing: Sizing, sizings: Sequence[Sizing]) -> str:
    """With only what sets it apart from the others."""
    parts = [sizing.engine]
    if len({each.workload for each in sizings}) > 1:
        parts.append(sizing.workload)
    if (
        sum((each.engine, each.workload) == (sizing.engine, sizing.workload) for each in sizings)
        > 1
    ):
        parts.append(f"{sizing.rate:g} req/s")
    return " · ".join(parts)


def _sentence(sizing: Sizing) -> str:
    load = f"{sizing.rate:,.6g} req/s of {sizing.workload}"
    if sizing.peak_s:
        start, end = map(clock, sizing.peak_s)
        load = f"the peak of {sizing.workload} ({number(sizing.rate)} req/s from {start} to {end})"
    if sizing.replicas is None:
        return f"No number of replicas of {sizing.engine} meets {sizing.slo}: {sizing.limit}."
    cost = "" if sizing.cost_per_hour is None else f", at {sizing.cost_per_hour:,.2f} an hour"
    need = f"{counted(sizing.replicas, 'replica')} for {load} within {sizing.slo}{cost}"
    if sizing.basis == "predicted":
        return f"{sizing.engine} is predicted to need {need}. No measurement bears that out."
    if sizing.replicas == sizing.predicted_replicas:
        return f"{sizing.engine} needs {need}. One replica, measured at its share, met the SLO."
    model = f"predicted {sizing.predicted_replicas or 'that none would do'}"
    return f"{sizing.engine} needs {need}. The measurements overrule the model, which {model}."


def _replicas(sizings: Sequence[Sizing]) -> list[Table]:
    priced = any(each.cost_per_hour is not None for each in sizings)
    rows = [
        [
            _name(each, sizings),
            whole(each.replicas),
            percent(each.predicted_headroom),
            *[number(each.cost_per_hour), number(each.cost_per_million_tokens)] * priced,
            each.limit or MISSING,
        ]
        for each in sizings
        if each.replicas
    ]
    costs = ["cost an hour", "a million tokens"] * priced
    headings = ["engine", "replicas", "predicted headroom", *costs, "what binds"]
    caption = "Headroom is how much the load can grow."
    caption += " The cost of tokens is of the output, at this rate." * priced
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
    caption = f"Predicted replicas under each router. The answer is for {sizings[0].routing}."
    return [Table(["engine", *routings], rows, caption=caption)]


def _trials(sizings: Sequence[Sizing]) -> list[Block]:
    tones = {True: Tone.GOOD, False: Tone.WARN, None: Tone.BAD}
    rows: list[list[Entry]] = [
        [
            _name(sizing, sizings),
            f"1 of {trial.replicas:,}" if trial.replicas else "idle",
            str(limit),
            number(figure_ms(trial.comparison.predicted, limit)),
            number(figure_ms(trial.comparison.measured, limit)),
            Text(trial.reason if place == 0 else "", tones[trial.meets_slo]),
        ]
        for sizing in sizings
        for trial in sizing.trials
        for place, limit in enumerate(parse_slo(sizing.slo).limits)
    ]
    headings = ["engine", "share", "limit", "predicted", "measured", "SLO"]
    caption = "One replica at its share of the load, in the order tried. Times are in ms."
    return [Table(headings, rows, keys=3, prose=[5], caption=caption)] if rows else []


def _chart(place: int, sizing: Sizing, sizings: Sequence[Sizing]) -> Chart:
    panels = [_against_replicas(sizing, limit) for limit in parse_slo(sizing.slo).limits]
    title = f"{_name(sizing, sizings)}: tail latency against replicas"
    caption = "Where the replicas cannot keep up, the figure only grows with the load's length."
    return Chart(f"replicas-{place}", title, panels, caption)


def _against_replicas(sizing: Sizing, limit: Limit) -> Lines:
    counts = sorted({fleet.replicas for fleet in sizing.fleets})
    alike: dict[tuple[float, ...], list[str]] = {}  # One line would hide the others.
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
        if trial.replicas and trial.meets_slo is not None:
            height_ms = figure_ms(trial.comparison.measured, limit)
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
    caption = "Estimated from the probes, whose cells are in results.json. Times are in ms."
    headings = ["", *(each.engine for each in calibrations)]
    return [Table(headings, rows, caption=caption)] if rows else []


def _described(calibration: Calibration) -> dict[str, str]:
    server, probed = calibration.server, calibration.probed
    limit = whole(server.batch_limit) if server.batch_limit else f"{probed.streams:,} or more"
    batching = isinstance(server, BatchingModel)
    return {
        "serves requests": "in shared steps" if batching else "each in its own slot",
        "batch limit": limit,
        **(
            _steps(server, probed.kv_tokens) if isinstance(server, BatchingModel) else _slot(server)
        ),
        "caches prefixes": "yes" if server.caches_prefixes else "no",
        "longest prompt probed": whole(probed.input_tokens),
        "time under probes": clock(calibration.probing_s),
    }


def _steps(server: BatchingModel, held_tokens: int) -> dict[str, str]:
    streams, step_ms = server.decode_ms[-1]
    prompt_ms = 1000 * (server.prompt_token_ms + 500 * server.prompt_pair_ms)
    return {
        "token budget": whole(server.token_budget) if server.token_budget else NOT_MET,
        "time budget": number(server.stall_ms) if server.stall_ms else NOT_MET,
        "KV tokens": whole(server.kv_tokens) if server.kv_tokens else f"{held_tokens:,} or more",
        "a step of one stream": number(decode_step_ms(server, 1)),
        "the fullest step probed": f"{number(step_ms)} for {streams:,}",
        "a prompt of 1,000 tokens": number(prompt_ms),
        "1,000 tokens of context": number(1000 * server.context_token_ms),
        "streams with one prefix": _sharing(server),
    }


def _sharing(server: BatchingModel) -> str:
    if server.copies_prefixes or not server.caches_prefixes:
        return "each hold a copy"
    return f"share it, and read {server.shared_saving:.0%} less"


def _slot(server: SlotModel) -> dict[str, str]:
    return {
        "each request": number(server.first_ms + server.span_ms + server.closing_ms),
        "a prompt of 1,000 tokens": f"{1000 * server.prompt_token_ms:,.1f}",
        "each output token": f"{server.token_ms + server.held_token_ms:,.2f}",
    }
