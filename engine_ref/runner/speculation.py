"""Speculation on the device: find each decode's true position, draft, and accept.

A draft is accepted only where it equals the token that the sampler drew there. The sampler's noise
depends only on the seed and the position, so the output is that of plain decoding.
"""

import math
from collections.abc import Callable
from types import ModuleType

from torch import Tensor

from engine_ref.core.plan import Plan
from engine_ref.kernels import plain_drafts
from engine_ref.kernels.batch import Batch
from engine_ref.runner.inputs import Inputs
from engine_ref.runner.state import DeviceState
from engine_ref.runner.transfer import download


class Speculation:
    def __init__(self, state: DeviceState) -> None:
        # These two are set once the engine's other parts exist.
        self.draft_model: Callable[[Plan], None] | None = None  # None: look drafts up.
        self.accept_length: float | None = None
        self._heads = state.heads
        self._pinned_steps = 0
        self._kernels: ModuleType = plain_drafts
        if state.device.type == "cuda":
            from engine_ref.kernels import drafts  # A CPU install has no Triton.

            self._kernels = drafts

    def place(self, plan: Plan, inputs: Inputs, offset: int) -> None:
        """Correct the positions of the decodes whose earlier drafts are still in flight."""
        if any(plan.slack):
            batch, decodes, draws = inputs.batch, len(plan.decode_rows), inputs.draws
            self._kernels.place(batch, decodes, draws.positions, inputs.slack, self._heads, offset)

    def draft(self, plan: Plan, batch: Batch) -> None:
        """Write the drafts into the rows, after each decode's own token."""
        if self.draft_model:
            self.draft_model(plan)
        elif any(plan.drafts):
            self._kernels.look_up(batch, len(plan.decode_rows))

    def read_drafts(self, plan: Plan, batch: Batch) -> Callable[[], list[int]]:
        """Start copying the decodes' tokens and drafts to the host, for their grammars."""
        if not any(plan.drafts):
            return list
        count = plan.decode_tokens
        wait = download(batch.token_table[batch.rows[:count], batch.positions[:count]])
        return lambda: wait()[0]

    def accept(self, plan: Plan, batch: Batch, tokens: Tensor) -> Tensor:
        """Give the number of accepted drafts of each decode."""
        decodes, pinned = len(plan.decode_rows), self._pinned(plan)
        accepted: Tensor = self._kernels.accept(batch, decodes, tokens, self._heads, pinned)
        return accepted

    def _pinned(self, plan: Plan) -> int:
        """Give the number of drafts to accept under `accept_length`, or -1 without it.

        It alternates between the two nearest whole numbers, which has the least variance.
        """
        if self.accept_length is None or not any(plan.drafts):
            return -1
        mean, before = self.accept_length - 1, self._pinned_steps
        self._pinned_steps += 1
        return math.floor(mean * self._pinned_steps) - math.floor(mean * before)
