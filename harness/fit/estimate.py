"""Estimates how many requests of one size fit on a card, and its highest possible throughput."""

import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from harness.fit.cards import choose_cards
from harness.models.architecture import Architecture, Attention, NotUnderstood, Role
from harness.models.ceilings import Lengths, rate_note, work_of
from harness.models.loaded import LoadedModel, weigh
from harness.models.resolve import Model, resolve
from harness.precision import FORMATS, Precision, choose_dtype
from harness.results.fit import BATCHES, USABLE_SHARE, BatchCeiling, Card, CardFit, Fit
from harness.results.telemetry import DeviceRates
from tokendyno_errors import CheckpointError, UsageError

BLOCK_TOKENS = 16


def fit_model(
    name: str,
    input_tokens: int,
    output_tokens: int,
    card_names: list[str],
    dtype: str = "auto",
    weights: str | None = None,
    kv: str | None = None,
) -> Fit:
    """Estimate the fit from the model's config and file headers, without measuring anything."""
    model = resolve(name, weights=False)
    dtype = choose_dtype(dtype, model.dtype, on_gpu=True)
    asked = Precision.of(dtype, weights, kv)
    for word, bits in ((weights, asked.weight_bits), (kv, asked.kv_bits)):
        if bits is None:
            raise UsageError(f"There is no format {word!r}. Give one of {', '.join(FORMATS)}.")
    if not weights or weights.lower() == "auto":
        stored = model.quantisation or (model.dtype if model.gguf else None)
        asked = Precision.of(dtype, stored, kv)
    elif not asked.quantised:
        asked = Precision.of(asked.weights, None, kv)
    return fit(model, asked, input_tokens, output_tokens, choose_cards(card_names, asked.dtype))


def fit(
    model: Model, precision: Precision, input_tokens: int, output_tokens: int, cards: list[Card]
) -> Fit:
    architecture, tokens = model.architecture, input_tokens + output_tokens
    if architecture is None:
        raise CheckpointError(f"The size of {model.name}'s KV cache is unknown: {model.unknown}.")
    kv_bits = precision.kv_bits or 0
    windows = (layer for layer in architecture.attentions if layer not in architecture.growing)
    answer = Fit(
        model=model.name,
        revision=model.revision,
        dtype=precision.dtype,
        precision=precision,
        context=model.context,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        parameters=architecture.parameters or None,
        active_parameters=architecture.active_parameters or None,
        kv_bytes_per_token=architecture.growing_bytes(kv_bits),
        window_bytes_per_request=sum(_layer_bytes(layer, kv_bits, tokens) for layer in windows),
        state_bytes_per_request=architecture.state_bytes(precision.dtype),
        kv_bytes_per_request=_request_bytes(architecture, precision, tokens, cards=1),
        block_tokens=BLOCK_TOKENS,
        notes=tuple(_cache_notes(model, architecture, precision, tokens)),
    )
    try:
        loaded = LoadedModel(architecture, precision, weigh(model, precision))
    except NotUnderstood as reason:
        unknown = f"The size of the weights, and so what fits, is unknown: {reason}."
        return replace(answer, notes=(unknown, *answer.notes))
    return replace(
        answer,
        weight_bytes=loaded.weights.size_bytes,
        exact_weights=loaded.weights.exact,
        cards=tuple(_on_card(loaded, answer, card) for card in cards),
        notes=(*answer.notes, *_weight_notes(model, loaded), *_card_notes(loaded, cards)),
    )


def _layer_bytes(layer: Attention, kv_bits: float, tokens: int) -> int:
    blocks = math.ceil(min(tokens, layer.window or tokens) / BLOCK_TOKENS)
    return math.ceil(blocks * BLOCK_TOKENS * layer.token_bytes(kv_bits))


