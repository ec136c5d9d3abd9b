"""Shows a watch: the traffic that each server had, what limited it, and the workload like it."""

import math
from collections.abc import Sequence
from pathlib import Path

from harness.budget import in_words
from harness.paths import private
from harness.results.metrics import Distribution
from harness.results.run import Results
from harness.results.watch import WORKLOAD, DerivedWorkload, Moment, SloTime, Watch
from reports.charts.chart import Chart, Line, Lines
from reports.document import (
    Block,
    Code,
    Document,
    FileOnly,
    Note,
    Paragraph,
    Summary,
    Table,
    Tone,
    note_list,
    one_line,
    section,
)
from reports.grouping import collected
from reports.numbers import listed, number, percent, whole
from reports.views.bench import setup
from reports.views.bench.next_step import EXAMPLE_SLO

# The heading and the format of each figure of a Moment.
FIGURES = {
    "requests_per_s": ("req/s", number),
    "input_tokens_per_s": ("input tok/s", number),
    "output_tokens_per_s": ("output tok/s", number),
    "ttft_ms": ("TTFT ms", number),
    "tpot_ms": ("TPOT ms", number),
    "batch": ("batch", number),
    "queue": ("queue", number),
    "kv_usage": ("KV use", percent),
    "cache_hit_share": ("cache hits", percent),
}
CHARTS = {
    "Traffic": ("requests_per_s", "output_tokens_per_s"),
    "Mean latency": ("ttft_ms", "tpot_ms"),
    "Batch and queue": ("batch", "queue"),
    "KV cache": ("kv_usage", "cache_hit_share"),
}
SPREADS = {
    "input_len": "input tokens",
    "output_len": "output tokens",
    "ttft_ms": "TTFT ms",
    "tpot_ms": "TPOT ms",
    "itl_ms": "ITL ms",
    "e2e_ms": "E2E ms",
}
MOST_NAMED = 3
CAPTION = "Means over the watched time, by the server's own count and clock."


def document(results: Results, run: Path | None, title: str) -> Document:
    watches, derived = results.watch, results.derived_workload
    answer: list[Block] = [_traffic(watches), *_slo_lines(watches)]
    table = means_table({each.engine: _means(each) for each in watches}, CAPTION)
    alarms = _notes([(each.engine, each.warnings) for each in watches], Tone.WARN)
    if not results.complete:
        alarms.insert(0, Note("The watch is still running, or was killed.", tone=Tone.WARN))
    limits = _limits(watches)
    remarks = _notes([(each.engine, each.notes) for each in watches])
    remarks += _notes([(each.label, each.notes) for each in results.environment.engines])
    no_workload = Paragraph(f"There is no {WORKLOAD}, since no request was seen to end.")
    workload = _workload(results, derived, run) if derived else [no_workload]
    unshown = [Note(text) for text in derived.notes] if derived else []
    blocks = [
        *answer,
        table,
        *note_list(alarms),
        *section("What limits the speed", note_list(limits)),
        *section("SLO", _slo_causes(watches)),
        *section("A workload like this traffic", [*workload, *note_list(unshown)]),
        *_charts(watches),
        *section("Lengths and latencies", _spreads(watches)),
        *section("What the servers do not report", note_list(remarks)),
        FileOnly(section("Reproduce", setup.reproduction(results))),
    ]
    # The table goes with the answer, so that the commands can follow it.
    summary = Summary(
        answer=[*answer, table, *note_list([*alarms, *_known_first(watches)]), *workload],
        findings=[*remarks, *unshown],
        rest=["the percentiles"],
    )
    named = any(engine.model for engine in results.environment.engines)
    return Document(title if named else "Watch", blocks, _subtitle(results), summary)


def means_table(moments: dict[str, Moment], caption: str = "") -> Table:
    rows = [
        [label, *(written(getattr(moment, name)) for name, (_, written) in FIGURES.items())]
        for label, moment in moments.items()
    ]
    return Table(["server", *(heading for heading, _ in FIGURES.values())], rows, caption=caption)


