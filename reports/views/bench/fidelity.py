"""Shows what each precision gains in speed and memory, and what it costs in fidelity."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.answers.fidelity import LEAST_KL, differ, precision_of, precision_rank
from harness.results.engines import EngineRecord, Fidelity
from harness.results.metrics import Estimate
from harness.results.run import Results
from reports.charts.chart import Chart, Dot, Scatter
from reports.document import Block, Entry, Note, Paragraph, Table, Tone, note_list
from reports.numbers import MISSING, listed, percent, size
from reports.views.bench import charts, columns
from reports.views.bench.columns import Column
from reports.views.bench.grid import Grid, Point
from reports.views.bench.tables import estimate_entry, ratio_between, unless_clear

SYNTHETIC = (
    "This model's weights are random, so its next-token distributions are not a real model's. "
    "These figures can reveal a broken kernel, but not the cost of a lower precision."
)
MEANINGS = {
    "speed-up": "Speed-up: against the same engine at its highest precision, or else {reference}.",
    "KL": "KL: how far the next-token distribution is from {reference}'s on the same real text, "
    "in nats per token. It is a lower bound, from the 20 likeliest tokens.",
    "same token": "Same token: how often the engine and {reference} would pick the same token.",
    "regret": "Regret: how much less likely {reference} finds the engine's token than its own "
    "choice, in nats.",
}
USER_SPEED = Column("tok/s per user", columns.per_user_rate)


@dataclass(frozen=True)
class Row:
    record: EngineRecord
    fidelity: Fidelity | None
    point: Point | None

    @property
    def label(self) -> str:
        return self.record.label

    @property
    def is_reference(self) -> bool:
        return self.fidelity is not None and self.fidelity.reference == self.label


@dataclass(frozen=True)
class Comparison:
    """The engines to compare, all at one load."""

    grid: Grid
    rows: Sequence[Row]
    reference: str
    speed: Column
    place: str  # Such as "at 8 streams". Empty if no cell is usable.

    def baseline(self, row: Row) -> Row | None:
        """Find the higher-precision row to compare with, preferring the same engine."""
        ours = row.record
        if precision_of(ours) is None and row.label != self.reference:
            return next((other for other in self.rows if other.label == self.reference), None)
        finer = [
            other
            for other in self.rows
            if precision_rank(other.record) > precision_rank(ours)
            and differ(map(precision_of, (other.record, ours)))
        ]

        def closeness(other: Row) -> tuple[object, ...]:
            is_parent = row.label.startswith(f"{other.label} ")
            return is_parent, other.record.kind == ours.kind, precision_rank(other.record)

        return max(finer, key=closeness, default=None)


def blocks(results: Results, grid: Grid) -> list[Block]:
    if not results.fidelity:
        return []
    shown = _comparison(results, grid)
    sentences = [Note(text) for row in shown.rows if (text := _sentence(shown, row))]
    return [
        *([Paragraph(SYNTHETIC, Tone.WARN)] if _is_synthetic(results) else []),
        *note_list(sentences),
        _table(shown),
        *_chart(shown),
    ]


def comes_first(results: Results) -> bool:
    """Tell whether fidelity is part of the answer: it is unless all precisions are known alike."""
    precisions = [precision_of(each) for each in results.environment.engines if not each.error]
    return bool(results.fidelity) and (None in precisions or differ(precisions))


def caveats(results: Results) -> list[Note]:
    return [Note(SYNTHETIC)] if comes_first(results) and _is_synthetic(results) else []


def _is_synthetic(results: Results) -> bool:
    models = (str(engine.model).lower() for engine in results.environment.engines)
    return any(model.startswith("synthetic:") for model in models)


def _comparison(results: Results, grid: Grid) -> Comparison:
    """Compare at the first workload's highest load, preferring a fixed concurrency."""
    closed = tuple(point for point in grid.points if point.level.unit == "stream")
    loads = replace(grid, points=closed or grid.points)
    points = charts.heaviest(loads, loads.workloads[0]) if loads.points else []
    found = {each.engine: each for each in results.fidelity}
    at_load = {point.engine: point for point in points}
    rows = [
        Row(record, found.get(record.label), at_load.get(record.label))
        for record in results.environment.engines
        if record.label in found or record.label in at_load
    ]
    speed = columns.OUTPUT if closed else USER_SPEED
    place = grid.place(points[:1]) if points else ""
    return Comparison(grid, rows, results.fidelity[0].reference, speed, place)


def nats(value: float) -> str:
    """Write a KL with two significant digits, which is as many as its interval supports."""
    if value < LEAST_KL:
        return f"under {LEAST_KL:g}"
    return f"{value:.{max(1 - math.floor(math.log10(value)), 1)}f}"


def share(value: float) -> str:
    """Write a percentage, without ever rounding it up to 100%."""
    return f"{min(value, 0.999):.1%}" if 0.99 < value < 1 else f"{value:.0%}"


