"""Summarises where the time went in a trace."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from harness.profiling.kernel_classes import classify, is_flash_attention, uses_tensor_cores
from harness.profiling.spans import IN_GRAPH, NO_LAUNCH, Events, Spans, Times, read_events
from harness.results.profile import DeviceTime, Gap, Kernel, TraceSummary
from tokendyno_errors import ProfileError

GAPS = 5


def summarise_trace(path: Path, *, operators: bool = False) -> TraceSummary:
    """Summarise the GPU's kernels, or the CPU's operators if asked or if there was no GPU."""
    events = read_events(path, operators=operators)
    if (on_gpu := events.gpu.possible(on_gpu=True)).is_kernel.any():
        return _of_kernels(events, on_gpu)
    if events.gpu.seen > len(on_gpu):
        raise ProfileError(
            f"No kernel in {path} has a possible start and duration: the profiler failed to time "
            "them. `tokendyno trace --operators` reads the CPU's side."
        )
    if (events.expects_gpu or on_gpu) and not operators:
        raise ProfileError(
            f"{path} comes from a machine with a GPU, and holds no kernels. Either the profiler "
            "recorded the CPU only, or another profiler already held CUPTI in that process. "
            "`tokendyno trace --operators` reads the CPU's side."
        )
    if not (on_cpu := events.operators.possible(on_gpu=False)):
        raise ProfileError(
            f"{path} holds no {'' if operators else 'kernels and no '}operators. It must be a "
            "trace from PyTorch's profiler or `tokendyno profile`, taken while the model worked."
        )
    return _of_operators(events, on_cpu)


def _of_kernels(events: Events, spans: Spans) -> TraceSummary:
    """Summarise GPU kernels. With several GPUs, busy time and class times are their mean."""
    first_us = float(spans.start_us.min())
    by_device = events.gpu.by_device(spans)
    timelines = {device: _Timeline(own, first_us) for device, own in by_device.items()}
    own_us = np.mean([line.own_time_by_name_us() for line in timelines.values()], axis=0)
    summary = _summary(events, spans, spans.time_us, own_us, list(timelines.values()))
    total_us = summary.kernel_time_us
    tensor_core_us = sum(each.time_us for each in summary.kernels if uses_tensor_cores(each.name))
    devices = [
        DeviceTime(
            device=device,
            kernel_count=int(own.is_kernel.sum()),
            busy_us=round(timelines[device].busy_us(), 3),
        )
        for device, own in by_device.items()
    ]
    return replace(
        summary,
        device_name=events.device_name,
        devices=tuple(devices) if len(devices) > 1 else (),
        graph_share=min(_graph_time_us(events, spans) / total_us, 1.0) if total_us else None,
        tensor_core_share=min(tensor_core_us / total_us, 1.0) if total_us else None,
        damaged_events=events.gpu.seen - len(spans),
    )


def _of_operators(events: Events, spans: Spans) -> TraceSummary:
    self_us, timeline = _self_times_us(spans), _Timeline(spans, float(spans.start_us.min()))
    summary = _summary(events, spans, self_us, _by_name(spans, self_us), [timeline])
    return replace(summary, device="cpu", damaged_events=events.operators.seen - len(spans))


def _summary(
    events: Events, spans: Spans, time_us: Times, own_us: Times, timelines: "list[_Timeline]"
) -> TraceSummary:
    kernels = _kernels(spans, time_us)
    busy_us = sum(timeline.busy_us() for timeline in timelines) / len(timelines)
    gaps = [gap for timeline in timelines for gap in timeline.largest_gaps()]
    return TraceSummary(
        kernel_count=sum(kernel.count for kernel in kernels),
        kernel_time_us=round(sum(kernel.time_us for kernel in kernels), 3),
        busy_us=round(busy_us, 3),
        span_us=round(max(timeline.end_us for timeline in timelines), 3),
        kernels=kernels,
        class_time_us=_class_times_us(spans, own_us, busy_us),
        gaps=tuple(sorted(gaps, key=lambda gap: -gap.time_us)[:GAPS]),
        flash_attention=any(is_flash_attention(kernel.name) for kernel in kernels),
        output_tokens=events.counted_tokens or events.labelled_tokens or None,
    )


class _Timeline:
    """The spans in order of their starts, each with the latest end time up to that span."""

    def __init__(self, spans: Spans, zero_us: float) -> None:
        order = np.argsort(spans.start_us, kind="stable")
        self._labels = [name for name, _ in spans.names]
        self._name = spans.name[order]
        self._start_us = spans.start_us[order]
        self._start_us -= zero_us
        self._reach_us = spans.time_us[order]
        self._reach_us += self._start_us
        np.maximum.accumulate(self._reach_us, out=self._reach_us)
        self.end_us = float(self._reach_us[-1])

    def busy_us(self) -> float:
        return float(self._own_us().sum())

    def own_time_by_name_us(self) -> NDArray[np.number]:
        return np.bincount(self._name, self._own_us(), minlength=len(self._labels))

    def largest_gaps(self) -> tuple[Gap, ...]:
        gaps_us = self._start_us[1:] - self._reach_us[:-1]
        return tuple(
            Gap(
                at_us=round(float(self._reach_us[index]), 3),
                time_us=round(float(gaps_us[index]), 3),
                after=self._label(int(np.searchsorted(self._reach_us, self._reach_us[index]))),
                before=self._label(index + 1),
            )
            for index in np.argsort(gaps_us, kind="stable")[::-1][:GAPS]
            if gaps_us[index] > 0
        )

    def _own_us(self) -> Times:
        """Give each span's time without overlap. Under dependent launch, the later one waits."""
        own_us: Times = self._start_us.copy()
        np.maximum(own_us[1:], self._reach_us[:-1], out=own_us[1:])
        np.subtract(self._reach_us, own_us, out=own_us)
        return own_us

    def _label(self, index: int) -> str:
        return self._labels[int(self._name[index])]


