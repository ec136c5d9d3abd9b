"""Where each engine's time went: kernel classes side by side, idle time included."""

from collections.abc import Sequence

from msgspec.structs import replace

from harness.profiling.classes import CLASSES
from harness.results.profile import Profile, TraceSummary
from harness.results.run import Point
from reports import trace
from reports.chart import Chart, Stack, Stacks
from reports.document import Block, Details, Heading, Note, Notes, Paragraph, Tone

TOP_KERNELS = 5


def blocks(profiles: Sequence[Profile], folded: bool = True) -> list[Block]:
    """Each engine's longest kernels and gaps are folded away, unless they are the main thing."""
    loads: dict[Point, list[Profile]] = {}
    for profile in profiles:
        load = Point(profile.workload, profile.concurrency, profile.rate)
        loads.setdefault(load, []).append(profile)
    blocks: list[Block] = []
    for index, (load, rivals) in enumerate(loads.items(), start=1):
        engines = [profile.engine for profile in rivals]
        summaries = [replace(each.summary, output_tokens=each.output_tokens) for each in rivals]
        overviews = [Note(f"{each.engine}: {trace.overview(each.summary).text}") for each in rivals]
        details = [block for profile in rivals for block in _details(profile)]
        blocks += [
            Heading(str(load), level=3),
            *trace.side_by_side(engines, summaries),
            _chart(engines, summaries, f"kernel-classes-{index}"),
            Notes(overviews),
            *([Details("The longest kernels and gaps", details)] if folded else details),
        ]
    return blocks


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
    caption = "From a pass of its own, because a profiler slows an engine down."
    return Chart(name, "Time by kernel class", [panel], caption, list(CLASSES.values()))
