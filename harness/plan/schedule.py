"""Works out a plan's load steps, its engines' limits, and the order in which cells run."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from harness.answers.fidelity import differ
from harness.devices.nvidia import gpus
from harness.engines.continuations import CONTEXT as FIDELITY_CONTEXT
from harness.engines.limits import Limits
from harness.engines.memory_budget import IN_TURN, Sharing, share_device
from harness.engines.registry import adapter_or_generic, adapters, broken_plugins
from harness.engines.spec import adapter_for, check_specs
from harness.models.resolve import Model, resolve
from harness.plan.defaults import loads_plans_model
from harness.plan.quant_variants import missing_variants
from harness.plan.schema import Plan, PlanError, PlannedEngine
from harness.plan.steps import LoadStep, LoadStepMaker
from harness.protocols.registry import DEFAULT_ENDPOINT
from harness.results.run import Addition, Point
from tokendyno_errors import UsageError
from workloads.request import Request
from workloads.workload import Workload

MAX_CELLS = 100_000
PICTURE_TOKENS = 2048
TEMPLATE_SHARE = 1.25  # Templates spell out tools and calls at more length than a log does.
TOOL_PREAMBLE_TOKENS = 256
OPEN_ANSWER_TOKENS = 1024
OPEN_LOOP_SLOTS_GPU = 256
OPEN_LOOP_SLOTS_CPU = 32


@dataclass(frozen=True)
class PlannedCell:
    """A cell to measure: one engine under one load step, in one repeat."""

    engine: PlannedEngine
    step: LoadStep
    repeat: int = 0
    added_for: Addition | None = None

    @property
    def key(self) -> tuple[str, Point, int]:
        return self.engine.label, self.step.point, self.repeat

    def doing(self, what: str) -> str:
        return f"{self.engine.label} · {self.step.point} · {what}"

    def __str__(self) -> str:
        if self.added_for is Addition.STALL:
            return self.doing("again, after a stall")
        return self.doing(
            f"repeat {self.repeat + 1}{', as it is undecided' if self.added_for else ''}"
        )


@dataclass(frozen=True)
class Schedule:
    plan: Plan
    steps: tuple[LoadStep, ...]
    limits: Limits
    groups: tuple[tuple[PlannedEngine, ...], ...]  # Each group's engines are loaded together.
    notes: tuple[str, ...]
    measures_fidelity: bool = False

    @property
    def engines(self) -> list[PlannedEngine]:
        loaded = {engine.label for group in self.groups for engine in group}
        return [engine for engine in self.plan.engines if engine.label in loaded]

    @property
    def dtype(self) -> str | None:
        """The dtype given to the engines that tokendyno starts. A running server keeps its own."""
        if self.plan.placed:
            return None  # Each node settles it.
        started = (engine for engine in self.engines if not engine.url and not engine.own_command)
        first = next((adapter_for(e, self.limits) for e in started if e.kind in adapters()), None)
        return first.limits.dtype if first and not first.picks_dtype else None

    def limits_of(self, engine: PlannedEngine) -> Limits:
        """Return an engine's limits, with no slots for loads above its max_concurrency."""
        if fills_the_gpu(self.plan, engine):
            return replace(self.limits, kv_bytes=None)
        if not engine.max_concurrency or self.plan.slots or self.plan.production:
            return self.limits
        each = max((step.sequences(engine) for step in self.steps), default=1)
        return replace(self.limits, slots=min(self.limits.slots, engine.max_concurrency * each))

    def one_at_a_time(self, notes: Sequence[str] = ()) -> "Schedule":
        """Give each engine the device to itself, for a search, which measures its own fidelity."""
        alone = tuple((engine,) for engine in self.engines)
        kept = (note for note in self.notes if not note.startswith(IN_TURN))
        return Schedule(self.plan, self.steps, self.limits, alone, (*notes, *kept))

    def group_of(self, engine: PlannedEngine) -> tuple[PlannedEngine, ...]:
        """Return the engines loaded with this one. One that the plan does not list runs alone."""
        return next((group for group in self.groups if engine in group), (engine,))

    def steps_of(self, engine: PlannedEngine) -> list[LoadStep]:
        return [step for step in self.steps if step.takes(engine)]

    def profiled(self, engine: PlannedEngine) -> list[LoadStep]:
        return [step for step in self.steps_of(engine) if step.planned.profile]

    def cells(self, engines: Sequence[PlannedEngine], repeats: range) -> Iterator[PlannedCell]:
        """Yield cells in run order: all load steps per repeat, with the engines in ABBA order."""
        for repeat in repeats:
            for step in self.steps:
                for engine in reversed(engines) if repeat % 2 else engines:
                    if step.takes(engine):
                        yield PlannedCell(engine, step, repeat)


