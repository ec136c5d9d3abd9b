"""Gives every engine on a device the same KV budget, and decides which load together."""

import sys
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from harness.devices.cgroup import host_memory
from harness.devices.host import binary_size, other_accelerator
from harness.devices.nvidia import gpus
from harness.engines.adapter import Adapter
from harness.engines.limits import Limits
from harness.engines.registry import broken_plugins
from harness.engines.spec import EngineSpec, adapter_for
from harness.models.gguf.header import size_of

USABLE_GPU_SHARE = 0.97
USABLE_HOST_SHARE = 0.85
# The need is a worst case, with the longest requests all at their last token at once.
NEARLY_ENOUGH = 0.8
IN_TURN = "The engines cannot all stay loaded, so they ran in turn"
STATE_COPIES = 2  # An engine that caches prefixes keeps a recurrent state beside the running one.


class Footprint(Struct, frozen=True, kw_only=True):
    spec: EngineSpec
    fixed_bytes: int | None = 0  # Weights and overhead. None: unknown, or the user sized it.
    kv_bytes: int = 0  # The KV memory that the workload needs.
    shared_bytes: int = 0  # The part of that saved by storing shared prefixes once.
    cache_bytes: int = 0  # The KV memory that would also keep every reused prompt.


class Sharing(Struct, frozen=True, kw_only=True):
    limits: Limits  # With the KV budget: start every engine with these.
    # The engines of a group start at the same time and stay loaded. Groups run in turn.
    groups: tuple[tuple[EngineSpec, ...], ...]
    notes: tuple[str, ...] = ()


def share_device(specs: Sequence[EngineSpec], limits: Limits) -> Sharing:
    if not (devices := gpus()):
        free_bytes = host_memory().free_bytes * USABLE_HOST_SHARE
    elif devices[0].free_bytes is None:
        free_bytes = sys.maxsize  # An engine that finds no room will say so.
    else:
        free_bytes = devices[0].free_bytes * USABLE_GPU_SHARE
    footprints = [_footprint(spec, limits) for spec in specs]
    started = [
        (each, adapter_for(each.spec, limits)) for each in footprints if each.fixed_bytes != 0
    ]
    if not any(adapter.limits.other_device for _, adapter in started):
        return divide(footprints, limits, int(free_bytes))
    left = ["the dtype"] if any(adapter.picks_dtype for _, adapter in started) else []
    if not limits.kv_bytes:
        left.append("the KV memory")
        alone = [each for each, adapter in started if adapter.fills_memory]
        footprints = [
            Footprint(spec=each.spec, fixed_bytes=None) if each in alone else each
            for each in footprints
        ]
    groups = _pack(footprints, limits.kv_bytes or _largest_need(footprints), int(free_bytes))
    note = (
        f"This machine has {other_accelerator()}, whose memory and formats tokendyno cannot read, "
        f"so it leaves {' and '.join(left)} to the engines. --dtype and --kv-cache-gb set those."
    )
    return Sharing(
        limits=limits,
        groups=tuple(tuple(each.spec for each in group) for group in groups),
        notes=(*([note] if left else []), *_note_on_turns(groups)),
    )


def _largest_need(footprints: Sequence[Footprint]) -> int:
    return max((each.kv_bytes for each in footprints), default=0)


