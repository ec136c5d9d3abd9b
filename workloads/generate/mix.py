"""Reads mixes of weighted request classes from TOML, and generates their requests."""

import math
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from tokendyno_errors import WorkloadError, suggest
from workloads.generate.lengths import MAX_TOKENS, Lengths, parse_lengths
from workloads.request import Request
from workloads.text import read_toml

MAX_REQUESTS = 1_000_000
# Multiples of an irrational number fill the unit interval evenly from the very first few, and
# those of these three do so independently.
_INPUT_STRIDE = math.sqrt(2) - 1
_OUTPUT_STRIDE = (math.sqrt(5) - 1) / 2
_THINK_STRIDE = math.sqrt(3) - 1
_CLASSES = re.compile(r"^\s*\[\[\s*classes\s*\]\]", re.MULTILINE)
_UNKNOWN_KEY = re.compile(r"unknown field `(.*?)`(?: - at `(.*)`)?", re.DOTALL)


class RequestClass(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str = ""
    weight: Annotated[float, Meta(gt=0, le=1e12)] = 1.0  # Its share of the requests.
    input_len: int | str | Lengths  # What each turn adds to the prefix and the history.
    output_len: int | str | Lengths
    tenants: tuple[str, ...] = ()  # They take turns.
    priority: int | None = None
    prefix_len: Annotated[int, Meta(ge=0, le=MAX_TOKENS)] = 0
    prefixes: Annotated[int, Meta(ge=1)] = 1  # How many different ones there are.
    turns: Annotated[int, Meta(ge=1, le=1000)] = 1
    think_ms: int | str | Lengths | None = None  # Before each turn but a conversation's first.
    subagents: Annotated[int, Meta(ge=0, le=64)] = 0  # Each with a conversation of its own.


class Mix(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    description: str = ""
    requests: Annotated[int, Meta(ge=1, le=MAX_REQUESTS)] = 256
    # The requests per second of the traffic that it stands for. It does not set a run's load.
    rate: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    ignore_eos: bool = True
    images: int | str | None = None  # Pictures in each request.
    image_size: int | str = "512x512"
    natural_text: bool = False  # In place of random words.
    classes: Annotated[tuple[RequestClass, ...], Meta(min_length=1)]

    def __post_init__(self) -> None:
        if self.natural_text and any(each.prefix_len or each.turns > 1 for each in self.classes):
            raise ValueError("natural_text has no shared prefixes and no turns")

    def size(self, sessions: int | None) -> int:
        """Return the mix's number of requests, or enough of them to make `sessions` sessions."""
        longest = max(each.turns * (1 + each.subagents) for each in self.classes)
        return min(sessions * longest, MAX_REQUESTS) if sessions else self.requests


def generate(mix: Mix, count: int, seed: int) -> list[Request]:
    """Generate `count` requests. Classes interleave evenly, and a conversation stays together."""
    rng = random.Random(seed)
    placed: list[tuple[float, list[Request]]] = []
    shares = _apportion([each.weight for each in mix.classes], count)
    for number, (request_class, share) in enumerate(zip(mix.classes, shares, strict=True)):
        first_block = number * 2 * MAX_REQUESTS
        conversations = list(_conversations(request_class, share, first_block, rng))
        if request_class.subagents:
            conversations = list(_delegating(conversations, request_class.subagents, first_block))
        placed += [((i + 0.5) / len(conversations), turns) for i, turns in enumerate(conversations)]
    requests: list[Request] = []
    for _, turns in sorted(placed, key=lambda pair: pair[0]):
        requests.append(turns[0])
        for turn in turns[1:]:
            requests.append(replace(turn, after=len(requests) - 1))
    return requests


def output_lengths(lengths: int | str | Lengths, count: int, rng: random.Random) -> list[int]:
    return _spread(parse_lengths(lengths).strata(count), _OUTPUT_STRIDE, rng)


def _apportion(weights: list[float], count: int) -> list[int]:
    """Split `count` by largest remainder. Every class gets a request if there are enough."""
    quotas = [count * weight / sum(weights) for weight in weights]
    least = 1 if count >= len(weights) else 0
    shares = [max(least, int(quota)) for quota in quotas]
    places = range(len(weights))
    while sum(shares) < count:
        shares[max(places, key=lambda i: quotas[i] - shares[i])] += 1
    while sum(shares) > count:
        shares[max(places, key=lambda i: (shares[i] > least, shares[i] - quotas[i]))] -= 1
    return shares


def _conversations(
    kind: RequestClass, count: int, first_block: int, rng: random.Random
) -> Iterator[list[Request]]:
    if count == 0:
        return
    inputs = _spread(parse_lengths(kind.input_len).strata(count), _INPUT_STRIDE, rng)
    outputs = output_lengths(kind.output_len, count, rng)
    thinks_ms = [0] * count
    if kind.think_ms:
        thinks_ms = _spread(parse_lengths(kind.think_ms).strata(count), _THINK_STRIDE, rng)
    for number, start in enumerate(range(0, count, kind.turns)):
        # Neighbours share a prefix in fours, so that a few requests already show some reuse.
        prefix = (first_block + number // 4 % kind.prefixes, kind.prefix_len)
        turns, history = list[Request](), 0
        for index in range(start, min(start + kind.turns, count)):
            history += inputs[index]
            own = (first_block + MAX_REQUESTS + number, history if kind.turns > 1 else 0)
            turns.append(
                Request(
                    input_tokens=kind.prefix_len + history,
                    output_tokens=outputs[index],
                    tenant=kind.tenants[number % len(kind.tenants)] if kind.tenants else "",
                    request_class=kind.name,
                    priority=kind.priority,
                    think_ms=thinks_ms[index] if turns else 0,
                    blocks=tuple(block for block, size in (prefix, own) if size),
                    block_tokens=tuple(size for _, size in (prefix, own) if size),
                )
            )
            history += outputs[index]
        yield turns


def _delegating(
    conversations: list[list[Request]], subagents: int, first_session: int
) -> Iterator[list[Request]]:
    """Group conversations into sessions. Sub-agents start after the main agent's first turn."""
    for start in range(0, len(conversations), 1 + subagents):
        main, *others = (
            [replace(turn, session=first_session + start, agent=agent) for turn in turns]
            for agent, turns in enumerate(conversations[start : start + 1 + subagents])
        )
        yield [main[0], *(turn for turns in others for turn in turns), *main[1:]]


def _spread(lengths: list[int], stride: float, rng: random.Random) -> list[int]:
    """Reorder sorted lengths so that any stretch of them has both short and long ones."""
    start = rng.random()
    order = sorted(range(len(lengths)), key=lambda index: (start + index * stride) % 1)
    return [length for _, length in sorted(zip(order, lengths, strict=True))]


def looks_like_mix(path: Path, head: str) -> bool:
    return path.suffix.lower() == ".toml" or _CLASSES.search(head) is not None


def read_mix(path: Path) -> Mix:
    try:
        mix = msgspec.convert(read_toml(path), Mix, strict=False)
    except msgspec.ValidationError as error:
        raise WorkloadError(f"{path}: {_explain(str(error))}") from error
    for number, each in enumerate(mix.classes, start=1):
        try:
            parse_lengths(each.input_len)
            parse_lengths(each.output_len)
            parse_lengths(each.think_ms or 1)
        except WorkloadError as error:
            raise WorkloadError(f"{path}, class {number}: {error}") from error
    return mix


def _explain(problem: str) -> str:
    unknown = _UNKNOWN_KEY.search(problem)
    if unknown is None:
        return problem.replace("`$.", "`") + "."
    key, place = unknown.groups("")
    owner = Lengths if place.endswith(("_len", "_ms")) else RequestClass if place else Mix
    where = f" in {place.removeprefix('$.')}" if place else ""
    return f"a workload mix has no key {key!r}{where}. {suggest(key, owner.__struct_fields__)}"
