"""Computes the least time that a device needs for a load, from the bytes read and the FLOPs.

Every count here errs low, so that the ceiling errs high: activations, KV writes and sampling are
free, and every step runs at the widest batch that the load ever offered.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from harness.load.records import Records
from harness.models.architecture import Role
from harness.models.loaded import LoadedModel
from harness.precision import FORMATS, Arithmetic
from harness.results.telemetry import Ceiling, DeviceRates, Telemetry

Counts = NDArray[np.float64]

# The speedup over 16 bits, used where a device's rate in that arithmetic is not known.
USUAL_SPEEDUPS: dict[Arithmetic, int] = {"fp8": 2, "int8": 2, "fp4": 4}


class Lengths(Struct, frozen=True, kw_only=True):
    """Token counts, with one entry per request."""

    prompt: Counts
    cached: Counts  # Of the prompt.
    output: Counts  # Of each of its choices.
    choices: Counts


class Work(Struct, frozen=True, kw_only=True):
    output_tokens: float
    read_s: float
    cache_read_s: float  # The part of it that is for KV and recurrent state.
    prefill_s: float  # This and the next are the time spent multiplying.
    decode_s: float

    @property
    def least_s(self) -> float:
        """The least total time. Decoding reads and multiplies at once, and prefill is extra."""
        return max(self.read_s, self.decode_s) + self.prefill_s


def ceiling(
    model: LoadedModel,
    records: Records,
    rates: DeviceRates,
    telemetry: Telemetry | None = None,
    tokens_per_step: float = 1,
) -> Ceiling | None:
    """Return a cell's ceiling, or None if its work is unknown or `rates` is another device's."""
    ok = records.ok
    gpu_count = telemetry.gpu.count if telemetry else int(rates.is_gpu)
    counted = len(ok) and ok["input_tokens"].min() > 0 and ok["output_tokens"].min() > 0
    if not counted or rates.is_gpu != bool(gpu_count):
        return None
    choices = np.maximum(ok["choices"], 1).astype(float)
    lengths = Lengths(
        prompt=ok["input_tokens"].astype(float),
        cached=_cached_tokens(records, telemetry),
        output=ok["output_tokens"] / choices,
        choices=choices,
    )
    touched = _experts_touched(telemetry.server.counters if telemetry else {})
    batch = _peak_in_flight(ok["sent_ns"], ok["end_ns"], choices)
    if model.architecture.experts and not touched and batch * tokens_per_step > 1:
        return None  # Its steps may have read the experts of one token, or nearly all of them.
    work = work_of(model, rates, lengths, batch, touched or model.architecture.experts_per_token)
    # A step that speculates reads everything once for several tokens.
    reads = 1 / tokens_per_step
    work = replace(work, read_s=work.read_s * reads, cache_read_s=work.cache_read_s * reads)
    device_s = (records.end_ns - records.start_ns) / 1e9 * max(gpu_count, 1)
    return Ceiling(
        output_tokens_per_s=work.output_tokens / work.least_s * max(gpu_count, 1),
        share=work.least_s / device_s,
        bandwidth_utilisation=work.read_s / device_s,
        flop_utilisation=(work.prefill_s + work.decode_s) / device_s,
        cache_read_share=work.cache_read_s / work.read_s if work.read_s else None,
        tokens_per_step=tokens_per_step,
        note=" ".join(rate_note(model, rates)) or None,
    )


def work_of(
    model: LoadedModel, rates: DeviceRates, lengths: Lengths, batch: float, experts_touched: float
) -> Work:
    """Compute the work of these requests. `experts_touched` is per layer and step."""
    architecture, weights, dtype = model.architecture, model.weights, model.precision.dtype
    cached = np.minimum(lengths.cached, lengths.prompt - 1)
    decoded = lengths.output - 1  # The first token comes from the prefill.
    decode_tokens = float(decoded @ lengths.choices)
    steps = max(float(decoded.max()), math.ceil(decode_tokens / batch))
    kv_bytes, prefill_flops, decode_flops = _attention_work(model, lengths, cached)

    step_bytes = weights.bytes_of(Role.LINEAR, Role.SMALL, Role.HEAD)
    step_bytes += weights.bytes_of(Role.EXPERT) * architecture.expert_share(experts_touched)
    state_bytes = decode_tokens * architecture.state_bytes(dtype)

    used = architecture.expert_share(architecture.experts_per_token)
    body = architecture.values(Role.LINEAR, Role.SMALL) + architecture.values(Role.EXPERT) * used
    body_s = 2 * body / matrix_rate(rates, dtype, weights.arithmetic)
    head_is_narrow = weights.bytes_of(Role.HEAD) < 2 * architecture.values(Role.HEAD)
    head_rate = matrix_rate(rates, dtype, weights.arithmetic if head_is_narrow else None)
    head_s = 2 * architecture.values(Role.HEAD) / head_rate
    attention_rate = matrix_rate(rates, dtype, _attention_arithmetic(model))
    return Work(
        output_tokens=float(lengths.output @ lengths.choices),
        read_s=(steps * step_bytes + kv_bytes + state_bytes) / rates.bytes_per_s,
        cache_read_s=(kv_bytes + state_bytes) / rates.bytes_per_s,
        prefill_s=body_s * float(np.sum(lengths.prompt - cached))
        + head_s * len(cached)
        + prefill_flops / attention_rate,
        decode_s=(body_s + head_s) * decode_tokens + decode_flops / attention_rate,
    )


def matrix_rate(rates: DeviceRates, dtype: str, arithmetic: Arithmetic | None) -> float:
    """Return the matrix rate in this arithmetic, and at least the rate in `dtype`."""
    if arithmetic is None:
        return rates.flops_per_s
    usual = rates.flops_per_s * FORMATS[dtype].bits / 16 * USUAL_SPEEDUPS[arithmetic]
    return max(rates.narrow_flops_per_s.get(arithmetic, usual), rates.flops_per_s)


def rate_note(model: LoadedModel, rates: DeviceRates) -> Iterator[str]:
    dtype = model.precision.dtype
    for arithmetic in dict.fromkeys((model.weights.arithmetic, _attention_arithmetic(model))):
        if arithmetic and arithmetic not in rates.narrow_flops_per_s:
            speedup = matrix_rate(rates, dtype, arithmetic) / rates.flops_per_s
            yield (
                f"The matrix rate in {arithmetic} is estimated, as {speedup:.0f} times that "
                f"measured in {dtype}."
            )


def _attention_arithmetic(model: LoadedModel) -> Arithmetic | None:
    """Return "fp8" for an FP8 cache, which FlashAttention-3 multiplies as it is."""
    return "fp8" if model.precision.kv.startswith("fp8") else None


def _attention_work(
    model: LoadedModel, lengths: Lengths, cached: Counts
) -> tuple[float, float, float]:
    """Return the KV bytes read, the prefill FLOPs and the decode FLOPs of attention."""
    prompt, choices, decoded = lengths.prompt, lengths.choices, lengths.output - 1
    read_bytes = prefill_flops = decode_flops = 0.0
    for layer, count in Counter(model.architecture.attentions).items():
        reach = layer.window or layer.top_k
        pair_flops = count * 2 * layer.heads * layer.pair_values  # For one query and one key.
        pairs = _pairs(prompt + decoded, reach) - _pairs(prompt, reach)
        prefill_flops += pair_flops * float(np.sum(_pairs(prompt, reach) - _pairs(cached, reach)))
        decode_flops += pair_flops * float(pairs @ choices)
        # A step need read a cached prefix only once, and a request's prompt once for its choices.
        unshared = np.maximum(pairs - decoded * cached, 0)
        further = (choices - 1) * _pairs(decoded, reach)
        token_bytes = layer.token_bytes(model.precision.kv_bits or 0)
        read_bytes += count * token_bytes * float(np.sum(unshared + further))
    return read_bytes, prefill_flops, decode_flops


def _pairs(tokens: Counts, window: int) -> Counts:
    """Return how many keys the first `tokens` queries of a sequence attend to in total."""
    growing = np.minimum(tokens, window) if window else tokens
    pairs: Counts = growing * (growing + 1) / 2 + (tokens - growing) * window
    return pairs


def _peak_in_flight(sent_ns: NDArray[np.int64], end_ns: NDArray[np.int64], width: Counts) -> float:
    order = np.argsort(np.concatenate([end_ns, sent_ns]), kind="stable")
    return max(float(np.cumsum(np.concatenate([-width, width])[order]).max()), 1.0)


def _cached_tokens(records: Records, telemetry: Telemetry | None) -> Counts:
    """Return each request's cached tokens. If unreported, use the higher known hit rate."""
    ok = records.ok
    reported = telemetry.server.cache_hit_share if telemetry else None
    share = max(reported or 0.0, records.header.intended_reuse or 0.0)
    return np.where(ok["cached_tokens"] >= 0, ok["cached_tokens"], ok["input_tokens"] * share)


def _experts_touched(counters: Mapping[str, float]) -> float | None:
    layers = counters.get("moe_layers_sum")
    return counters.get("experts_touched_sum", 0.0) / layers if layers else None
