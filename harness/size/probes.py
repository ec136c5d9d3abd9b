"""Designs the short loads, called probes, that calibrate the simulator to a server.

Each probe is sized from the earlier ones. So calibration takes about as long on two cores as on a
GPU, and a resumed run asks for the same probes.
"""

import math
import random
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from harness.load.records import Records
from harness.load.spec import Load
from harness.metrics.timing import NS_PER_MS, answered_ns
from workloads.request import Request
from workloads.workload import Workload

DESCRIPTION = "Designed to calibrate the server."
UNITS = 60  # Probes are timed in units of the budget ÷ this. Together they take about half of it.
SHORT = 16  # The tokens in a prompt that costs almost nothing.
BRIEF = 8  # The tokens in an answer that costs almost nothing.
MOST_STREAMS = 512
MOST_REQUESTS = 160  # Per mixed probe. Fitting simulates each probe hundreds of times.
FULL_SHARE = 0.75  # If less of a wave than this ran at once, it reached the batch limit.


class Purpose(Enum):
    ALONE = auto()  # One request at a time: what a prompt costs.
    WAVE = auto()  # Many at once: what a batch costs, and its limit.
    FILL = auto()  # Long prompts at once: what context costs, and the KV capacity.
    PREFIX = auto()  # One request after another with the same prefix: whether it is cached.
    SHARERS = auto()  # Many at once: whether a shared prefix is stored and read only once.
    MIXED = auto()  # Prompts come while others decode: the budgets of a step.
    HELD_OUT = auto()  # Left out of the fit, to check it.


@dataclass(frozen=True)
class Probe:
    purpose: Purpose
    workload: Workload
    load: Load


@dataclass(frozen=True)
class Reading:
    probe: Probe
    records: Records

    @property
    def duration_s(self) -> float:
        return (self.records.end_ns - self.records.start_ns) / 1e9

    @property
    def ttft_ms(self) -> list[float]:
        ok = self.records.ok
        return list((answered_ns(ok) - ok["sent_ns"]) / NS_PER_MS)

    def most_at_once(self, early_ms: float = 0.0) -> tuple[int, int]:
        """Return the most requests being answered at one time, and the most tokens they held.

        An answer counts from `early_ms` before its first token, since some come all at once.
        """
        ok = self.records.ok
        starts_ns = answered_ns(ok) - early_ms * NS_PER_MS
        moments_ns = np.concatenate([starts_ns, ok["end_ns"] - 1])[:, None]
        live = (starts_ns <= moments_ns) & (moments_ns < ok["end_ns"])
        done = (moments_ns - starts_ns) / (ok["end_ns"] - starts_ns).clip(min=1)
        tokens = live * (ok["asked_input_tokens"] + done * ok["output_tokens"])
        return int(live.sum(axis=1).max()), int(tokens.sum(axis=1).max())


def most_held(readings: Sequence[Reading]) -> int:
    """Return the most tokens that the KV cache surely held. Shared prefixes do not count."""
    own = (each for each in readings if each.probe.purpose is not Purpose.SHARERS)
    return max(each.most_at_once()[1] for each in own)


Probing = Generator[Probe, Reading | None, None]  # It receives None for a probe that failed.


def first_probe() -> Probe:
    """Return a small probe that needs no knowledge of the server."""
    return _uniform(Purpose.ALONE, SHORT, 2 * SHORT, streams=1, count=4)


