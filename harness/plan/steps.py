"""Builds load steps. A load step is one workload at one load level, with its warm-up."""

import hashlib
import math
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec.structs import replace

from harness.load.spec import Load
from harness.metrics.slo import Slo, parse_slo
from harness.plan.schema import Plan, PlanError, PlannedEngine, PlannedWorkload
from harness.protocols.base import ApiProtocol, least_limit_of
from harness.protocols.registry import Endpoint, protocols_of
from harness.results.run import Point
from workloads.body import Json
from workloads.build import build
from workloads.spec import WorkloadSpec
from workloads.workload import Workload

REQUESTS_PER_STREAM = 4
EMBEDDINGS_PER_STREAM = 16  # More, because each takes only one forward pass.
OPEN_LOOP_S = 30
OPEN_LOOP_REQUESTS = 20
WARMUP_STREAMS = 16  # For an open loop, which has no concurrency of its own.
WARMUP_TOKENS = 32
CHOICE_FIELDS = ("n", "best_of", "beam_width")  # Each asks for several sequences.


@dataclass(frozen=True)
class LoadStep:
    planned: PlannedWorkload
    workload: Workload
    load: Load
    is_slice: bool = False  # Whether it is one of a live gate's short measurements.
    cut_from: str | None = None  # The hash of the step that this slice was cut from.

    @property
    def point(self) -> Point:
        return Point(self.workload.name, self.load.concurrency, self.load.rate)

    @cached_property
    def protocols(self) -> list[ApiProtocol]:
        return protocols_of(self.workload.requests, self.planned.endpoint)

    @property
    def endpoint(self) -> Endpoint:
        """Name the protocol that preflight tries: the plan's, unless no request can take it."""
        return self.protocols[0].name

    @property
    def slo(self) -> Slo | None:
        return parse_slo(self.planned.slo) if self.planned.slo else None

    @property
    def hash(self) -> str:
        """A hash that two cells share only if they send the same requests on one schedule."""
        if self.cut_from:  # All slices of one step share a hash.
            return hashlib.sha256(f"slices of {self.cut_from}".encode()).hexdigest()[:16]
        load = replace(self.load, timeout_s=1, workers=None, ray=None)
        work = self.workload.hash, load, self.planned.endpoint, self.planned.body
        return hashlib.sha256(msgspec.json.encode(work, order="sorted")).hexdigest()[:16]

    def takes(self, engine: PlannedEngine) -> bool:
        if self.planned.engines and engine.label not in self.planned.engines:
            return False
        return (self.load.concurrency or 0) <= (engine.max_concurrency or math.inf)

    def sequences(self, engine: PlannedEngine) -> int:
        """Count the sequences that the engine holds per stream: choices times sub-agents."""
        body = engine.body | self.planned.body
        counts = [body.get(key) for key in CHOICE_FIELDS]
        choices = max([1, *(count for count in counts if isinstance(count, int))])
        return choices * (self.workload.side_by_side if self.load.concurrency else 1)

    def warmup(self, engine_body: Json | None = None) -> tuple[Workload, Load]:
        """Build the warm-up: the plan's number of whole requests, or a short one per stream."""
        streams = self.load.concurrency or WARMUP_STREAMS
        count = self.planned.warmup or min(streams, self.load.requests or streams)
        # Turns that waited for each other would fill no batch, and their pauses warm nothing.
        alone = (
            replace(self.workload.at(index), after=None, agent=0, think_ms=0)
            for index in range(count)
        )
        workload = replace(self.workload, requests=tuple(alone))
        if workload.has_own_text:  # Send a later lap, to keep the real prompts out of the cache.
            later = (replace(request, lap=request.lap + 1) for request in workload.requests)
            workload = replace(workload, requests=tuple(later))
        if not self.planned.warmup:
            # They end one by one, so that the batch passes through every small size: an engine
            # may compile a kernel for each.
            requests = []
            for index, request in enumerate(workload.requests):
                most = WARMUP_TOKENS + max(WARMUP_TOKENS - index, 0) * (count > 1)
                logged = request.body.fields() if request.body else {}
                most = max(most, least_limit_of(logged | (engine_body or {}) | self.planned.body))
                requests.append(replace(request, output_tokens=min(request.output_tokens, most)))
            workload = replace(workload, requests=tuple(requests))
        load = Load(
            concurrency=min(streams, count),
            requests=count,
            timeout_s=self.load.timeout_s,
            workers=self.load.workers,
            ray=self.load.ray,
        )
        return workload, load


@dataclass(frozen=True)
class LoadStepMaker:
    plan: Plan
    context: int | None  # The shortest that any of the models has.
    tokenizer: Path | None
    _built: dict[tuple[WorkloadSpec, int | None], Workload] = field(default_factory=dict)

    def make(self, planned: PlannedWorkload, load: Load) -> LoadStep:
        count = load.requests or _asked_count(planned, load)
        workload = self._build(planned, count)
        if workload.embeds:
            _refuse_what_needs_a_stream(planned)
        if load.replay and not workload.can_replay(load.duration_s):
            raise PlanError(
                f"The workload {workload.name} has no timestamps to replay. "
                "Give it a rate or a concurrency."
            )
        if load.concurrency and not load.requests and not load.duration_s:
            # Each stream needs a conversation of its own.
            turns = math.ceil(len(workload.requests) / workload.conversations)
            grows = planned.spec.is_preset and not planned.spec.sessions
            if grows and workload.conversations < load.concurrency:
                count = load.concurrency * turns
                workload = self._build(planned, count)
        requests = None if load.duration_s else count or len(workload.requests)
        plan = self.plan
        load = replace(load, requests=requests, seed=plan.seed, workers=plan.workers, ray=plan.ray)
        return LoadStep(planned, workload, load)

    def _build(self, planned: PlannedWorkload, count: int | None) -> Workload:
        """Build a workload once for all loads that share it, since a trace is slow to read."""
        key = planned.spec, count
        if key not in self._built:
            self._built[key] = build(*key, self.context, self.plan.seed, self.tokenizer)
        return self._built[key]


def _refuse_what_needs_a_stream(planned: PlannedWorkload) -> None:
    """Refuse SLO limits and cancellations that embeddings, which do not stream, cannot have."""
    limits = parse_slo(planned.slo).limits if planned.slo else ()
    if streamed := next((each for each in limits if not each.name.startswith("e2e_ms")), None):
        raise PlanError(
            f"Embeddings have no {streamed.metric.short_name}. Give an SLO such as e2e.p99=200ms."
        )
    if planned.cancel:
        raise PlanError("Embeddings come in one piece, so they cannot be cancelled midway.")


def _asked_count(planned: PlannedWorkload, load: Load) -> int | None:
    """Choose the number of requests for a load, or None to use the workload's own size."""
    if load.concurrency and planned.requests_per_stream:
        return load.concurrency * planned.requests_per_stream
    if planned.spec.name != "fixed" or load.duration_s:
        return None
    if load.rate:
        return max(math.ceil(load.rate * OPEN_LOOP_S), OPEN_LOOP_REQUESTS)
    per_stream = EMBEDDINGS_PER_STREAM if planned.spec.batch_size else REQUESTS_PER_STREAM
    return (load.concurrency or 1) * per_stream
