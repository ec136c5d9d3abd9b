"""Describes a model's weights, and what each of its layers caches for a request."""

import math
from enum import StrEnum

from msgspec import Struct

from harness.precision import BYTES_PER_VALUE


class Role(StrEnum):
    """Says how a step uses a tensor, which also decides whether a quantiser changes it."""

    TABLE = "table"  # A step looks up a few rows.
    HEAD = "head"  # With the embedding, if the two are tied.
    LINEAR = "linear"
    EXPERT = "expert"  # Read only if a token is routed to it.
    SMALL = "small"  # Norms, biases, routers and convolutions.
    IDLE = "idle"  # Takes memory and no part in a step, as a vision tower does.


class Tensor(Struct, frozen=True):
    name: str
    shape: tuple[int, ...]
    role: Role = Role.LINEAR
    copies: int = 1  # One expert's tensor stands for those of all.
    bits: float | None = None  # Of each value, where a file's header gives it.

    @property
    def values(self) -> int:
        return math.prod(self.shape) * self.copies


class Attention(Struct, frozen=True, kw_only=True):
    heads: int
    kv_heads: int  # 1 for a latent, which cannot be split between cards.
    pair_values: int  # Multiplied in one head for one query and one key, with its value.
    kv_values: int  # Cached for each token. 0 in a layer that reads another's cache.
    window: int = 0  # The most tokens that it keeps, or 0 for all.
    top_k: int = 0  # The most tokens that sparse attention picks to read, or 0 for all.
    index_bytes: int = 0  # Cached for each token to pick them by, in a format of its own.

    def token_bytes(self, kv_bits: float) -> float:
        """Return the KV bytes per token in an engine that frees nothing behind a window."""
        return self.kv_values * kv_bits / 8 + self.index_bytes


class State(Struct, frozen=True, kw_only=True):
    """The fixed-size state that a recurrent layer keeps for each request."""

    matrix_values: int = 0
    matrix_dtype: str | None = None  # None: the model's.
    convolution_values: int

    def size_bytes(self, dtype: str) -> int:
        matrix_bytes = self.matrix_values * BYTES_PER_VALUE[self.matrix_dtype or dtype]
        return matrix_bytes + self.convolution_values * BYTES_PER_VALUE[dtype]


class Architecture(Struct, frozen=True, kw_only=True):
    attentions: tuple[Attention, ...]  # One for each layer that attends.
    states: tuple[State, ...] = ()
    tensors: tuple[Tensor, ...] = ()  # Of the language model. Empty if they are unknown.
    experts: int = 0  # In each layer that has any.
    experts_per_token: int = 0

    @property
    def parameters(self) -> int:
        return sum(tensor.values for tensor in self.tensors)

    @property
    def active_parameters(self) -> int:
        """The parameters that one token uses, which leaves out the other experts."""
        unused = self.values(Role.EXPERT) * (1 - self.expert_share(self.experts_per_token))
        return self.parameters - round(unused)

    @property
    def growing(self) -> list[Attention]:
        """The layers without a sliding window or, if all have one, those with the longest."""
        furthest = max((layer.window or math.inf for layer in self.attentions), default=0)
        return [layer for layer in self.attentions if (layer.window or math.inf) == furthest]

    def values(self, *roles: Role) -> int:
        return sum(tensor.values for tensor in self.tensors if tensor.role in roles)

    def expert_share(self, touched: float) -> float:
        return touched / self.experts if self.experts else 1.0

    def experts_touched(self, tokens: float) -> float:
        """Return how many of a layer's experts this many tokens use, with random routing."""
        missed = 1 - self.expert_share(self.experts_per_token)
        return float(self.experts * (1 - missed**tokens))

    def token_bytes(self, kv_bits: float) -> int:
        """What a token adds to the cache of an engine that frees nothing behind a window."""
        return math.ceil(sum(layer.token_bytes(kv_bits) for layer in self.attentions))

    def growing_bytes(self, kv_bits: float) -> int:
        return math.ceil(sum(layer.token_bytes(kv_bits) for layer in self.growing))

    def state_bytes(self, dtype: str) -> int:
        return sum(state.size_bytes(dtype) for state in self.states)


class NotUnderstood(Exception):
    """The config holds something that would make a figure a guess. The message names it."""