def _means(watch: Watch) -> Moment:
    return Moment(
        time_s=watch.duration_s,
        requests_per_s=watch.requests_per_s,
        input_tokens_per_s=watch.input_tokens_per_s,
        output_tokens_per_s=watch.output_tokens_per_s,
        ttft_ms=watch.ttft_ms.mean,
        tpot_ms=watch.tpot_ms.mean,
        batch=watch.server.batch,
        queue=watch.server.queue,
        kv_usage=watch.server.kv_usage,
        cache_hit_share=watch.server.cache_hit_share,
    )


def _subtitle(results: Results) -> str:
    engines = results.environment.engines
    kinds = dict.fromkeys(f"{each.kind} {each.version or ''}".strip() for each in engines)
    duration = in_words(max(each.duration_s for each in results.watch))
    return f"{listed(list(kinds), MOST_NAMED)} · watched for {duration}"


def _traffic(watches: Sequence[Watch]) -> Paragraph:
    seen = [each for each in watches if each.output_tokens_per_s is not None]
    if not seen:
        return Paragraph("The watch could count no traffic.", Tone.WARN)
    who = seen[0].engine if len(seen) == 1 else f"Together, {len(seen)} servers"
    tokens = sum(each.output_tokens_per_s or 0.0 for each in seen)
    work = f"{number(tokens)} output tokens per second"
    if all(each.requests_per_s is not None for each in seen):
        work = f"{number(sum(each.requests_per_s or 0.0 for each in seen))} requests and {work}"
    return Paragraph(f"{who} served {work}.", Tone.STRONG)


def _slo_lines(watches: Sequence[Watch]) -> list[Block]:
    return [_slo_line(each.engine, each.slo) for each in watches if each.slo]


def _slo_line(engine: str, slo: SloTime) -> Paragraph:
    if slo.met_share is None:
        return Paragraph(f"{engine} had no request by which to judge {slo.slo}.", Tone.WARN)
    if slo.unknown_share == 1:
        text = f"Whether {engine} met {slo.slo} is unknown. {next(iter(slo.unknown))}"
        return Paragraph(text, Tone.WARN)
    time = "the time"
    if slo.idle_s >= 1:
        time = f"the time, not counting {in_words(slo.idle_s)} of idling"
    text = f"{engine} met {slo.slo} for {_share(slo.met_share)} of {time}."
    if slo.missed:
        text += f" It missed it for {_share(slo.missed_share)}: {next(iter(slo.missed))}"
    if slo.unknown:
        text += f" For {_share(slo.unknown_share)} it is unknown. {next(iter(slo.unknown))}"
    return Paragraph(text, Tone.BAD if slo.missed else Tone.WARN if slo.unknown else Tone.GOOD)


def _share(share: float | None) -> str:
    """Write a share so that a little never rounds to none, nor nearly all to all."""
    if share and share < 0.001:
        return "under 0.1%"
    return f"{math.floor(share * 1000) / 10}%" if share and 0.99 < share < 1 else percent(share)


def _slo_causes(watches: Sequence[Watch]) -> list[Block]:
    rows = [
        [each.engine, outcome, in_words(seconds), cause]
        for each in watches
        if each.slo
        for outcome, causes in (("missed", each.slo.missed), ("unknown", each.slo.unknown))
        for cause, seconds in causes.items()
    ]
    return [Table(["server", "outcome", "time", "cause"], rows, keys=2, prose=[3])] if rows else []


def _notes(texts: Sequence[tuple[str, Sequence[str]]], tone: Tone = Tone.PLAIN) -> list[Note]:
    """Give each text once, with the servers that it is about."""
    servers = collected((text, engine) for engine, own in texts for text in own)
    return [Note(f"{listed(who, MOST_NAMED)}: {text}", tone=tone) for text, who in servers.items()]


def _limits(watches: Sequence[Watch]) -> list[Note]:
    return [
        Note(f"{each.engine}: {limit.message}", limit.advice)
        for each in watches
        for limit in each.diagnosis
    ]


def _known_first(watches: Sequence[Watch]) -> list[Note]:
    """List the limits that were found, or else say once that none was."""
    bound = [each for each in watches if any(limit.advice for limit in each.diagnosis)]
    unclear = _limits(watches)
    return _limits(bound) or (unclear if len(unclear) < 2 else [Note("No limit was found.")])