def _self_times_us(spans: Spans) -> Times:
    """Return each operator's time, less that of the operators nested in it on the same thread."""
    start_us, time_us, thread = spans.start_us, spans.time_us, spans.stream
    self_us: Times = np.array(time_us)
    callers: list[int] = []
    for index in np.lexsort((-self_us, start_us, thread)):
        middle_us = start_us[index] + time_us[index] / 2  # Rounding can move an edge, but not this.
        while callers and (
            thread[callers[-1]] != thread[index]
            or start_us[callers[-1]] + time_us[callers[-1]] <= middle_us
        ):
            callers.pop()
        if callers:
            self_us[callers[-1]] -= time_us[index]
        callers.append(index)
    return self_us.clip(min=0.0)


def _by_name(spans: Spans, amounts: Times | None = None) -> Times:
    return np.bincount(spans.name, amounts, minlength=len(spans.names)).astype(float)


def _kernels(spans: Spans, time_us: Times) -> tuple[Kernel, ...]:
    counts, totals_us = _by_name(spans), _by_name(spans, time_us)
    kernels = [
        Kernel(
            name=name,
            kernel_class=classify(name),
            count=int(counts[index]),
            time_us=round(float(totals_us[index]), 3),
        )
        for index, (name, is_kernel) in enumerate(spans.names)
        if is_kernel and counts[index]
    ]
    return tuple(sorted(kernels, key=lambda kernel: -kernel.time_us))


def _class_times_us(spans: Spans, own_us: Times, busy_us: float) -> dict[str, float]:
    """Total the time per class, scaled to the busy time, which several threads can exceed."""
    scale = busy_us / (float(own_us.sum()) or 1.0)
    totals_us: dict[str, float] = defaultdict(float)
    for index in np.flatnonzero(_by_name(spans)):
        name, is_kernel = spans.names[index]
        totals_us[classify(name) if is_kernel else "copy"] += float(own_us[index]) * scale
    longest_first = sorted(totals_us.items(), key=lambda item: -item[1])
    return {name: round(time_us, 3) for name, time_us in longest_first}


def _graph_time_us(events: Events, spans: Spans) -> float:
    launches = list((events.graph_launches | {IN_GRAPH}) - {NO_LAUNCH})
    return float(np.sum(spans.time_us, where=np.isin(spans.launch, launches) & spans.is_kernel))
