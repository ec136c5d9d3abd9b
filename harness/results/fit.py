"""Holds the answer of `tokendyno fit`."""

from msgspec import Struct

from harness.precision import Precision
from harness.results.telemetry import DeviceRates

USABLE_SHARE = 0.9  # Of a card's memory. The rest is for activations, graphs and the runtime.
BATCHES = (1, 4, 16, 64, 256, 1024)


class Card(Struct, frozen=True, kw_only=True):
    """One card, or several that share a model. Memory and rates are then their sum."""

    name: str
    count: int = 1
    memory_bytes: int
    rates: DeviceRates | None = None
    measured: bool = False  # Else its rates are the maker's.


class BatchCeiling(Struct, frozen=True, kw_only=True):
    batch: int
    output_tokens_per_s: float


class CardFit(Struct, frozen=True, kw_only=True):
    card: Card
    kv_bytes: int  # What the weights leave for the KV cache.
    requests: int
    ceilings: tuple[BatchCeiling, ...]  # Up to the largest batch that fits.


class Fit(Struct, frozen=True, kw_only=True):
    model: str
    revision: str | None = None
    dtype: str
    precision: Precision
    context: int | None = None
    input_tokens: int
    output_tokens: int
    parameters: int | None = None  # Of the language model.
    active_parameters: int | None = None
    weight_bytes: int | None = None  # None if they are unknown, and there are then no cards.
    exact_weights: bool = False  # From the headers of the files, and not from the config.
    kv_bytes_per_token: int  # What grows with the context.
    window_bytes_per_request: int = 0  # Of the other layers, at these lengths.
    state_bytes_per_request: int = 0
    kv_bytes_per_request: int  # All three together, in whole blocks.
    block_tokens: int
    cards: tuple[CardFit, ...] = ()
    notes: tuple[str, ...] = ()