class Prober:
    def __init__(self, first: Reading, context: int, slots: int | None, budget_s: float) -> None:
        self._context = context
        self._slots = slots  # The batch limit, if the server reports it.
        self._unit_s = budget_s / UNITS
        self._idle_ttft_ms = float(np.median(first.ttft_ms))
        self._alone_s = first.duration_s / len(first.records.requests)
        # Long enough that the whole of a wave is being answered at once.
        tokens = first.probe.workload.requests[0].output_tokens * self._unit_s / 3 / self._alone_s
        self._output = _clamp(tokens, 1.5 * SHORT, min(256, context // 4))
        self._prompt_token_s = self._idle_ttft_ms / 1e3 / SHORT
        self._longest = SHORT
        self._batch = 1
        self._output_token_s = {1: self._alone_s / (2 * SHORT)}  # By the streams that share it.

    def probes(self) -> Probing:
        yield from self._prompts()
        yield from self._waves()
        yield from self._prefix()
        yield from self._sharers()
        yield from self._fill()
        yield from self._interruption()
        yield from self._mixes()

    def _prompts(self) -> Probing:
        while True:
            affordable = 1.5 * self._unit_s / self._prompt_token_s
            length = int(min(8 * self._longest, affordable, self._context - 2 * BRIEF))
            if length < 1.5 * self._longest:
                length = 2 * SHORT  # Even a slow server needs a second length, to give a slope.
                if self._longest >= length:
                    return
            count = _clamp(self._unit_s / 2 / (length * self._prompt_token_s), 2, 3)
            if not (reading := (yield _uniform(Purpose.ALONE, length, BRIEF, 1, count))):
                return
            self._longest = length
            self._prompt_token_s = float(np.median(reading.ttft_ms)) / 1e3 / length

    def _waves(self) -> Probing:
        most = min(math.ceil(1.5 * self._slots), MOST_STREAMS) if self._slots else MOST_STREAMS
        streams, last = min(4, most), 1
        while streams >= 1.4 * last:
            probe = _uniform(Purpose.WAVE, SHORT, self._output, streams, streams)
            if not (reading := (yield probe)):
                return
            self._batch = reading.most_at_once(self._idle_ttft_ms / 2)[0]
            self._output_token_s[self._batch] = reading.duration_s / streams / self._output
            if self._batch < FULL_SHARE * streams:
                return
            affordable = streams * 4 * self._unit_s / reading.duration_s
            growth = 4 if streams < 16 else 2  # Large batches' times rise in jumps, so sample more.
            streams, last = int(min(growth * streams, affordable, most)), streams

    def _prefix(self) -> Probing:
        shared = self._mixed_input
        name, requests = f"probe: prefix of {shared}", [_sharer(shared, BRIEF)] * 4
        yield _probe(Purpose.PREFIX, name, requests, Load(concurrency=1, requests=4))

    def _sharers(self) -> Probing:
        """Send requests with one prefix at once, as many as there is time for without a cache."""
        shared = self._mixed_input
        streams = _clamp(
            2 * self._unit_s / self._prompt_token_s / shared, 2, max(self._batch / 4, 2)
        )
        name, requests = f"probe: sharing {shared}", [_sharer(shared, self._output)] * streams
        yield _probe(Purpose.SHARERS, name, requests, Load(concurrency=streams, requests=streams))

    def _fill(self) -> Probing:
        tokens = 4 * self._unit_s / self._prompt_token_s
        length = _clamp(tokens / min(self._batch, 8), 2 * SHORT, self._longest)
        length = min(length, self._context - self._output - BRIEF)
        streams = _clamp(tokens / length, 2, min(self._batch, MOST_REQUESTS))
        yield _uniform(Purpose.FILL, length, self._output, streams, streams)

    def _interruption(self) -> Probing:
        """Send one long prompt while others decode. Their gaps show how it is chunked."""
        streams = _clamp(self._batch / 4, 1, 32)
        early = Request(input_tokens=SHORT, output_tokens=self._output, arrival_s=0.0)
        length = _clamp(self._unit_s / self._prompt_token_s, 2 * SHORT, self._longest)
        due_s = streams * (SHORT * self._prompt_token_s + self._output * self._token_s(streams) / 3)
        late = Request(input_tokens=length, output_tokens=BRIEF, arrival_s=round(due_s, 3))
        name = f"probe: {length} in, among {streams}"
        yield _probe(Purpose.MIXED, name, [*[early] * streams, late], Load(requests=streams + 1))

    def _token_s(self, streams: int) -> float:
        """Estimate the server's time per output token when this many streams share its steps."""
        batches, times_s = zip(*sorted(self._output_token_s.items()), strict=True)
        return math.exp(np.interp(math.log(streams), np.log(batches), np.log(times_s)))

    def _mixes(self) -> Probing:
        long, short = self._mixed_input, max(self._mixed_input // 8, 2 * SHORT)
        few, many = max(self._batch // 16, 2), _clamp(self._batch / 2, 3, MOST_REQUESTS // 2)
        yield self._closed(Purpose.MIXED, long, few)
        yield self._closed(Purpose.MIXED, short, many)
        if not (busy := (yield self._closed(Purpose.MIXED, long, many))):
            return
        rate = len(busy.records.ok) / busy.duration_s
        yield self._open(Purpose.MIXED, long, 0.7 * rate)
        yield self._open(Purpose.MIXED, short, 0.6 * rate)
        middle = (long + short) // 2
        yield self._closed(Purpose.HELD_OUT, middle, max((few + many) // 2, few + 1))
        yield self._open(Purpose.HELD_OUT, middle, 0.65 * rate)

    @property
    def _mixed_input(self) -> int:
        """The longest prompt of a mixed probe, short enough that many fit in the probe's time."""
        most = min(self._longest, self._context - self._output - BRIEF)
        return _clamp(self._unit_s / 3 / self._prompt_token_s, 4 * SHORT, most)

    def _closed(self, purpose: Purpose, longest: int, streams: int) -> Probe:
        request_s = (longest * self._prompt_token_s + self._output * self._token_s(streams)) / 2
        most = min(max(4 * streams, 16), MOST_REQUESTS)
        count = _clamp(2 * self._unit_s / request_s, 1.5 * streams, most)
        return self._mix(purpose, longest, Load(concurrency=streams, requests=count))

    def _open(self, purpose: Purpose, longest: int, rate: float) -> Probe:
        count = _clamp(1.5 * self._unit_s * rate, 6, MOST_REQUESTS)
        return self._mix(purpose, longest, Load(rate=float(f"{rate:.3g}"), requests=count))

    def _mix(self, purpose: Purpose, longest: int, load: Load) -> Probe:
        held = "held-out probe" if purpose is Purpose.HELD_OUT else "probe"
        name = f"{held}: {SHORT}-{longest} in / {BRIEF}-{self._output} out"
        rng = random.Random(name)
        requests = [
            Request(
                input_tokens=rng.randint(SHORT, max(longest, SHORT)),
                output_tokens=rng.randint(BRIEF, self._output),
            )
            for _ in range(load.requests or 0)
        ]
        return _probe(purpose, name, requests, load)


def _uniform(purpose: Purpose, inputs: int, outputs: int, streams: int, count: int) -> Probe:
    requests = [Request(input_tokens=inputs, output_tokens=outputs)] * count
    load = Load(concurrency=streams, requests=count)
    return _probe(purpose, f"probe: {inputs} in / {outputs} out", requests, load)


def _sharer(shared: int, outputs: int) -> Request:
    return Request(
        input_tokens=shared + 2, output_tokens=outputs, blocks=(1,), block_tokens=(shared,)
    )


def _probe(purpose: Purpose, name: str, requests: Sequence[Request], load: Load) -> Probe:
    workload = Workload(name=name, description=DESCRIPTION, requests=tuple(requests))
    return Probe(purpose, workload, load)


def _clamp(value: float, least: float, most: float) -> int:
    return int(min(max(value, least), most))
