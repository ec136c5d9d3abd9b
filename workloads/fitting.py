"""Scales, clips or drops requests to fit a context, and keeps their shared prefixes shared."""

from collections.abc import Iterable
from itertools import accumulate, pairwise

from msgspec.structs import replace

from tokendyno_errors import WorkloadError
from workloads.counting import TokenCounter
from workloads.request import Request
from workloads.spec import Overflow


def fit(
    requests: list[Request], context: int, policy: Overflow, counter: TokenCounter, longest: int = 0
) -> tuple[list[Request], str | None]:
    """Apply the policy to requests beyond the context, and say in a sentence what it changed.

    Scaling makes room for a request of `longest` tokens, even if none of these is that long.
    """
    over = sum(request.total_tokens > context for request in requests)
    longest = max(longest if policy == "scale" else 0, *(each.total_tokens for each in requests))
    if longest <= context:
        return requests, None
    count = f"{over:,} of {len(requests):,} requests"
    limit = f"the context of {context:,} tokens"
    if policy == "clip":
        return [_clip(each, context, counter) for each in requests], f"Clipped {count} to {limit}."
    if policy == "scale":
        factor = context / longest
        scaled = [_clip(scale(each, factor, counter), context, counter) for each in requests]
        changed = sum(new != old for new, old in zip(scaled, requests, strict=True))
        return scaled, (
            f"Scaled lengths by {factor:.3g} to fit {limit}, "
            f"which changed {changed:,} of {len(requests):,} requests."
        )
    if policy == "drop" and over < len(requests):
        kept = keep(pair for pair in enumerate(requests) if pair[1].total_tokens <= context)
        return from_zero(kept), f"Dropped {count} that exceed {limit}."
    policies = ["clip", "scale"] if not any(map(_is_fixed, requests)) else []
    policies += ["drop"] if over < len(requests) else []
    advice = " or ".join(f"overflow={each}" for each in policies)
    advice = advice and f", or add {advice} to the workload (in bench, --overflow)"
    raise WorkloadError(
        f"{count} exceed {limit}; the longest needs {longest:,}. Ask for less{advice}."
    )


def _is_fixed(request: Request) -> bool:
    """Say whether a request can be sent only as it is."""
    return bool(request.inputs or (request.body and request.body.verbatim))


def keep(numbered: Iterable[tuple[int | None, Request]]) -> list[Request]:
    """Collect the chosen requests, and turn the keys in `after` into indexes of the result.

    A turn whose predecessor was left out waits for nothing. In a named session, it instead waits
    for the turn that now comes before it.
    """
    places: dict[int | None, int] = {}
    latest: dict[tuple[int, int], int] = {}
    kept: list[Request] = []
    for key, request in numbered:
        if request.session is None:
            after = places.get(request.after)
        else:
            after = latest.get((request.lap, request.session))
            latest[request.lap, request.session] = len(kept)
        if key is not None:
            places[key] = len(kept)
        think_ms = 0 if after is None else request.think_ms
        kept.append(replace(request, after=after, think_ms=think_ms))
    return kept


def from_zero(requests: list[Request]) -> list[Request]:
    """Shift arrivals to start at 0, so that a replay does not wait for dropped requests."""
    if not (first_s := requests[0].arrival_s):
        return requests
    return [replace(each, arrival_s=round((each.arrival_s or 0) - first_s, 6)) for each in requests]


def scale(request: Request, factor: float, counter: TokenCounter) -> Request:
    """Multiply both lengths. Blocks scale in proportion, so shared prefixes stay shared."""
    output_tokens = max(1, round(request.output_tokens * factor))
    input_tokens = max(1, round(request.input_tokens * factor))
    ends = [round(end * factor) for end in accumulate(request.block_tokens)]
    return _reshape(request, input_tokens, output_tokens, ends, counter)


def _clip(request: Request, context: int, counter: TokenCounter) -> Request:
    """Cut the end off the prompt, and off the output only where it would take over half."""
    if request.total_tokens <= context:
        return request
    input_tokens = min(request.input_tokens, max(context - request.output_tokens, context // 2))
    ends = [min(end, input_tokens) for end in accumulate(request.block_tokens)]
    return _reshape(request, input_tokens, context - input_tokens, ends, counter)


def _reshape(
    request: Request,
    input_tokens: int,
    output_tokens: int,
    block_ends: list[int],
    counter: TokenCounter,
) -> Request:
    if _is_fixed(request):
        raise WorkloadError(
            "Verbatim bodies and batches of inputs cannot be scaled or clipped. To leave out those "
            "that are too long, use overflow=drop."
        )
    if request.own_text is not None:
        return replace(counter.shorten(request, input_tokens), output_tokens=output_tokens)
    sizes = [end - start for start, end in pairwise([0, *block_ends])]
    return replace(
        request,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        blocks=tuple(block for block, size in zip(request.blocks, sizes, strict=True) if size),
        block_tokens=tuple(size for size in sizes if size),
    )
