"""The view of `trace`. A run's report describes its profiles with the same functions."""

from collections.abc import Sequence
from pathlib import Path

from harness.profiling.kernel_classes import CLASSES, short_name
from harness.results.profile import TraceSummary
from reports.document import Bar, Block, Document, Entry, Heading, Paragraph, Table, Text, Tone
from reports.numbers import counted, number, percent, whole

IDLE = "idle"


def trace_document(files: Sequence[Path], summaries: Sequence[TraceSummary], top: int) -> Document:
    if len(files) == 1:
        summary = summaries[0]
        alone = [overview(summary), _classes(summary), *details(summary, top)]
        return Document(files[0].name, alone, subtitle=summary.device_name or "")
    names = _names(files)
    blocks: list[Block] = [side_by_side(names, summaries)]
    for name, summary in zip(names, summaries, strict=True):
        blocks += [Heading(name), overview(summary), *details(summary, top)]
    return Document("Time by kernel class", blocks)


def overview(summary: TraceSummary) -> Paragraph:
    busy = summary.busy_us / summary.span_us if summary.span_us else 1.0
    tokens = f" for {counted(summary.output_tokens, 'token')}" if summary.output_tokens else ""
    ran = f"{counted(summary.kernel_count, _noun(summary))}{tokens} in {_ms(summary.span_us)} ms"
    if summary.damaged_events:
        damaged = counted(summary.damaged_events, "event")
        ran += f", leaving out {damaged} with a missing or impossible time"
    if summary.device == "cpu":
        return Paragraph(f"{ran}. {percent(1 - busy)} of that time was outside any operator.")
    tensor_cores = (
        f"Tensor-core kernels took {percent(summary.tensor_core_share)} of kernel time."
        if summary.tensor_core_share
        else "None of the kernels is known to use tensor cores."
    )
    return Paragraph(
        f"{ran}. {_busy_shares(summary, busy)} "
        f"CUDA graphs launched {percent(summary.graph_share)} of kernel time. "
        f"Flash attention is {'' if summary.flash_attention else 'not '}in use. {tensor_cores}"
    )


def _busy_shares(summary: TraceSummary, busy: float) -> str:
    if not summary.devices:
        return f"The GPU was busy {percent(busy)} of that time, and idle {percent(1 - busy)}."
    each = ", ".join(
        f"GPU {device.device} for {percent(device.busy_us / (summary.span_us or 1))}"
        for device in summary.devices
    )
    return (
        f"Its {len(summary.devices)} GPUs were busy for {percent(busy)} of that time on average: "
        f"{each}. Times by class are means over the GPUs."
    )


def details(summary: TraceSummary, top: int) -> list[Block]:
    kernels = [
        [
            short_name(kernel.name, 44),
            CLASSES.get(kernel.kernel_class, kernel.kernel_class),
            whole(kernel.count),
            _ms(kernel.time_us),
            percent(kernel.time_us / (summary.kernel_time_us or 1)),
        ]
        for kernel in summary.kernels[:top]
    ]
    gaps = [
        [number(gap.time_us), _ms(gap.at_us), short_name(gap.after, 28), short_name(gap.before, 28)]
        for gap in summary.gaps
    ]
    share = f"share of {_noun(summary)} time"
    by_kernel = Table([_noun(summary), "class", "count", "ms", share], kernels, prose=[1])
    by_gap = Table(["idle gap, µs", "starts at, ms", "after", "before"], gaps, prose=[2, 3])
    return [by_kernel, by_gap] if gaps else [by_kernel]


def class_times(summaries: Sequence[TraceSummary]) -> tuple[list[dict[str, float]], bool]:
    """Return each trace's time by class, and whether it is in µs per token (or else in ms)."""
    per_token = all(summary.output_tokens for summary in summaries)
    sides = [
        {
            name: time_us / ((summary.output_tokens or 1) if per_token else 1000)
            for name, time_us in _times_us(summary).items()
        }
        for summary in summaries
    ]
    return sides, per_token


def side_by_side(names: Sequence[str], summaries: Sequence[TraceSummary]) -> Table:
    sides, per_token = class_times(summaries)
    totals = {name: sum(side.get(name, 0) for side in sides) for side in sides for name in side}
    classes = sorted(totals, key=lambda name: (name == IDLE, -totals[name]))
    rows: list[list[Entry]] = [
        [name, *(number(side.get(name, 0)) for side in sides)] for name in classes
    ]
    sums = ["all", *(number(sum(side.values())) for side in sides)]
    rows.append([Text(text, Tone.STRONG) for text in sums])
    unit = (
        "In µs per generated token."
        if per_token
        else "In ms, because not every trace says how many tokens it generated."
    )
    return Table(["class", *names], rows, caption=unit)


def _classes(summary: TraceSummary) -> Table:
    tokens, span_us = summary.output_tokens, summary.span_us or 1
    rows: list[list[Entry]] = [
        [
            name,
            _ms(time_us),
            *([number(time_us / tokens)] if tokens else []),
            percent(time_us / span_us),
            Bar(time_us / span_us),
        ]
        for name, time_us in _times_us(summary).items()
    ]
    per_token = ["µs per token"] if tokens else []
    return Table(["class", "ms", *per_token, "share of elapsed time", ""], rows)


def _times_us(summary: TraceSummary) -> dict[str, float]:
    times_us = {CLASSES.get(name, name): time_us for name, time_us in summary.class_time_us.items()}
    return times_us | {IDLE: max(summary.span_us - summary.busy_us, 0.0)}


def _names(files: Sequence[Path]) -> list[str]:
    """Return the shortest names that tell the files apart."""
    stems = [file.name.split(".pt.trace")[0].split(".json")[0].removesuffix(".0") for file in files]
    nested = [f"{file.parent.name}/{stem}" for file, stem in zip(files, stems, strict=True)]
    distinct = (names for names in (stems, nested) if len(set(names)) == len(files))
    return next(distinct, [str(file) for file in files])


def _noun(summary: TraceSummary) -> str:
    return "kernel" if summary.device == "gpu" else "operator"


def _ms(time_us: float) -> str:
    return number(time_us / 1000)
