"""Defines how one request's tokens are chosen, and when the request ends."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from engine_ref.errors import RequestError

MAX_LOGPROBS = 20
MAX_SAMPLE_LOGITS = 4096
# Each entry costs the host time in every step, and the whole batch waits for it.
MAX_ENTRIES = {"logit_bias": 1024, "stop_token_ids": 256}


class SamplingParams(Struct, frozen=True, kw_only=True):
    """A request's settings, which have vLLM's names and defaults."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0  # 0 and -1 keep every token.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None

    max_tokens: int | None = 16  # None: until the context is full.
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True  # Leave them out of the text.

    response_format: dict[str, Any] | None = None  # As in OpenAI's API.

    beam_width: int | None = None  # Beam search, which gives the best `n` of this many beams.
    length_penalty: float = 1.0

    logprobs: int | None = None  # The chosen token's, and this many of the likeliest.
    prompt_logprobs: int | None = None
    sample_logits: int = 0  # Draws from the model's whole distribution at each position.
    sample_prompt_logits: bool = False

    def __post_init__(self) -> None:
        ranges: dict[str, tuple[float, float]] = {
            "n": (1, math.inf),
            "temperature": (0, 1e6),
            "top_k": (-1, math.inf),
            "top_p": (1e-9, 1),
            "min_p": (0, 1),
            "presence_penalty": (-2, 2),
            "frequency_penalty": (-2, 2),
            "repetition_penalty": (1e-3, 1e3),
            "max_tokens": (1, math.inf),
            "min_tokens": (0, self.max_tokens or math.inf),
            "beam_width": (self.n, math.inf),
            "length_penalty": (-10, 10),
            "logprobs": (0, MAX_LOGPROBS),
            "prompt_logprobs": (0, MAX_LOGPROBS),
            "sample_logits": (0, MAX_SAMPLE_LOGITS),
        }
        for name, (low, high) in ranges.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise RequestError(f"{name} must be {allowed}, not {value}.")
        for name, most in MAX_ENTRIES.items():
            if (entries := getattr(self, name)) is not None and len(entries) > most:
                raise RequestError(f"{name} takes at most {most:,} tokens, not {len(entries):,}.")
        if not all(-100 <= bias <= 100 for bias in (self.logit_bias or {}).values()):
            raise RequestError("Each logit_bias must be from -100 to 100.")
        if "" in self.stop_strings:
            raise RequestError("A stop string cannot be empty.")
        if self.sample_prompt_logits and not self.sample_logits:
            raise RequestError("sample_prompt_logits needs sample_logits, the number of draws.")
        if self.beam_width and self._unfit_for_beams:
            raise RequestError(
                "Beam search ranks by the model's own probabilities: it cannot be combined with "
                "filters, penalties, logit_bias, stop strings, logprobs or sample_logits."
            )

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def filters(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def scores_output(self) -> bool:
        return self.logprobs is not None or self.sample_logits > 0

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None or self.sample_prompt_logits

    @property
    def _unfit_for_beams(self) -> bool:
        shapes = self.filters or self.penalises or self.logit_bias
        return bool(shapes or self.stop_strings or self.scores_output or self.scores_prompt)