def make_schedule(plan: Plan) -> Schedule:
    levels = [(planned, load) for planned in plan.workloads for load in planned.levels()]
    if (cells := len(levels) * len(plan.engines) * plan.repeats) > MAX_CELLS:
        raise PlanError(f"The plan has {cells:,} cells, and the limit is {MAX_CELLS:,}.")
    maker = step_maker(plan)
    return arrange(maker, [maker.make(planned, load) for planned, load in levels])


def step_maker(plan: Plan) -> LoadStepMaker:
    models = list(_models(plan))
    contexts = [each.context for each in (*models, plan.production) if each and each.context]
    return LoadStepMaker(
        plan,
        context=min(contexts, default=None),
        tokenizer=next((model.tokenizer for model in models if model.tokenizer), None),
    )


def arrange(maker: LoadStepMaker, steps: Sequence[LoadStep], context: int = 0) -> Schedule:
    """Work out the limits that these steps need, and how the engines share the device.

    `context` is a longer context that the command wants for its own loads, if memory allows.
    """
    plan = maker.plan
    missing, why_missing = missing_variants(plan)
    possible = [each for each in plan.engines if each.label not in missing]
    engines = {each.label: each for each in possible if any(s.takes(each) for s in steps)}
    if not engines:
        raise PlanError("No engine takes any of the loads: each is above its max_concurrency.")
    limits = limits_for(plan, steps)
    if not plan.placed:
        check_specs(list(engines.values()), limits, installed=False)
    fidelity = _needs_fidelity(plan, list(engines.values()), limits)
    if (
        not limits.kv_bytes and not plan.production
    ):  # In a fixed budget, a longer context would cost slots.
        limits = replace(limits, context=max(limits.context, context, FIDELITY_CONTEXT * fidelity))
    sharing = (_by_node if plan.placed else share_device)(list(engines.values()), limits)
    groups = tuple(tuple(engines[spec.label] for spec in group) for group in sharing.groups)
    if any(fills_the_gpu(plan, engine) for engine in engines.values()):
        groups = tuple((engine,) for engine in engines.values())
    # In production, the load's need for KV memory only serves the notes.
    limits = replace(limits, kv_tokens=None, shared_tokens=0) if plan.production else sharing.limits
    idle = [f"{e.label} takes none of the loads." for e in possible if e.label not in engines]
    # An engine of such a kind says so itself, when it fails to start.
    started = {engine.kind for engine in engines.values() if not engine.url}
    broken = [why for kind, why in broken_plugins().items() if kind not in started]
    idle += _note_on_pinning(plan, list(engines.values()), limits)
    notes = (*why_missing, *sharing.notes, *idle, *broken)
    return Schedule(plan, tuple(steps), limits, groups, notes, fidelity)


def fills_the_gpu(plan: Plan, engine: PlannedEngine) -> bool:
    """Return whether an engine sizes its own KV cache, as it does in production on a GPU."""
    own_choice = (
        plan.production and not plan.kv_cache_gb and adapter_or_generic(engine.kind).program
    )
    fills = own_choice and not engine.url and adapter_or_generic(engine.kind).fills_memory
    return bool(fills and gpus())


def _note_on_pinning(plan: Plan, engines: Sequence[PlannedEngine], limits: Limits) -> list[str]:
    if not plan.accept_length or plan.placed:
        return []
    if pinned := [each.label for each in engines if adapter_for(each, limits).speculates]:
        return [
            f"The accepted length is pinned on {', '.join(pinned)}. That output is not the "
            "model's, so it is left out of the checks of agreement and fidelity."
        ]
    return [
        "No engine speculates, so the accepted length changes nothing. Give one its own flags "
        "for that, as in 'ngram=ref --speculative ngram'."
    ]


def _needs_fidelity(plan: Plan, engines: Sequence[PlannedEngine], limits: Limits) -> bool:
    """Decide whether to measure fidelity: as the plan says, or else if precisions differ."""
    if plan.fidelity is not None:
        return plan.fidelity
    if plan.placed:
        return bool(plan.quant)  # Only the nodes know their models.
    started = (adapter_for(e, limits) for e in engines if not e.url and e.kind in adapters())
    comparable = (
        each
        for each in started
        if not (each.random_weights or each.accept_length or each.refusal())
    )
    return not limits.embeddings and differ(each.precision for each in comparable)


def _by_node(engines: Sequence[PlannedEngine], limits: Limits) -> Sharing:
    """Group engines by node. Each node checks its own engines and divides its own device."""
    nodes = dict.fromkeys(engine.node for engine in engines)
    groups = tuple(tuple(each for each in engines if each.node == node) for node in nodes)
    note = "The nodes ran side by side. Differences between the machines do not cancel."
    return Sharing(limits=limits, groups=groups, notes=(note,) if len(groups) > 1 else ())


def _models(plan: Plan) -> Iterator[Model]:
    names = {
        engine.model or plan.model: not engine.url and (engine.model or loads_plans_model(engine))
        for engine in sorted(plan.engines, key=lambda engine: not engine.url)
    }
    for name, loaded in names.items():
        try:
            if name:
                yield resolve(name, weights=False)
        except UsageError:
            # For a running server, the name may be only what it is served as.
            if loaded and not plan.placed:
                raise


