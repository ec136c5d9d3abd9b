"""Times a model's steps at start-up, so that the scheduler can tell when drafts pay."""

import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import numpy as np
import torch

from engine_ref.core.params import SamplingParams
from engine_ref.core.payoff import StepCost
from engine_ref.core.plan import Capacity, Plan, RowUpdate, Sampling
from engine_ref.runner.runner import Runner

GPU_TOKENS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
CPU_TOKENS = (1, 2, 4, 8, 16, 32)  # From here on a CPU is bound by compute.
GPU_KV_BYTES, CPU_KV_BYTES = 1 << 30, 1 << 26  # More than the processor's caches hold.


@torch.inference_mode()
def time_steps(runner: Runner, capacity: Capacity) -> StepCost:
    """Call this while no row has an owner, and on a GPU after `warm_up`."""
    state, on_gpu = runner.state, runner.state.device.type == "cuda"
    width = min(1 + capacity.max_drafts, capacity.max_model_len - 1)
    most = min(capacity.max_draws, capacity.max_num_seqs * width)
    sizes = sorted({min(size, most) for size in (GPU_TOKENS if on_gpu else CPU_TOKENS)})
    # The tokens are random, so that they spread over a model's experts as real ones do.
    shape = (min(sizes[-1], capacity.max_num_seqs), width)
    texts = np.random.default_rng(0).integers(capacity.vocab_size, size=shape).tolist()
    sampling, spare_blocks = (
        Sampling(SamplingParams(), 0, 1, frozenset(), None),
        [capacity.num_blocks],
    )
    spare_blocks *= -(-width // state.block_size)
    updates = [RowUpdate(row, 0, text, 0, spare_blocks, sampling) for row, text in enumerate(texts)]
    state.apply(Plan(updates, [], [], [], []))

    def step(tokens: int) -> None:
        drafts = [min(width, tokens - first) - 1 for first in range(0, tokens, width)]
        rows, zeros = list(range(len(drafts))), [0] * len(drafts)
        plain = Plan([], [], rows, zeros, [])
        runner.run(
            *runner.load(Plan([], [], rows, zeros, [], drafts, zeros) if tokens > 1 else plain)
        )

    times_ms = [_time_ms(partial(step, size), on_gpu) for size in sizes]
    # Noise only adds time, and no step is slower than a larger one.
    times_ms = list(accumulate(reversed(times_ms), min))[::-1]
    return StepCost(sizes, times_ms, _position_ms(runner, on_gpu))


def _position_ms(runner: Runner, on_gpu: bool) -> float:
    """Time the clearing of some KV, which moves as many bytes as attention would read."""
    cache = runner.state.cache.view(torch.uint8)  # [layer, 2, block, position, ...]
    part = cache.flatten()[: GPU_KV_BYTES if on_gpu else CPU_KV_BYTES]
    return _time_ms(part.zero_, on_gpu) / len(part) * cache[:, :, 0, 0].numel()


def _time_ms(work: Callable[[], object], on_gpu: bool) -> float:
    """Give the best of three timings. A GPU gets several calls at once, as it does with overlap."""
    calls, times_s = 8 if on_gpu else 1, []
    for _ in range(3):
        began = time.perf_counter()
        for _ in range(calls):
            work()
        if on_gpu:
            torch.cuda.synchronize()
        times_s.append(time.perf_counter() - began)
    return min(times_s) * 1e3 / calls