def _request_bytes(
    architecture: Architecture, precision: Precision, tokens: int, cards: int
) -> int:
    """Return one request's cache size over all cards, with copied KV heads included."""
    return architecture.state_bytes(precision.dtype) + sum(
        _layer_bytes(layer, precision.kv_bits or 0, tokens) * max(cards // layer.kv_heads, 1)
        for layer in architecture.attentions
    )


def _on_card(model: LoadedModel, asked: Fit, card: Card) -> CardFit:
    kv_bytes = max(int(card.memory_bytes * USABLE_SHARE) - model.weights.size_bytes, 0)
    tokens = asked.input_tokens + asked.output_tokens
    each_bytes = _request_bytes(model.architecture, model.precision, tokens, card.count)
    requests = kv_bytes // max(each_bytes, 1)
    known = requests and model.architecture.tensors
    batches = sorted({min(batch, requests) for batch in BATCHES}) if known else []
    ceilings = [_ceiling(model, asked, batch, card.rates) for batch in batches if card.rates]
    return CardFit(card=card, kv_bytes=kv_bytes, requests=requests, ceilings=tuple(ceilings))


def _ceiling(model: LoadedModel, asked: Fit, batch: int, rates: DeviceRates) -> BatchCeiling:
    lengths = Lengths(
        prompt=np.full(batch, float(asked.input_tokens)),
        cached=np.zeros(batch),
        output=np.full(batch, float(asked.output_tokens)),
        choices=np.ones(batch),
    )
    work = work_of(model, rates, lengths, batch, model.architecture.experts_touched(batch))
    return BatchCeiling(batch=batch, output_tokens_per_s=work.output_tokens / work.least_s)


def _cache_notes(
    model: Model, architecture: Architecture, precision: Precision, tokens: int
) -> Iterator[str]:
    if model.context and tokens > model.context:
        yield f"{tokens:,} tokens are more than the model's context of {model.context:,}."
    if any(0 < layer.window < tokens for layer in architecture.attentions):
        yield (
            "These figures assume that the engine frees KV behind a sliding window. Otherwise it "
            f"needs {architecture.token_bytes(precision.kv_bits or 0):,} bytes per token."
        )
    if architecture.states:
        yield "Prefix caching and speculation keep further copies of the recurrent state."
    if index_bytes := sum(layer.index_bytes for layer in architecture.growing):
        yield f"The FP8 keys of sparse attention take {index_bytes:,} of the bytes per token."
    wanted = model.scheme.kv if model.scheme else None
    if wanted in FORMATS and wanted != precision.kv:
        yield (
            f"The checkpoint asks for an {wanted} KV cache. An engine that follows it needs "
            f"{architecture.growing_bytes(FORMATS[wanted].bits):,} bytes per token: "
            f"add --kv-cache-dtype {wanted}."
        )


def _weight_notes(model: Model, loaded: LoadedModel) -> Iterator[str]:
    weights = loaded.weights
    if model.unknown:
        yield f"There are no ceilings: {model.unknown}."
    if model.config.other_towers and not weights.bytes_of(Role.IDLE):
        yield "The weights are the language model's, without those for pictures or sound."
    if loaded.precision.weights.endswith(("_K", "_S", "_M", "_L")) and not weights.exact:
        yield (
            f"{loaded.precision.weights} mixes several types, and is assumed to have its usual "
            f"{loaded.precision.weight_bits} bits per weight. Give the GGUF file for its true size."
        )
    if loaded.architecture.experts and not model.unknown:
        yield (
            "The ceilings assume that tokens are routed evenly. Uneven routing reads fewer "
            "experts, and can be faster."
        )


def _card_notes(model: LoadedModel, cards: list[Card]) -> Iterator[str]:
    layers, most = model.architecture.attentions, max(card.count for card in cards)
    if most > 1:
        yield "These figures assume tensor parallelism, with no time lost to communication."
    if (heads := min((layer.kv_heads for layer in layers), default=most)) < most:
        yield (
            f"The KV cache splits at most {heads} way{'s' * (heads > 1)}, so more cards hold "
            "copies of it. Data-parallel attention or pipeline stages would fit more requests."
        )
    for card in cards:
        if card.rates and card.measured:
            yield from rate_note(model, card.rates)
