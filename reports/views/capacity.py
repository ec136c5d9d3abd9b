"""The view of `capacity`: the highest request rate that met an SLO, and every rate tried."""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from harness.results.findings import Verdict
from harness.results.run import Capacity, Results
from reports.document import Block, Entry, Note, Paragraph, Summary, Table, Text, Tone
from reports.numbers import listed, number


def summary(results: Results) -> Summary:
    ranked = sorted(results.capacity, key=lambda search: search.rate or 0, reverse=True)
    suspect = any(cell.verdict == Verdict.SUSPECT for cell in passed(results).cells)
    opening = "Based on suspect figures (!), within" if suspect else "Within"
    sustained = listed([_result(search) for search in ranked])
    return Summary(
        answer=[Paragraph(f"{opening} {ranked[0].slo}, {sustained}.", Tone.STRONG)],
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
    if search.rate is None:
        return f"{search.engine} did not pass at any rate that was tried"
    at_least = "at least " if search.failed_rate is None else ""
    return f"{search.engine} sustains {at_least}{number(search.rate)} req/s"


def brackets(searches: Sequence[Capacity]) -> Table:
    return Table(
        ["engine", "highest req/s that passed", "lowest req/s that failed"],
        [[search.engine, number(search.rate), number(search.failed_rate)] for search in searches],
        caption="The capacity lies between the two.",
    )


def limits(searches: Sequence[Capacity]) -> list[Note]:
    """Say why each engine failed at the lowest rate that failed."""
    return [
        Note(f"{search.engine} at {number(probe.rate)} req/s: {probe.reason}")
        for search in searches
        for probe in search.probes
        if not probe.passed and probe.rate == search.failed_rate
    ]


def blocks(searches: Sequence[Capacity]) -> list[Block]:
    if not searches:
        return []
    probes: list[list[Entry]] = [
        [
            search.engine if index == 0 else "",
            number(probe.rate),
            Text("passed", Tone.GOOD) if probe.passed else Text("failed", Tone.WARN),
            probe.reason,
        ]
        for search in searches
        for index, probe in enumerate(search.probes)
    ]
    headings = ["engine", "req/s", "result", "reason"]
    return [
        brackets(searches),
        Table(headings, probes, prose=[2, 3], caption="In the order tried."),
    ]
