"""Shows where each engine's time went, by kernel class and including idle time."""

import dataclasses
from collections.abc import Sequence

from msgspec.structs import replace

from harness.profiling.kernel_classes import CLASSES
from harness.results.profile import Profile, TraceSummary
from harness.results.run import Point
from harness.verdict.breakdown import Observed, scheduling_cause
from reports.charts.chart import Chart, Stack, Stacks
from reports.document import Block, Details, Heading, Note, Notes, Paragraph, Summary, Table, Tone
from reports.grouping import grouped
from reports.numbers import counted, listed, number, percent
from reports.views import trace

TOP_KERNELS = 5
MOST_NAMED = 6
MOST_OVERVIEWS = 2  # More would crowd the table out of a summary.
FEWEST_ROWS = 4
NOTABLY_SLOWER = 1.15  # One window has no interval, so a smaller difference is not explained.


def blocks(profiles: Sequence[Profile], folded: bool = True) -> list[Block]:
    """Build a section per load. With `folded`, the longest kernels and gaps are folded away."""
    blocks: list[Block] = []
    for index, (load, rivals) in enumerate(_by_load(profiles).items(), start=1):
        engines = [profile.engine for profile in rivals]
        summaries = _summaries(rivals)
        details = [block for profile in rivals for block in _details(profile)]
        blocks += [
            Heading(str(load), level=3),
            trace.side_by_side(engines, summaries),
            _chart(engines, summaries, f"kernel-classes-{index}"),
            Notes(_overviews(rivals)),
            *([Details("The longest kernels and gaps", details)] if folded else details),
        ]
    return blocks


def largest_classes(profiles: Sequence[Profile]) -> str:
    """Name the kernel class that takes the most time in each engine, at the last load."""
    *_, (load, rivals) = _by_load(profiles).items()
    sides, _ = trace.class_times(_summaries(rivals))
    largest = [
        f"{name} for {profile.engine} ({percent(side[name] / (sum(side.values()) or 1))})"
        for profile, side in zip(rivals, sides, strict=True)
        for name in [max(side, key=side.__getitem__)]
    ]
    return f"On {load}, the most time goes to {listed(largest, MOST_NAMED)}."


def slowest(profiles: Sequence[Profile]) -> str | None:
    """Say why the slowest engine at the last load takes longer per token than the fastest."""
    *_, (load, rivals) = _by_load(profiles).items()
    sides, per_token = trace.class_times(_summaries(rivals))
    if len(rivals) < 2 or not per_token:
        return None
    by_time = sorted(zip(rivals, sides, strict=True), key=lambda pair: sum(pair[1].values()))
    (fast, least), (slow, most) = by_time[0], by_time[-1]
    ratio = sum(most.values()) / (sum(least.values()) or 1)
    if load.concurrency is None or ratio < NOTABLY_SLOWER:
        return None  # At a set rate, the arrivals set the time per token.
    cause = scheduling_cause(Observed(profile=fast), Observed(profile=slow))
    if cause is None:
        grown = {name: time_us - least.get(name, 0) for name, time_us in most.items()}
        name = max(grown, key=grown.__getitem__)
        what = "the device waits" if name == trace.IDLE else f"its {name} kernels take"
        cause = f"{what} {number(grown[name])} µs more per token"
    return (
        f"Under the profiler, {slow.engine} is slower than {fast.engine} on {load} "
        f"({number(ratio)}× the time per token) because {cause}."
    )


def summary(profiles: Sequence[Profile]) -> Summary:
    """Summarise the profiles of the last load."""
    *others, rivals = _by_load(profiles).values()
    table = trace.side_by_side([profile.engine for profile in rivals], _summaries(rivals))
    return Summary(
        answer=[Paragraph(slowest(profiles) or largest_classes(profiles), Tone.STRONG)],
        tables=[
            _without_middle(table, count) for count in range(len(table.rows), FEWEST_ROWS - 1, -1)
        ]
        or [table],
        limits=_overviews(rivals) if len(rivals) <= MOST_OVERVIEWS else [],
        rest=[*([counted(len(others), "more load")] if others else []), "each engine's kernels"],
    )


def _without_middle(table: Table, count: int) -> Table:
    """Drop the smallest classes. The last two rows, idle time and the total, stay."""
    return dataclasses.replace(table, rows=[*table.rows[: count - 2], *table.rows[-2:]])


def _by_load(profiles: Sequence[Profile]) -> dict[Point, list[Profile]]:
    return grouped(profiles, lambda each: Point(each.workload, each.concurrency, each.rate))


def _summaries(rivals: Sequence[Profile]) -> list[TraceSummary]:
    return [replace(each.summary, output_tokens=each.output_tokens) for each in rivals]


def _overviews(rivals: Sequence[Profile]) -> list[Note]:
    return [Note(f"{each.engine}: {trace.overview(each.summary).text}") for each in rivals]


def _details(profile: Profile) -> list[Block]:
    return [
        Paragraph(f"{profile.engine}, from {profile.trace}:", Tone.MUTED),
        *trace.details(profile.summary, TOP_KERNELS),
    ]


def _chart(engines: Sequence[str], summaries: Sequence[TraceSummary], name: str) -> Chart:
    sides, per_token = trace.class_times(summaries)
    order = [*CLASSES.values(), trace.IDLE]
    stacks = [
        Stack(engine, {label: side[label] for label in order if side.get(label, 0) > 0})
        for engine, side in zip(engines, sides, strict=True)
    ]
    panel = Stacks("µs per generated token" if per_token else "ms", stacks, muted=trace.IDLE)
    caption = "Measured in a separate pass, because a profiler slows the engine down."
    return Chart(name, "Time by kernel class", [panel], caption, list(CLASSES.values()))
