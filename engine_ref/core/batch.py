"""Moves sequences into and out of the running batch, with their rows and blocks."""

from bisect import insort

from engine_ref.core.kv import PagedKV
from engine_ref.core.messages import Stats
from engine_ref.core.policy import Policy, by_rank
from engine_ref.core.sequence import Sequence, Status


class RunningBatch:
    """A running sequence holds one of the executor's rows, and blocks for its known tokens."""

    def __init__(self, kv: PagedKV, policy: Policy, max_num_seqs: int, stats: Stats) -> None:
        self.kv = kv
        self.policy = policy
        self.stats = stats
        self.running: list[Sequence] = []  # By rank.
        self._max_num_seqs = max_num_seqs
        self._free_rows = list(reversed(range(max_num_seqs)))
        # This is true from a preemption until a sequence ends. Admitting then would preempt again.
        self._crowded = False

    def admit(self, seq: Sequence) -> bool:
        """Move a waiting sequence into the batch, if it fits, with rows for its forks."""
        if self._crowded and self.running:
            return False
        if not self.has_rows_for(seq) or not self.kv.admit(seq):
            return False
        self._crowded = False
        self.policy.withdraw(seq)
        if seq.cached_tokens is None:
            seq.cached_tokens = seq.computed
            seq.queued_s = self.policy.clock() - seq.arrived_s
            self.stats.prompt_tokens += seq.prompt_len
            self.stats.cached_tokens += seq.computed
        self._seat(seq)
        return True

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Start the child on the parent's blocks. Where it cannot, it waits and recomputes."""
        child.cached_tokens, child.arrived_s = parent.cached_tokens, parent.arrived_s
        child.queued_s = parent.queued_s
        self.policy.rank(child, parent)
        if parent.status is Status.RUNNING and self.kv.can_share and self._free_rows:
            self.kv.fork(parent, child, computed=child.length - 1)
            self._seat(child)
            self.stats.forks += 1
        else:
            self.policy.push(child)

    def start_forks(self, parent: Sequence) -> None:
        forks, parent.forks = parent.forks, []
        for child in forks:
            if child.status is not Status.FINISHED:
                self.fork(parent, child)

    def preempt_last(self) -> Sequence:
        """Free the worst-ranked sequence's blocks. It recomputes them when it is admitted again."""
        seq = self.running[-1]
        self.displace(seq)
        self._crowded = True
        return seq

    def displace(self, seq: Sequence) -> None:
        """Send a sequence back to the queue, so that another can have its room."""
        self._unseat(seq, Status.WAITING)
        self._crowded = False
        self.stats.preemptions += 1
        if not seq.parked:
            self.policy.push(seq)

    def finish(self, seq: Sequence) -> None:
        """End a sequence, whether it completed or was aborted. A second call does nothing."""
        if seq.status is Status.RUNNING:
            self._unseat(seq, Status.FINISHED)
            self._crowded = False
        elif seq.status is Status.WAITING:
            self.policy.withdraw(seq)
        seq.status = Status.FINISHED
        self.start_forks(seq)

    def check(self) -> None:
        self.kv.pool.check(seq.blocks for seq in self.running)
        rows = [seq.row for seq in self.running] + self._free_rows
        assert sorted(rows) == list(range(self._max_num_seqs))
        assert all(seq.status is Status.RUNNING for seq in self.running)
        assert all(seq.computed <= len(seq.blocks) * self.kv.block_size for seq in self.running)

    def has_room_for(self, seq: Sequence) -> bool:
        """Tell whether `admit` would take a sequence, even without the prefix cache."""
        has_blocks = not self._crowded and self.kv.blocks_for(seq) <= self.kv.pool.free
        return has_blocks and self.has_rows_for(seq)

    def has_rows_for(self, seq: Sequence) -> bool:
        if not self._free_rows:
            return False
        return sum(map(rows_for, (seq, *self.running))) <= self._max_num_seqs

    def _seat(self, seq: Sequence) -> None:
        seq.status, seq.row = Status.RUNNING, self._free_rows.pop()
        insort(self.running, seq, key=by_rank)

    def _unseat(self, seq: Sequence, status: Status) -> None:
        self.running.remove(seq)
        self._free_rows.append(seq.row)
        self.kv.release(seq)
        seq.leave_batch(status)


def rows_for(seq: Sequence) -> int:
    """Count the sequence's own row, and those of the forks or beams that will start from it."""
    if seq.is_beam and seq.length == seq.prompt_len:
        return seq.request.params.beam_width or 1
    return 1 + len(seq.forks)
