"""Captures whole steps, sampler included, as CUDA graphs that replay with one launch."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from engine_ref.core.plan import Capacity
from engine_ref.kernels.tiles import SHORT_DECODES
from engine_ref.runner.inputs import SHORT_TOKENS, Shape

MAX_TOKENS = 8192  # Past this, a step is long enough to hide its launches.
MAX_VERIFYING_TOKENS = 4096  # Longer steps with drafts are too rare to be worth their graphs.
MAX_FEW_DRAWS_TOKENS = 2048  # In a longer step, the head's padding costs under 1%.
FEW_DRAWS = 128  # The output head takes no longer for this many tokens than for one.
Outputs = TypeVar("Outputs")


def graph_shapes(capacity: Capacity) -> list[Shape]:
    """List the shapes to capture, close enough together that padding costs a few per cent."""
    rows, draws, budget = capacity.max_num_seqs, capacity.max_draws, capacity.token_budget
    decode = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, draws, 32)]
    mixed = [*range(32, 256, 32), *range(256, 1024, 64), *range(1024, 4096, 128)]
    mixed += range(4096, MAX_TOKENS, 256)
    shapes = {Shape(size, size, False) for size in _up_to(decode, rows)}
    shapes |= {shape._replace(short=True) for shape in shapes if shape.tokens <= SHORT_DECODES}
    shapes |= {
        Shape(size, min(size, rows, most), True)
        for size in _up_to(mixed, min(budget, MAX_TOKENS))
        for most in ((FEW_DRAWS, rows) if size <= MAX_FEW_DRAWS_TOKENS else (rows,))
    }
    if capacity.max_drafts:
        for size in _up_to(decode, draws):
            shapes |= {
                Shape(size, size, False, short, True) for short in (False, size <= SHORT_TOKENS)
            }
        for size in _up_to(mixed, min(budget, MAX_VERIFYING_TOKENS)):
            shapes |= {
                Shape(size, min(size, draws, most), True, False, True)
                for most in (FEW_DRAWS, draws)
            }
    return sorted(shapes)


def _up_to(sizes: list[int], largest: int) -> list[int]:
    return [*(size for size in sizes if size < largest), largest]


class Graphs(Generic[Outputs]):
    def __init__(self) -> None:
        self._graphs: dict[Shape, tuple[torch.cuda.CUDAGraph, Outputs]] = {}
        self._shapes: dict[tuple[bool, ...], list[Shape]] = defaultdict(list)  # By kind.

    def capture(
        self, shapes: list[Shape], prepare: Callable[[Shape], Callable[[], Outputs]]
    ) -> None:
        """Capture the largest first and in one pool, so that the smaller ones reuse its memory."""
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for index, shape in enumerate(sorted(shapes, reverse=True)):
                step, graph = prepare(shape), torch.cuda.CUDAGraph()
                if index == 0:
                    step()  # cuBLAS sets up a workspace for each stream, outside any capture.
                graph.capture_begin(pool)
                outputs = step()
                graph.capture_end()
                graph.replay()  # The first launch uploads the graph, and is slow.
                self._graphs[shape] = graph, outputs
                self._shapes[shape[2:]].insert(0, shape)
        torch.cuda.synchronize()

    def holding(self, shape: Shape) -> Shape | None:
        """Give the smallest captured shape that has room for this one."""
        shapes = self._shapes[shape[2:]]
        long_enough = shapes[bisect_left(shapes, (shape.tokens,)) :]
        return next((each for each in long_enough if each.sequences >= shape.sequences), None)

    def replay(self, shape: Shape) -> Outputs:
        graph, outputs = self._graphs[shape]
        graph.replay()
        return outputs