def divide(footprints: Sequence[Footprint], limits: Limits, free_bytes: int) -> Sharing:
    """Set the budget to the largest need of any engine, limited by the memory that is free."""
    wanted = _largest_need(footprints)
    sharing = max((each.kv_bytes - each.shared_bytes for each in footprints), default=0)
    sizes = [each.fixed_bytes or free_bytes // 2 for each in footprints if each.kv_bytes]
    room = free_bytes - max(sizes, default=0)
    budget = limits.kv_bytes or max(0, min(wanted, room))
    groups = _pack(footprints, budget, free_bytes)
    # A larger cache is worth having, but not at the price of running in turn.
    cached = max((each.cache_bytes for each in footprints), default=0)
    if cached > budget > 0 and not limits.kv_bytes:
        budget = max(budget, min(cached, room, *(_room_each(g, free_bytes) for g in groups)))
    return Sharing(
        limits=replace(limits, kv_bytes=budget or None),
        groups=tuple(tuple(each.spec for each in group) for group in groups),
        notes=(
            *_note_on_weights(footprints, free_bytes),
            *_note_on_budget(budget, wanted, sharing, cached),
            *_note_on_turns(groups),
        ),
    )


def _pack(footprints: Sequence[Footprint], budget: int, free_bytes: int) -> list[list[Footprint]]:
    """Put each engine into the first group that has room for it."""
    groups: list[list[Footprint]] = []
    for each in footprints:
        fitting = (group for group in groups if _fits(each, group, budget, free_bytes))
        if (group := next(fitting, None)) is None:
            groups.append([each])
        else:
            group.append(each)
    return groups


def _fits(new: Footprint, group: Sequence[Footprint], budget: int, free_bytes: int) -> bool:
    loaded = [each for each in (*group, new) if each.fixed_bytes != 0]
    if new.fixed_bytes == 0 or len(loaded) == 1:
        return True
    return all(each.fixed_bytes for each in loaded) and _room_each(loaded, free_bytes) >= budget


def _room_each(group: Sequence[Footprint], free_bytes: int) -> int:
    sizes = [each.fixed_bytes for each in group if each.fixed_bytes]
    return (free_bytes - sum(sizes)) // max(1, len(sizes))


def _note_on_weights(footprints: Sequence[Footprint], free_bytes: int) -> Iterator[str]:
    """Warn of weights that do not fit. The engine may still offload or split them."""
    largest = max((each.fixed_bytes or 0 for each in footprints), default=0)
    if largest > free_bytes:
        yield (
            f"The model needs about {binary_size(largest)} before any KV memory, and "
            f"{binary_size(free_bytes)} is free. If an engine fails to start, try a smaller model "
            "or a 16-bit --dtype."
        )


def _note_on_budget(budget: int, wanted: int, sharing: int, cached: int) -> Iterator[str]:
    """Say if the KV memory falls well short. A cell's diagnosis says if requests really waited."""
    has, enough_for = f"Each engine has {binary_size(budget)} of KV memory", budget / NEARLY_ENOUGH
    if 0 < enough_for < sharing:
        need = f"the heaviest load could use up to {binary_size(sharing)}"
        yield f"{has}, where {need}: requests may wait for it."
    elif 0 < enough_for < wanted:
        yield (
            f"{has}, which is enough if it stores shared prefixes once. An engine that does not "
            f"could use up to {binary_size(wanted)}."
        )
    elif 0 < enough_for < cached:
        yield f"{has}, where keeping every prompt takes {binary_size(cached)}: some may be evicted."


def _note_on_turns(groups: Sequence[Sequence[Footprint]]) -> Iterator[str]:
    if len(groups) > 1:
        order = ", then ".join(" and ".join(each.spec.label for each in group) for group in groups)
        yield f"{IN_TURN}: {order}. Drift between those turns does not cancel."


def _footprint(spec: EngineSpec, limits: Limits) -> Footprint:
    if spec.url or spec.kind in broken_plugins():
        return Footprint(spec=spec)
    adapter = adapter_for(spec, limits)
    if adapter.refusal() or (spec.own_command and not adapter.sizes_itself):
        return Footprint(spec=spec)
    architecture, token_bytes = adapter.model.architecture, adapter.kv_bytes_per_token
    if adapter.sizes_itself or architecture is None or token_bytes is None:
        return Footprint(spec=spec, fixed_bytes=None)
    weight_bytes = _weight_bytes(adapter)
    state_bytes = STATE_COPIES * adapter.slots * architecture.state_bytes(adapter.dtype)
    # On a CPU there are no graphs and no CUDA context.
    overhead_bytes = adapter.overhead_bytes // (1 if adapter.on_gpu else 2)
    return Footprint(
        spec=spec,
        fixed_bytes=None if weight_bytes is None else weight_bytes + overhead_bytes,
        kv_bytes=adapter.kv_tokens * token_bytes + state_bytes,
        shared_bytes=limits.shared_tokens * token_bytes,
        cache_bytes=adapter.cache_tokens * token_bytes,
    )


def _weight_bytes(adapter: Adapter) -> int | None:
    """Return the size of the weights on the first device."""
    loaded = adapter.loaded()
    if loaded is None:
        return size_of(adapter.model.gguf) if adapter.model.gguf else None
    devices = adapter.tensor_parallel * adapter.pipeline_parallel if adapter.on_gpu else 1
    return loaded.weights.size_bytes // devices