def _workload(results: Results, derived: DerivedWorkload, run: Path | None) -> list[Block]:
    folder = Path() if run is None else run if run.is_dir() else run.parent
    lengths = f"{whole(derived.input_len)} tokens in and {whole(derived.output_len)} out"
    text = (
        f"{WORKLOAD} averages {lengths}. It lacks what the metrics do not show: the text, "
        "bursts, and which prompts go with which answers."
    )
    if derived.lengths_assumed:
        text = (
            f"{WORKLOAD} assumes {lengths}. The server counts no requests: it shows only the ratio."
        )
    if derived.rate is None:
        text += " The request rate is unknown, so put your own in place of RATE."
    return [Paragraph(text), Code(_commands(results, derived, folder / WORKLOAD))]


def _commands(results: Results, derived: DerivedWorkload, file: Path) -> str:
    """Suggest commands that start an engine of their own, and so never load a watched server."""
    pairs = zip(results.environment.engines, results.watch, strict=True)
    engine, watch = max(
        pairs, key=lambda pair: (pair[1].requests or 0, pair[1].output_tokens_per_s or 0.0)
    )
    model = one_line(engine.served_from or engine.model or "MODEL")
    common = ["--model", model, "--engine", engine.kind, "--workload", private(str(file))]
    common += ["--overflow", "clip"] if derived.may_overflow else []
    load = ["--concurrency", str(max(round(derived.concurrency), 1))]
    if derived.rate:
        load = ["--rate", f"{derived.rate / derived.replicas:.3g}"]
    slo = ["--slo", watch.slo.slo if watch.slo else EXAMPLE_SLO]
    rate = [] if derived.rate else ["--rate", "RATE"]
    return "\n".join(
        [
            "# Next: replay one server's load on a test machine, or find what to deploy",
            setup.shell_line(["tokendyno", "bench", *common, *load]),
            setup.shell_line(["tokendyno", "recommend", *common, *rate, *slo]),
        ]
    )


def _charts(watches: Sequence[Watch]) -> list[Block]:
    longest_s = max(each.duration_s for each in watches)
    units = (("hours", 3600), ("minutes", 60))
    unit, unit_s = next((each for each in units if longest_s > 3 * each[1]), ("seconds", 1))

    def panel(name: str) -> Lines | None:
        heading, written = FIGURES[name]
        scale = 100 if written is percent else 1
        lines = []
        for each in watches:
            values = [getattr(moment, name) for moment in each.timeline]
            known = [value is not None for value in values]
            times = [moment.time_s / unit_s for moment in each.timeline]
            if sum(known) > 1:
                heights = [None if value is None else value * scale for value in values]
                lines.append(Line(each.engine, times, heights))
        label = f"{heading} %" if written is percent else heading
        # A point between two gaps has no line to it, so only a marker shows it.
        lone = any(_has_lone_point(line.y) for line in lines)
        return Lines(unit, label, lines, markers=lone) if lines else None

    names = [each.engine for each in watches]
    charts = [
        Chart(title, title, panels, names=names)
        for title, figures in CHARTS.items()
        if (panels := [found for name in figures if (found := panel(name))])
    ]
    return [FileOnly(section("Over time", charts))] if charts else []


def _has_lone_point(heights: Sequence[float | None]) -> bool:
    around = zip([None, *heights], heights, [*heights[1:], None], strict=False)
    return any(before is None and after is None and at is not None for before, at, after in around)


def _spreads(watches: Sequence[Watch]) -> list[Block]:
    def row(engine: str, heading: str, spread: Distribution) -> list[str]:
        figures = spread.mean, spread.p50, spread.p90, spread.p99
        return [engine, heading, *map(number, figures), whole(spread.count)]

    rows = [
        row(each.engine, heading, spread)
        for each in watches
        for name, heading in SPREADS.items()
        if (spread := getattr(each, name)).count
    ]
    caption = "Means are exact. Percentiles are estimated from the server's buckets."
    headings = ["server", "figure", "mean", "p50", "p90", "p99", "samples"]
    return [Table(headings, rows, keys=2, caption=caption)] if rows else []
