"""The view of `predict`, and the tables that set predictions beside measurements."""

from collections.abc import Iterable, Sequence
from statistics import median

from harness.results.run import Point
from harness.results.sizing import Comparison, Prediction
from reports.document import Block, Document, Entry, Note, Notes, Table, Tone
from reports.numbers import MISSING, counted, number

COMPARED = ("tok/s", "TTFT", "TPOT", "E2E")


def predictions_document(predictions: Sequence[Prediction]) -> Document:
    first = predictions[0]
    with_slo = any(each.goodput_per_s is not None for each in predictions)
    tails = [f"{name} {rank}" for name in COMPARED[1:] for rank in ("p50", "p99")]
    rows = [
        [
            each.engine,
            load_of(each),
            number(each.output_tokens_per_s),
            number(each.requests_per_s),
            *([number(each.goodput_per_s)] if with_slo else []),
            *(
                number(value)
                for spread in (each.ttft_ms, each.tpot_ms, each.e2e_ms)
                for value in (spread.p50, spread.p99)
            ),
        ]
        for each in predictions
    ]
    headings = ["engine", "load", "tok/s", "req/s", *(["goodput"] if with_slo else []), *tails]
    caption = "Every figure is predicted, and none was measured. Times are in ms."
    doubts = ((f"{p.engine} · {load_of(p)}", text) for p in predictions for text in p.caveats)
    blocks = [Table(headings, rows, keys=2, caption=caption), *caveat_notes(doubts, len(rows))]
    routed = f", {first.routing}" if first.replicas > 1 else ""
    return Document("Predicted", blocks, counted(first.replicas, "replica") + routed)


def load_of(item: Prediction | Comparison) -> str:
    return str(Point(item.workload, item.concurrency, item.rate))


def caveat_notes(doubts: Iterable[tuple[str, str]], total: int) -> list[Block]:
    """Turn (name, caveat) pairs into notes. A caveat on all `total` names is given unnamed."""
    about: dict[str, list[str]] = {}
    for name, text in doubts:
        about.setdefault(text, []).append(name)
    notes = [
        Note(text if len(names) == total else f"{'; '.join(names)} — {text}", tone=Tone.WARN)
        for text, names in about.items()
    ]
    return [Notes(notes)] if notes else []


def signed(error: float | None) -> str:
    return MISSING if error is None else f"{error:+.1%}"


def side_by_side(comparisons: Sequence[Comparison], caption: str = "") -> list[Block]:
    rows: list[list[Entry]] = []
    for each in comparisons:
        share = f" ({each.capacity_share:.0%} of capacity)" if each.capacity_share else ""
        names = [each.engine, load_of(each) + share]
        for basis, figures in (("predicted", each.predicted), ("measured", each.measured)):
            medians = figures.ttft_ms.p50, figures.tpot_ms.p50, figures.e2e_ms.p50
            rows.append([*names, basis, *map(number, (figures.output_tokens_per_s, *medians))])
            names = ["", ""]
        rows.append([*names, "error", *(signed(each.errors[name]) for name in COMPARED)])
    caption = f"{caption} Times are medians, in ms.".strip()
    return [Table(["engine", "load", "", *COMPARED], rows, keys=3, caption=caption)] if rows else []


def error_summary(comparisons: Sequence[Comparison]) -> list[Block]:
    """Build a table of each engine's median and worst prediction error."""
    rows: list[list[Entry]] = []
    for engine in dict.fromkeys(each.engine for each in comparisons):
        own = [each.errors for each in comparisons if each.engine == engine]
        sizes = [[abs(e) for errors in own if (e := errors[name]) is not None] for name in COMPARED]
        for kind, pick in (("median", median), ("worst", max)):
            figures = (f"{pick(each):.1%}" if each else MISSING for each in sizes)
            rows.append([f"{engine}, {counted(len(own), 'load')}", kind, *figures])
    caption = "How far predictions are from measurements, on loads not used for calibration."
    return [Table(["engine", "error", *COMPARED], rows, keys=2, caption=caption)] if rows else []
