"""Compiles every kernel and captures every graph, so that no request has to wait for either."""

import time

import torch

from engine_ref.core.params import SamplingParams
from engine_ref.core.plan import (
    NO_MASKS,
    Capacity,
    Chunk,
    Masks,
    Plan,
    RowUpdate,
    Sampling,
    mask_bytes,
)
from engine_ref.core.stall import PromptCost
from engine_ref.kernels.tiles import SMALL_FP8_TOKENS, SMALL_TOKENS
from engine_ref.model.decoder import Hidden
from engine_ref.runner.graphs import graph_shapes
from engine_ref.runner.inputs import Shape
from engine_ref.runner.runner import Runner

EVERYTHING = SamplingParams(
    top_p=0.9,
    presence_penalty=0.1,
    logit_bias={0: 1},
    prompt_logprobs=1,
    sample_logits=1,
    sample_prompt_logits=True,
)


@torch.inference_mode()
def warm_up(runner: Runner, capacity: Capacity, graphs: bool) -> None:
    _prepare(runner, graph_shapes(capacity), graphs)
    _run_logits_processors(runner, capacity)
    if capacity.max_drafts and capacity.max_draws > 1 and capacity.max_model_len > 8:
        _run_drafts(runner, capacity)
    if runner.model.weights.head:  # Scoring a prompt gives the head any number of tokens.
        stream = runner.logits.new_zeros(SMALL_TOKENS, runner.model.config.hidden_size)
        for tokens in range(16, SMALL_TOKENS + 1, 16):
            runner.model.logits(Hidden(stream, stream).select(slice(tokens)))
    torch.cuda.empty_cache()


@torch.inference_mode()
def warm_up_draft_model(runner: Runner, capacity: Capacity, graphs: bool) -> None:
    """Prepare a draft model's steps, which have either chunks or drafts but never both."""
    shapes = [shape for shape in graph_shapes(capacity) if shape.mixed != shape.verifies]
    _prepare(runner, shapes, graphs)


def _prepare(runner: Runner, shapes: list[Shape], graphs: bool) -> None:
    # Past the sizes that our own product takes, all steps of one kind have the same kernels.
    largest = {shape[2:]: shape for shape in sorted(shapes)}.values()
    for shape in {*largest, *(each for each in shapes if each.tokens <= SMALL_FP8_TOKENS)}:
        runner.idle_step(shape)()
    if graphs:
        runner.graphs.capture(shapes, runner.idle_step)


def time_prompts(runner: Runner, capacity: Capacity) -> PromptCost:
    """Time a chunk at the start of a prompt and one far into it. Call this after `warm_up`."""
    count = min(1024, capacity.token_budget, capacity.max_model_len - 1)
    far = min(8192, capacity.max_model_len - 1 - count)

    def chunk_ms(start: int) -> float:
        began = time.perf_counter()
        runner.submit(Plan([], [], [], [], [Chunk(0, start, count, True)]))()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) * 1e3

    near_ms, far_ms = (min(chunk_ms(start) for _ in range(3)) for start in (0, far))
    pair_ms = max(0, far_ms - near_ms) / (count * far) if far >= count else 0
    return PromptCost(max(near_ms - pair_ms * count**2 / 2, near_ms / 2) / count, pair_ms)


def _run_logits_processors(runner: Runner, capacity: Capacity) -> None:
    """Run every option once, since CUDA loads torch's own kernels on first use.

    It uses block 0 and row 0, which have no owner yet.
    """
    update = RowUpdate(0, 0, [0, 0], 0, [0, 0], Sampling(EVERYTHING, 0, 2, frozenset(), 1))
    if runner.packer.largest.tokens >= 2:
        runner.submit(Plan([update], [(0, 0)], [], [], [Chunk(0, 0, 2, True)]))()
    plain = RowUpdate(0, 0, [0], 0, [0], Sampling(SamplingParams(), 0, 1, frozenset(), None))
    masks = Masks([0], memoryview(bytearray(b"\xff" * mask_bytes(capacity.vocab_size))))
    runner.submit_paused(Plan([plain], [], [0], [0], [])).resume(masks)()


def _run_drafts(runner: Runner, capacity: Capacity) -> None:
    """Compile the kernels that run around the graphs. The second step has slack."""
    update = RowUpdate(
        0, 0, [0, 0], 0, [0] * 8, Sampling(SamplingParams(), 0, 1, frozenset(), None)
    )
    runner.submit(Plan([update], [], [0], [1], [], drafts=[1], slack=[0]))()
    runner.submit_paused(Plan([], [], [0], [2], [], drafts=[1], slack=[1])).resume(NO_MASKS)()
