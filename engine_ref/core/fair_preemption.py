"""Keeps one tenant from shutting the others out of the batch, under the fair policy.

An order of admission is not enough for that: one call can hold every row, or every block, for
thousands of steps, and a call that needs them all can stop the queue for as long.
"""

from collections import Counter

from engine_ref.core.batch import RunningBatch, rows_for
from engine_ref.core.sequence import Sequence

NEARLY_DONE = 32  # Tokens. It is cheaper to wait for these than to recompute their sequence.
# A tenant gives way when it holds this many times what the other would. Near-equals never do, or
# they would displace each other for ever.
IMBALANCE = 2


def make_way(batch: RunningBatch) -> None:
    """If the head of the queue does not fit, displace others for it, or let a short one pass it."""
    heads = batch.policy.tenant_heads()
    if not heads or batch.has_room_for(heads[0]):
        return
    horizon = max((seq.tokens_left for seq in batch.running), default=0)
    if horizon <= NEARLY_DONE or _force_in(batch, heads[0]):
        return
    # Only a sequence that ends before the batch would empty may pass, so the head cannot starve.
    if short := [seq for seq in heads[1:] if seq.tokens_left < horizon]:
        _force_in(batch, min(short, key=lambda seq: (rows_for(seq), seq.tokens_left)))


def _force_in(batch: RunningBatch, seq: Sequence) -> bool:
    while not batch.admit(seq):
        if not (victim := _victim(batch, seq)):
            return False
        batch.displace(victim)
    return True


def _victim(batch: RunningBatch, waiting: Sequence) -> Sequence | None:
    """Choose the last sequence of the tenant that holds most of the scarce rows or blocks."""
    size = batch.kv.blocks_for if batch.has_rows_for(waiting) else rows_for
    held = Counter[str]()
    for seq in (waiting, *batch.running):
        held[seq.request.tenant] += size(seq)
    candidates = [
        seq
        for seq in reversed(batch.running)
        if held[seq.request.tenant] >= IMBALANCE * held[waiting.request.tenant]
        and seq.tokens_left > NEARLY_DONE
        and seq.computed > seq.preempted_at  # It must make progress between preemptions.
    ]
    return max(candidates, key=lambda seq: held[seq.request.tenant], default=None)
