"""Limits how long a step's prompts may hold up the streams that decode beside them."""

import math

from msgspec import Struct

# A step may always take this many. With fewer, most of its time would go to reading the weights.
LEAST_TOKENS = 256
STREAMS_PER_PROMPT = 16  # With more waiting prompts than this allows, the limit is stretched.


class PromptCost(Struct, frozen=True):
    """A chunk adds time to a step for each of its tokens, and for each position that they see."""

    token_ms: float
    pair_ms: float

    def chunk_ms(self, start: int, count: int) -> float:
        return count * (self.token_ms + (start + count / 2) * self.pair_ms)

    def tokens_within(self, start: int, time_ms: float) -> float:
        first_ms = self.token_ms + start * self.pair_ms
        return 2 * time_ms / (first_ms + math.sqrt(first_ms**2 + 2 * self.pair_ms * time_ms))


class StallBudget:
    """Holds one step's time for prompts. It is unlimited without a cost, a limit or a stream."""

    def __init__(
        self, cost: PromptCost | None, limit_ms: float, streams: int, prompts: int
    ) -> None:
        self._cost = cost if limit_ms and streams else None
        self._left_ms = limit_ms * max(1, STREAMS_PER_PROMPT * (prompts - 1) / max(1, streams))
        self._owed_tokens = LEAST_TOKENS

    @property
    def is_spent(self) -> bool:
        return self._cost is not None and self._left_ms <= 0 and self._owed_tokens <= 0

    def take(self, start: int, wanted: int) -> int:
        """Take as many of the `wanted` tokens from `start` on as time allows, and count them."""
        if self._cost is None:
            return wanted
        affordable = math.ceil(self._cost.tokens_within(start, max(0, self._left_ms)))
        count = min(wanted, max(affordable, self._owed_tokens))
        self._left_ms -= self._cost.chunk_ms(start, count)
        self._owed_tokens -= count
        return count