def limits_for(plan: Plan, steps: Sequence[LoadStep]) -> Limits:
    """Return the limits that the steps need, or else those that the plan fixes for production."""
    needs, fixed = _needs(plan, steps), plan.production
    if fixed is None:
        return needs
    return replace(
        needs,
        production=True,
        context=fixed.context,
        slots=plan.slots or fixed.slots,
        kv_bytes=needs.kv_bytes or fixed.kv_bytes,
        cache_tokens=fixed.context if fixed.reuses_prompts else 0,
        chat=False,
        verbatim=False,
        ignore_eos=False,
        uneven=True,
    )


def _needs(plan: Plan, steps: Sequence[LoadStep]) -> Limits:
    open_slots = plan.slots or (OPEN_LOOP_SLOTS_GPU if gpus() else OPEN_LOOP_SLOTS_CPU)
    context = slots = kv_tokens = sharing_tokens = 1
    for step in steps:
        takers = [engine for engine in plan.engines if step.takes(engine)]
        sequences = max(map(step.sequences, takers), default=1)
        streams = step.load.concurrency or open_slots
        # Each input to embed takes a slot for one pass, and a pass holds only so many.
        inputs = max(len(request.inputs) for request in step.workload.requests)
        sequences = max(sequences, min(inputs, math.ceil(open_slots / streams)))
        longest = heapq.nlargest(streams, map(_room, step.workload.requests))
        context = max(context, longest[0])
        slots = max(slots, streams * sequences)
        tokens = sum(longest) * streams // len(longest) * sequences
        kv_tokens = max(kv_tokens, tokens)
        if_shared = _tokens_if_shared(step.workload, streams) * sequences
        sharing_tokens = max(sharing_tokens, min(tokens, if_shared))
    protocols = dict.fromkeys(protocol for step in steps for protocol in step.protocols)
    return Limits(
        model=plan.model,
        dtype=plan.dtype,
        context=context,
        endpoints=tuple(protocol.name for protocol in protocols) or (DEFAULT_ENDPOINT,),
        chat=any(protocol.templated for protocol in protocols),
        embeddings=not all(protocol.generates for protocol in protocols),
        slots=plan.slots or slots,
        kv_tokens=kv_tokens,
        shared_tokens=(kv_tokens - sharing_tokens) * plan.prefix_cache,
        kv_bytes=round(plan.kv_cache_gb * 1e9) if plan.kv_cache_gb else None,
        prefix_cache=plan.prefix_cache,
        cache_tokens=max(_distinct_tokens(step.workload) for step in steps),
        verbatim=any(step.workload.is_verbatim for step in steps),
        ignore_eos=all(_runs_to_its_limits(step.workload) for step in steps),
        accept_length=plan.accept_length,
        uneven=any(map(_is_uneven, steps)),
    )


def _tokens_if_shared(workload: Workload, streams: int) -> int:
    """Count the most tokens in flight, if a block that several prompts share is held once."""

    def blocks(request: Request) -> set[tuple[int, int, int]]:
        return {(request.lap, *each) for each in request.sized_blocks()}

    uses = Counter(block for request in workload.requests for block in blocks(request))
    shared = {block for block, count in uses.items() if count > 1}
    rests = (_room(r) - sum(size for *_, size in blocks(r) & shared) for r in workload.requests)
    longest = heapq.nlargest(streams, rests)
    return sum(size for *_, size in shared) + sum(longest) * streams // len(longest)


def _room(request: Request) -> int:
    """Estimate the context that a request needs, with a margin for templates and images."""
    if request.inputs:
        return request.total_tokens + 1  # llama-server keeps one back.
    pictures, body = len(request.images), request.body
    if body is None:
        return request.total_tokens + pictures * PICTURE_TOKENS
    templated = round(request.input_tokens * TEMPLATE_SHARE) + TOOL_PREAMBLE_TOKENS
    answer = max(request.output_tokens, OPEN_ANSWER_TOKENS * body.unlimited)
    return templated + answer + body.pictures * PICTURE_TOKENS


def _runs_to_its_limits(workload: Workload) -> bool:
    """Say whether no reply needs the end token, so that an engine may run without it."""
    bodies = (request.body for request in workload.requests if not request.inputs)
    return workload.ignore_eos and not any(body and body.open_ended for body in bodies)


def _is_uneven(step: LoadStep) -> bool:
    lengths = {request.output_tokens for request in step.workload.requests}
    return len(lengths) > 1 and step.load.concurrency != 1


def _distinct_tokens(workload: Workload) -> int:
    """Count the tokens that a prefix cache must hold to miss nothing, or 0 without any reuse."""
    reused = workload.reusable_tokens
    return workload.input_tokens - reused + workload.output_tokens if reused else 0
