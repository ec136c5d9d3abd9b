"""The view of `predict`, and the tables that set predictions beside measurements."""

from collections.abc import Iterable, Sequence
from statistics import median

from harness.metrics.catalog import GOODPUT, THROUGHPUT, Metric, find_metric
from harness.results.run import Point
from harness.results.sizing import Comparison, Prediction
from reports.document import Block, Document, Entry, Note, Table, Tone, note_list
from reports.grouping import collected
from reports.numbers import MISSING, counted, number

RATES = (THROUGHPUT, "requests_per_s", GOODPUT)
LATENCIES = ("ttft.p50", "ttft.p99", "tpot.p50", "tpot.p99", "e2e.p50", "e2e.p99")
COMPARED = [find_metric(name) for name in (THROUGHPUT, "ttft.p50", "tpot.p50", "e2e.p50")]
COMPARED_HEADINGS = [metric.heading for metric in COMPARED]


def predictions_document(predictions: Sequence[Prediction]) -> Document:
    first = predictions[0]
    with_slo = any(each.goodput_per_s is not None for each in predictions)
    metrics = [find_metric(name) for name in (*RATES, *LATENCIES) if with_slo or name != GOODPUT]
    rows = [
        [each.engine, load_of(each), *(number(metric.read(each)) for metric in metrics)]
        for each in predictions
    ]
    names = [
        each.unit if each.is_rate and each.name != GOODPUT else each.heading for each in metrics
    ]
    headings = ["engine", "load", *names]
    caption = "The figures are predicted, and held to what the run measured. Times are in ms."
    doubts = ((f"{p.engine} · {load_of(p)}", text) for p in predictions for text in p.caveats)
    blocks = [Table(headings, rows, keys=2, caption=caption), *caveat_notes(doubts, len(rows))]
    routed = f", {first.routing}" if first.replicas > 1 else ""
    return Document("Predicted", blocks, counted(first.replicas, "replica") + routed)


def load_of(item: Prediction | Comparison) -> str:
    return str(Point(item.workload, item.concurrency, item.rate))


def caveat_notes(doubts: Iterable[tuple[str, str]], total: int) -> list[Block]:
    """Turn (name, caveat) pairs into notes. A caveat on all `total` names is given unnamed."""
    about = collected((text, name) for name, text in doubts)
    notes = [
        Note(text if len(names) == total else f"{'; '.join(names)} — {text}", tone=Tone.WARN)
        for text, names in about.items()
    ]
    return note_list(notes)


def _error(comparison: Comparison, metric: Metric) -> float | None:
    predicted, measured = metric.read(comparison.predicted), metric.read(comparison.measured)
    return predicted / measured - 1 if predicted and measured else None


def side_by_side(comparisons: Sequence[Comparison], caption: str = "") -> list[Block]:
    rows: list[list[Entry]] = []
    for each in comparisons:
        share = f" ({each.capacity_share:.0%} of capacity)" if each.capacity_share else ""
        names = [each.engine, load_of(each) + share]
        for basis, figures in (("predicted", each.predicted), ("measured", each.measured)):
            rows.append([*names, basis, *(number(metric.read(figures)) for metric in COMPARED)])
            names = ["", ""]
        errors = [_error(each, metric) for metric in COMPARED]
        rows.append([*names, "error", *(MISSING if e is None else f"{e:+.1%}" for e in errors)])
    caption = f"{caption} Times are in ms.".strip()
    headings = ["engine", "load", "", *COMPARED_HEADINGS]
    return [Table(headings, rows, keys=3, caption=caption)] if rows else []


def error_summary(comparisons: Sequence[Comparison]) -> list[Block]:
    """Build a table of each engine's median and worst prediction error."""
    rows: list[list[Entry]] = []
    for engine in dict.fromkeys(each.engine for each in comparisons):
        own = [each for each in comparisons if each.engine == engine]
        sizes = [
            [abs(e) for each in own if (e := _error(each, metric)) is not None]
            for metric in COMPARED
        ]
        for kind, pick in (("median", median), ("worst", max)):
            figures = (f"{pick(each):.1%}" if each else MISSING for each in sizes)
            rows.append([f"{engine}, {counted(len(own), 'load')}", kind, *figures])
    caption = "How far predictions are from measurements, on loads not used for calibration."
    headings = ["engine", "error", *COMPARED_HEADINGS]
    return [Table(headings, rows, keys=2, caption=caption)] if rows else []
