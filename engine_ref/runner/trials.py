"""Times attention back ends on made-up steps, so that `--attention auto` can take the fastest."""

import statistics
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch

from engine_ref.config import EngineConfig
from engine_ref.core.plan import Capacity, Chunk, Plan, RowUpdate
from engine_ref.errors import ConfigError
from engine_ref.kernels.attention import TritonAttention
from engine_ref.kernels.batch import Batch, LayerCache
from engine_ref.kernels.flash import FlashAttention, find_flash
from engine_ref.kernels.ops import Attention
from engine_ref.model.config import ModelConfig
from engine_ref.runner.inputs import Packer, Shape
from engine_ref.runner.state import DeviceState

Span = tuple[int, int]  # A sequence's first position in the step, and its number of tokens.
TRIALS: dict[str, list[Span]] = {
    "decodes": [(length, 1) for length in range(100, 1700, 25)],
    "prefills": [(0, 2048), (0, 512), (0, 512)],
}


def choose_attention(
    config: EngineConfig,
    model: ModelConfig,
    ours: TritonAttention,
    device: torch.device,
    dtype: torch.dtype,
) -> Attention:
    if config.attention == "triton":
        return ours
    try:
        if config.kv_cache_dtype != "auto":
            raise ConfigError("--attention flash cannot read an FP8 KV cache. Use triton.")
        build = find_flash(dtype, torch.cuda.get_device_capability(device))
    except ConfigError:
        if config.attention == "flash":
            raise
        return ours
    flash = FlashAttention(build, ours, decodes=True, prefills=True)
    if config.attention == "flash":
        return flash

    def time_ms(attention: Attention, spans: list[Span]) -> float:
        shape = (config.block_size, model.num_kv_heads, model.head_dim)
        batch, cache = made_up_step(spans, shape, attention, device, dtype)
        size = (len(batch.rows), model.num_heads, model.head_dim)
        queries, attend = torch.randn(size, device=device, dtype=dtype), attention.bind(batch)
        return graph_time_ms(lambda: attend(queries, cache, 0))

    wins = {name: time_ms(flash, spans) < time_ms(ours, spans) for name, spans in TRIALS.items()}
    return FlashAttention(build, ours, **wins)


def made_up_step(
    spans: list[Span],
    block_shape: tuple[int, int, int],
    attention: Attention,
    device: torch.device,
    dtype: torch.dtype,
    shape: Shape | None = None,
    prefixes: Sequence[int] = (),
    width: int = 1,
    slack: int = 0,
) -> tuple[Batch, LayerCache]:
    """A batch whose sequences lie in scattered blocks of a random cache.

    The sequences take turns at sharing one of the `prefixes`, which are numbers of blocks. A span
    of up to `width` tokens is a decode with its drafts, and is planned with this `slack`.
    """
    counts = [-(-(start + count) // block_shape[0]) for start, count in spans]
    tables = np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts)[:-1])
    for row in range(len(tables) if prefixes else 0):
        first = row % len(prefixes)
        tables[row][: prefixes[first]] = tables[first][: prefixes[first]]
    decodes = {row: start for row, (start, count) in enumerate(spans) if count <= width}
    plan = Plan(
        [RowUpdate(row, 0, [], 0, table.tolist(), None) for row, table in enumerate(tables)],
        [],
        list(decodes),
        list(decodes.values()),
        [Chunk(row, *span, True) for row, span in enumerate(spans) if row not in decodes],
    )
    if width > 1:
        plan.drafts.extend(spans[row][1] - 1 for row in decodes)
        plan.slack.extend([slack] * len(decodes))
    capacity = Capacity(
        vocab_size=1,
        eos_ids=(),
        max_model_len=max(map(sum, spans)),
        max_num_seqs=len(spans),
        token_budget=1,
        num_blocks=sum(counts),
        depth=1,
    )
    state = DeviceState(capacity, (1, *block_shape), device, dtype)
    state.apply(plan)
    shape = shape or Shape.of(plan, bool(prefixes))
    packer = Packer(state, shape, attention, width)
    batch = packer.send(plan, shape, packer.shared_prefixes(plan)).batch
    for part in state.kv[0]:
        part.copy_(torch.randn(part.shape, device=device))
    return batch, state.kv[0]


def graph_time_ms(work: Callable[[], object], calls: int = 10, replays: int = 5) -> float:
    """The median time of one call inside a CUDA graph, where launching costs nothing."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            work()
    events = [
        torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        for _ in range(replays + 1)
    ]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) for start, end in pairwise(events)]
    return float(statistics.median(times)) / calls
