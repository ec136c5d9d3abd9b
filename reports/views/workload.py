"""The view of `workload`: the list of presets, or the statistics of one workload."""

from collections.abc import Iterator

from reports.document import Bar, Block, Document, Heading, Note, Paragraph, Table, Tone, note_list
from reports.numbers import MISSING, clock, number, whole
from workloads.generate.presets import PRESETS
from workloads.summary import LengthSummary, Summary

MAX_GROUPS = 12


def presets_document() -> Document:
    rows = [(name, whole(mix.requests), mix.description) for name, mix in PRESETS.items()]
    advice = "`tokendyno workload NAME` shows a preset. It also takes a trace or a file of prompts."
    table = Table(("name", "requests", "purpose"), rows, prose=(2,))
    return Document("Workload presets", [table, Paragraph(advice, Tone.MUTED)])


def workload_document(summary: Summary) -> Document:
    """Show the totals before and after fitting, and the lengths and arrivals that are sent."""
    sent = summary.fitted or summary
    notes = note_list([Note(text) for text in dict.fromkeys(summary.notes + sent.notes)])
    blocks = [_totals(summary), *notes, Heading("Lengths"), _percentiles(sent)]
    blocks += _histogram("input tokens", sent.input_lengths)
    blocks += _histogram("output tokens", sent.output_lengths)
    blocks += _arrivals(sent)
    blocks += _groups("Tenants", "tenant", sent.tenants)
    blocks += _groups("Classes", "class", sent.classes)
    return Document(sent.name, blocks, subtitle=summary.description)


def _totals(summary: Summary) -> Table:
    stages = [summary, summary.fitted] if summary.fitted else [summary]
    rows = [
        ("requests", *(whole(each.requests) for each in stages)),
        ("input tokens", *(whole(each.input_tokens) for each in stages)),
        ("output tokens", *(whole(each.output_tokens) for each in stages)),
        ("reusable prefix", *(f"{each.reuse_share:.2%}" for each in stages)),
    ]
    if any(each.sessions < each.requests for each in stages):
        rows.append(("sessions", *(whole(each.sessions) for each in stages)))
    if any(each.think_s for each in stages):
        rows.append(("think time, s", *(f"{each.think_s:,.1f}" for each in stages)))
    if summary.duration_s is not None:
        rows.append(("duration, s", *(f"{each.duration_s:,.3f}" for each in stages)))
        rows.append(("requests/s", *(number(_mean_rate(each)) for each in stages)))
    if stages[-1].hash:
        rows.append(("hash", *(each.hash or MISSING for each in stages)))
    return Table(("", "as read", "as sent") if summary.fitted else ("", "total"), rows)


def _mean_rate(summary: Summary) -> float | None:
    return summary.requests / summary.duration_s if summary.duration_s else None


def _percentiles(summary: Summary) -> Table:
    rows = [
        (name, *map(whole, (each.min, each.mean, each.p50, each.p90, each.p99, each.max)))
        for name, each in (("input", summary.input_lengths), ("output", summary.output_lengths))
    ]
    return Table(("tokens", "min", "mean", "p50", "p90", "p99", "max"), rows)


def _histogram(title: str, lengths: LengthSummary) -> Iterator[Block]:
    if lengths.min == lengths.max:
        return
    tallest = max(each.requests for each in lengths.histogram)
    rows = [
        (
            whole(each.low) if each.low == each.high else f"{each.low:,}–{each.high:,}",
            whole(each.requests),
            Bar(each.requests / tallest),
        )
        for each in lengths.histogram
    ]
    yield Table((title, "requests", ""), rows)


def _arrivals(summary: Summary) -> Iterator[Block]:
    if len(summary.arrival_rate) < 2:
        return
    peak = max(period.requests_per_s for period in summary.arrival_rate)
    rows = [
        (clock(period.start_s), number(period.requests_per_s), Bar(period.requests_per_s / peak))
        for period in summary.arrival_rate
    ]
    yield Heading("Arrivals")
    yield Table(("from time", "requests/s", ""), rows)


def _groups(title: str, noun: str, counts: dict[str, int]) -> Iterator[Block]:
    if len(counts) < 2:
        return
    largest = list(counts.items())[:MAX_GROUPS]
    rows = [(name, whole(count), Bar(count / largest[0][1])) for name, count in largest]
    caption = f"The {MAX_GROUPS} largest of {len(counts):,}." if len(counts) > MAX_GROUPS else ""
    yield Heading(title)
    yield Table((noun, "requests", ""), rows, caption=caption)
