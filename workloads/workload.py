"""Defines a built workload: the requests that every engine is sent, in order."""

import hashlib
from functools import cached_property
from itertools import groupby

import msgspec
from msgspec.structs import replace

from workloads.request import Request
from workloads.reuse import PrefixCache


class Workload(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    name: str
    description: str = ""
    requests: tuple[Request, ...]  # Never empty. Arrivals, where there are any, rise from 0.
    temperature: float | None = 0.0  # None: each logged body keeps its own.
    ignore_eos: bool = True
    notes: tuple[str, ...] = ()  # What was left out, changed or estimated.

    def at(self, index: int) -> Request:
        """Return the request at an index. Past the end, start over with fresh prefixes."""
        lap, place = divmod(index, len(self.requests))
        request = self.requests[place]
        if lap == 0:
            return request
        arrival_s, after = request.arrival_s, request.after
        return replace(
            request,
            lap=request.lap + lap * (self.requests[-1].lap + 1),
            arrival_s=None if arrival_s is None else arrival_s + lap * self._lap_s,
            after=None if after is None else after + lap * len(self.requests),
        )

    def take(self, count: int) -> "Workload":
        """Take the first `count` requests, and start over if there are fewer."""
        return replace(self, requests=tuple(map(self.at, range(count))))

    @cached_property
    def hash(self) -> str:
        """A hash of the requests and sampling settings, whatever file they were read from."""
        temperature = None if self.temperature is None else float(self.temperature)
        digest = hashlib.sha256(msgspec.json.encode((temperature, self.ignore_eos)))
        for request in self.requests:
            digest.update(msgspec.json.encode(request))
        return digest.hexdigest()[:16]

    @cached_property
    def input_tokens(self) -> int:
        return sum(request.input_tokens for request in self.requests)

    @cached_property
    def output_tokens(self) -> int:
        return sum(request.output_tokens for request in self.requests)

    @cached_property
    def longest_context(self) -> int:
        return max(request.total_tokens for request in self.requests)

    @cached_property
    def reusable(self) -> tuple[int, ...]:
        """Each request's prompt tokens that an unlimited prefix cache would not compute again."""
        return tuple(map(PrefixCache().admit, self.requests))

    @cached_property
    def reusable_tokens(self) -> int:
        return sum(self.reusable)

    @property
    def reuse_share(self) -> float:
        return self.reusable_tokens / self.input_tokens

    @property
    def duration_s(self) -> float | None:
        """The time from the first arrival to the last, or None without timestamps."""
        return self.requests[-1].arrival_s

    def can_replay(self, duration_s: float | None) -> bool:
        """Say whether a replay works. Sessions without timestamps do, but not for a set time."""
        if self.duration_s is not None:
            return True
        return duration_s is None and any(each.session is not None for each in self.requests)

    @cached_property
    def has_bodies(self) -> bool:
        return any(request.body for request in self.requests)

    @cached_property
    def is_verbatim(self) -> bool:
        return any(request.body and request.body.verbatim for request in self.requests)

    @cached_property
    def embeds(self) -> bool:
        return all(request.inputs for request in self.requests)

    @cached_property
    def has_own_text(self) -> bool:
        """Whether it holds the user's text. If so, a rerun needs a cache salt or a cache reset."""
        return any(each.text is not None or each.messages or each.body for each in self.requests)

    @cached_property
    def conversations(self) -> int:
        """The number of requests that follow no other, which is the most streams a lap fills."""
        return sum(request.after is None for request in self.requests)

    @cached_property
    def side_by_side(self) -> int:
        """The most requests that one session has in flight."""
        agents = (request.agent for request in self.requests)
        return max(len(set(together)) for _, together in groupby(agents, key=bool))

    @property
    def _lap_s(self) -> float:
        """The duration plus one mean gap, so that starting over keeps the arrival rate."""
        count = len(self.requests)
        return self.duration_s * count / (count - 1) if self.duration_s else 1.0
