"""Draws requests from all of a workload, since a trace's first rows may be unlike the rest."""

import random

from msgspec.structs import replace

from workloads.fitting import keep
from workloads.sessions import sessions_of
from workloads.workload import Workload


def sample(workload: Workload, count: int, seed: int = 0) -> Workload:
    """Draw `count` requests at random, without timestamps. None repeats until all have been used.

    Sessions are drawn whole. Requests that follow each other or share prefixes keep their order.
    """
    size, rng = len(workload.requests), random.Random(seed)
    has_sessions = workload.conversations < size
    indexes: list[int] = []
    for start in range(0, count, size):
        wanted = min(count - start, size)
        if has_sessions:
            sessions = sessions_of(workload.requests)
            rng.shuffle(sessions)
            drawn = [index for session in sessions for index in session][:wanted]
        else:
            drawn = rng.sample(range(size), wanted)
        if has_sessions or workload.reusable_tokens:
            drawn.sort()
        indexes += (start + index for index in drawn)
    requests = keep((index, replace(workload.at(index), arrival_s=None)) for index in indexes)
    return replace(workload, requests=tuple(requests))
