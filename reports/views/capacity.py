"""The view of `capacity`: the highest request rate that met an SLO, and every rate tried."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from harness.budget import in_words
from harness.results.findings import Verdict
from harness.results.run import Capacity, Probe, Results, bracket
from reports.document import Block, Entry, Note, Paragraph, Summary, Table, Text, Tone
from reports.numbers import listed, number


def summary(results: Results) -> Summary:
    ranked = sorted(results.capacity, key=lambda search: search.rate or 0, reverse=True)
    unconfirmed = {search.engine for search in ranked if not search.confirmed}
    cells = (cell for cell in passed(results).cells if cell.engine in unconfirmed)
    suspect = any(cell.verdict == Verdict.SUSPECT for cell in cells)
    opening = "Based on suspect figures (!), within" if suspect else "Within"
    sustained = listed([_result(search) for search in ranked])
    return Summary(
        answer=[
            Paragraph(f"{opening} {ranked[0].slo}, {sustained}.", Tone.STRONG),
            *(_why_unconfirmed(each, len(ranked)) for each in ranked if not each.confirmed),
        ],
        tables=[brackets(results.capacity)],
        limits=limits(results.capacity),
        rest=["every rate that was tried"],
    )


def passed(results: Results) -> Results:
    """Drop the cells above each engine's capacity, which overload it on purpose."""
    highest = {search.engine: search.rate for search in results.capacity if search.rate}
    cells = (c for c in results.cells if (c.rate or 0) <= highest.get(c.engine, math.inf))
    return replace(results, cells=tuple(cells))


def _result(search: Capacity) -> str:
    if search.rate is None and search.confirmed:
        return f"{search.engine} sustains no rate: {search.reason}"
    if search.rate is None:
        return f"no rate was found that {search.engine} sustains"
    rate = f"{'at least ' if search.failed_rate is None else ''}{number(search.rate)} req/s"
    if search.confirmed:
        return f"{search.engine} sustains {rate} (confirmed)"
    return f"{search.engine} may sustain {rate} (unconfirmed)"


def _why_unconfirmed(search: Capacity, engines: int) -> Paragraph:
    text = f"{search.engine}: " if engines > 1 else ""
    text += search.reason or "No confirming trial was measured."
    if search.confirming_s:
        text += f" Confirming takes a trial of at least {in_words(search.confirming_s)}."
    return Paragraph(text, Tone.WARN)


def _outcome(probe: Probe) -> Text:
    if probe.passed is None:
        return Text("unknown", Tone.BAD)
    if probe.passed:
        return Text("confirmed" if probe.confirming else "passed", Tone.GOOD)
    return Text("failed", Tone.WARN)


def brackets(searches: Sequence[Capacity]) -> Table:
    rows: list[list[Entry]] = [
        [
            search.engine,
            number(search.rate if search.confirmed else None),
            number(bracket(search.probes)[0]),
            number(search.failed_rate),
        ]
        for search in searches
    ]
    caption = "Short probes only search, and one long trial confirms."
    if all(search.confirmed and search.rate and search.failed_rate for search in searches):
        caption += " The capacity lies between the confirmed rate and the one that failed."
    headings = ["engine", "confirmed req/s", "highest that passed", "lowest that failed"]
    return Table(headings, rows, caption=caption)


def limits(searches: Sequence[Capacity]) -> list[Note]:
    """Say why each engine failed at the lowest rate that failed."""
    return [
        Note(f"{search.engine} at {number(probe.rate)} req/s: {probe.reason}")
        for search in searches
        for probe in search.probes
        if probe.passed is False and probe.rate == search.failed_rate
    ]


def blocks(searches: Sequence[Capacity]) -> list[Block]:
    if not searches:
        return []
    probes: list[list[Entry]] = [
        [
            search.engine if index == 0 else "",
            number(probe.rate),
            _outcome(probe),
            "" if probe.passed else probe.reason,
        ]
        for search in searches
        for index, probe in enumerate(search.probes)
    ]
    headings = ["engine", "req/s", "result", "reason"]
    return [
        brackets(searches),
        Table(headings, probes, prose=[2, 3], caption="In the order tried."),
    ]