def _sentence(shown: Comparison, row: Row) -> str | None:
    found = row.fidelity
    if found is None or row.is_reference:
        return None
    claims = []
    if baseline := shown.baseline(row):
        gains = [_speed(shown, row, baseline), _memory(row.record, baseline.record)]
        claims = [", ".join(filter(None, gains))] if any(gains) else []
    same = f"picks the same token as {found.reference} {share(found.top1_share.value)} of the time"
    kl = f" (KL {nats(found.kl.value)})" if found.kl else ""
    return f"{row.label} {', and '.join([*claims, same])}{kl}."


def _speed(shown: Comparison, row: Row, baseline: Row) -> str | None:
    if not row.point or not baseline.point:
        return None
    ratio, standing = shown.grid.contest(row.point, baseline.point, shown.speed.figure)
    if ratio is None:
        return None
    return (
        f"is {ratio.value:.2f}× as fast as {baseline.label} {shown.place}{unless_clear(standing)}"
    )


def _memory(ours: EngineRecord, theirs: EngineRecord) -> str | None:
    sizes = {
        "weights": (ours.weight_bytes, theirs.weight_bytes),
        "KV cache": (ours.kv_bytes_per_token, theirs.kv_bytes_per_token),
    }
    shares = [
        f"{percent(new / old)} of the memory for its {name}"
        for name, (new, old) in sizes.items()
        if new and old and new != old
    ]
    return f"takes {listed(shares)}" if shares else None


def _table(shown: Comparison) -> Table:
    """Build the table, without the columns that have nothing to show."""
    entries = [_entries(shown, row) for row in shown.rows]
    headings = [name for name in entries[0] if any(each[name] != MISSING for each in entries)]
    if not any(row.fidelity and not row.fidelity.kl for row in shown.rows):
        headings = [name for name in headings if name != "regret"]
    caption = [f"Speed was measured {shown.place}."] if shown.place else []
    caption += [MEANINGS[name] for name in headings if name in MEANINGS]
    caption.append("Ranges are 95% intervals over prompts.")
    if any(row.is_reference for row in shown.rows):
        caption.append("Noise floor: {reference} compared with itself, batched differently.")
    rows = [[each[name] for name in headings] for each in entries]
    return Table(headings, rows, caption=" ".join(caption).replace("{reference}", shown.reference))


def _entries(shown: Comparison, row: Row) -> dict[str, Entry]:
    found, baseline = row.fidelity, shown.baseline(row)
    unquantised = baseline.point if baseline else None
    return {
        "engine": f"{row.label} (noise floor)" if row.is_reference else row.label,
        shown.speed.heading: estimate_entry(row.point, shown.speed),
        "speed-up": ratio_between(shown.grid, row.point, unquantised, shown.speed.figure),
        "weights": size(row.record.weight_bytes),
        "KV bytes per token": size(row.record.kv_bytes_per_token),
        "KL": _kl_entry(found.kl) if found and found.kl else MISSING,
        "same token": _share_entry(found.top1_share) if found else MISSING,
        "regret": _kl_entry(found.regret) if found and found.regret else MISSING,
    }


def _kl_entry(kl: Estimate) -> str:
    if kl.low is None or kl.high is None or kl.low < LEAST_KL:
        return nats(kl.value).replace("under ", "< ")
    return f"{nats(kl.value)} ({nats(kl.low)}–{nats(kl.high)})"


def _share_entry(same: Estimate) -> str:
    if same.low is None or same.high is None or same.low == same.high:
        return share(same.value)
    return f"{share(same.value)} ({share(same.low)[:-1]}–{share(same.high)})"


def _chart(shown: Comparison) -> list[Chart]:
    measured = [
        (row.label, row.fidelity.kl, speed)
        for row in shown.rows
        if row.fidelity and row.fidelity.kl and row.point
        if (speed := row.point.estimate(shown.speed.figure))
    ]
    spots = [(max(kl.value, LEAST_KL), speed.value) for _, kl, speed in measured]
    dots = [
        Dot(
            label,
            x,
            y,
            x_range=(max(kl.low or x, LEAST_KL), max(kl.high or x, LEAST_KL)),
            y_error=(speed.high or y) - y,
            on_frontier=not any(spot != (x, y) and spot[0] <= x and spot[1] >= y for spot in spots),
        )
        for (label, kl, speed), (x, y) in zip(measured, spots, strict=True)
    ]
    if len(dots) < 2:
        return []
    panel = Scatter(f"KL from {shown.reference}, nats per token", shown.speed.heading, dots)
    caption = (
        "Up and to the left is better. The frontier joins the engines that no other beats on both "
        f"speed and KL. A KL under {LEAST_KL:g} is drawn at {LEAST_KL:g}."
    )
    return [
        Chart("fidelity", f"Speed against KL, {shown.place}", [panel], caption, shown.grid.engines)
    ]
