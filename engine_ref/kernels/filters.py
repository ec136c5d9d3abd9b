"""Top-k, top-p and min-p for one row of logits, exactly and without a sort.

Each token has a rank, one integer that orders it as a stable sort would: by logit, then by id. A
filter is then a floor under the ranks. Min-p's follows from the highest logit, and top-k's is found
by bisection. Top-p's is never found: we draw a token, and if those above it already hold `top_p` of
the probability, we raise the floor over it and draw again. The noise stays the same, so the token
that is accepted is the one that would have won among the sorted survivors.
"""

import triton.language as tl

from engine_ref.kernels.launch import Pointer, jit
from engine_ref.kernels.noise import first_largest, gumbel

GROUP = tl.constexpr(128)  # Neighbouring tokens, which are read or skipped together.
AT_ONCE = tl.constexpr(64)  # Groups.
LOWEST_LOGIT = tl.constexpr(-3e38)  # Above a banned token's.


@jit
def draw_filtered(
    logits: Pointer,
    maxima: tl.tensor,  # Each group's highest logit.
    scratch: Pointer,
    key: tl.tensor,
    temperature: tl.tensor,
    filters: tl.tuple,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    top_k, top_p, min_p = filters
    highest = tl.max(maxima)
    least = tl.maximum(highest + temperature * tl.log(min_p), LOWEST_LOGIT)
    if top_k > 0:
        least = _reached_by(top_k, maxima, least, highest)
    wanted = (maxima >= least).to(tl.int32)
    tl.store(scratch + tl.cumsum(wanted, 0) - 1, tl.arange(0, maxima.shape[0]), wanted > 0)
    tl.debug_barrier()
    row = (logits, scratch, tl.sum(wanted))

    floor = _rank(least, VOCAB - 1)
    if top_k > 0:
        floor = _top_k_floor(row, least, highest, top_k, VOCAB)
    token, total = _draw(row, floor, key, highest, temperature, VOCAB)
    rejected = top_p < 1
    while rejected:
        floor = _rank(tl.load(logits + token).to(tl.float32), token) + 1
        above = _odds_from(row, floor, highest, temperature, VOCAB)
        rejected = (above > 0) & (above >= top_p * total)
        if rejected:
            token = _draw(row, floor, key, highest, temperature, VOCAB)[0]
    return token


@jit
def _rank(logit: tl.tensor, token: tl.tensor) -> tl.tensor:
    """A float's bits order it as an integer once its sign is applied. -0 equals 0."""
    bits = logit.to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    return (ordered.to(tl.int64) << 24) - token


@jit
def _read(row: tl.tuple, first: int, VOCAB: tl.constexpr) -> tl.tuple:
    """The next wanted groups: their tokens' ids, logits and ranks."""
    logits, groups, count = row
    places = first + tl.arange(0, AT_ONCE)
    group = tl.load(groups + places, places < count, VOCAB // GROUP + 1)
    ids = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = tl.load(logits + ids, ids < VOCAB, float("-inf")).to(tl.float32)
    return ids, values, _rank(values, ids)


@jit
def _reached_by(count: tl.tensor, maxima: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """A level from `low` up that `count` groups reach. No top-`count` token can lie below it."""
    lowest = tl.min(tl.where(maxima >= low, maxima, high))
    for _ in range(8):
        middle = (lowest + high) / 2
        if tl.sum((maxima >= middle).to(tl.int32)) >= count:
            low, lowest = middle, middle
        else:
            high = middle
    return low


@jit
def _top_k_floor(
    row: tl.tuple, low: tl.tensor, high: tl.tensor, top_k: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """Find the k-th rank among the logits from `low` to `high`, or the last if there are fewer.

    Bisection finds the k-th logit, with both ends jumping to logits that really occur.
    """
    higher = 0  # Tokens above `high`.
    while low < high:
        middle = low / 2 + high / 2
        count, above, below = _split_at(row, tl.where(middle > low, middle, high), VOCAB)
        low = tl.where(count >= top_k, above, low)
        high = tl.where(count > top_k, high, below)
        higher = tl.where(count > top_k, higher, count)
    last = VOCAB - 1
    if low == high:
        last = _last_tie(row, low, top_k - higher, VOCAB)
    return _rank(low, last)


@jit
def _split_at(row: tl.tuple, level: tl.tensor, VOCAB: tl.constexpr) -> tl.tuple:
    """Count the logits from `level` up, and give the nearest logit on each side of it."""
    counts = tl.zeros([AT_ONCE, GROUP], tl.int32)
    above = tl.full([AT_ONCE, GROUP], float("inf"), tl.float32)
    below = -above
    for first in range(0, row[2], AT_ONCE):
        values = _read(row, first, VOCAB)[1]
        counts += values >= level
        above = tl.where(values >= level, tl.minimum(above, values), above)
        below = tl.where(values >= level, below, tl.maximum(below, values))
    return tl.sum(counts), tl.min(above), tl.max(below)


@jit
def _last_tie(row: tl.tuple, logit: tl.tensor, room: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Give the highest id that stays, when only the first `room` tokens of this logit do."""
    last, first = VOCAB - 1, 0
    while (first < row[2]) & (room > 0):
        ids, values, _ = _read(row, first, VOCAB)
        ties = (values == logit).to(tl.int32)
        count = tl.sum(ties)
        if count >= room:
            places = tl.reshape(tl.cumsum(tl.ravel(ties), 0), [AT_ONCE, GROUP])
            last = tl.min(tl.where(places >= room, ids, VOCAB - 1))
        first, room = first + AT_ONCE, room - count
    return last


@jit
def _draw(
    row: tl.tuple,
    floor: tl.tensor,
    key: tl.tensor,
    highest: tl.tensor,
    temperature: tl.tensor,
    VOCAB: tl.constexpr,
) -> tl.tuple:
    """The winner among the tokens from `floor` up, and the sum of their odds."""
    best = tl.full([AT_ONCE, GROUP], float("-inf"), tl.float32)
    winners, odds = tl.zeros([AT_ONCE, GROUP], tl.int32), tl.zeros([AT_ONCE, GROUP], tl.float32)
    for first in range(0, row[2], AT_ONCE):
        ids, values, ranks = _read(row, first, VOCAB)
        values = tl.where(ranks >= floor, values, float("-inf"))
        scores = values + temperature * gumbel(ids, key)
        winners, best = tl.where(scores > best, ids, winners), tl.maximum(scores, best)
        odds += _odds(values, highest, temperature)
    return first_largest(best, winners, VOCAB)[1], tl.sum(odds)


@jit
def _odds_from(
    row: tl.tuple, floor: tl.tensor, highest: tl.tensor, temperature: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    odds = tl.zeros([AT_ONCE, GROUP], tl.float32)
    for first in range(0, row[2], AT_ONCE):
        _, values, ranks = _read(row, first, VOCAB)
        odds += tl.where(ranks >= floor, _odds(values, highest, temperature), 0.0)
    return tl.sum(odds)


@jit
def _odds(values: tl.tensor, highest: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """Against the likeliest token."""
    return tl.exp2((values - highest) * (1.4426950408889634 / tl.maximum(temperature, 1e-6)))
