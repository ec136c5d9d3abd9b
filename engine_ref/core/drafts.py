"""Decides which decodes of a step get draft tokens, and how many.

The drafts' values are made and checked on the device. Until a step's result arrives, the host
counts none of its drafts as accepted, and keeps blocks ready in case all of them are.
"""

from engine_ref.config import EngineConfig
from engine_ref.core.batch import RunningBatch
from engine_ref.core.payoff import Load, Payoff
from engine_ref.core.plan import Capacity, Chunk, Plan, Result
from engine_ref.core.sequence import Sequence

HORIZON = 256  # Tokens. A sequence is not trusted to run longer, whatever its `max_tokens`.


class DraftPlanner:
    def __init__(self, batch: RunningBatch, config: EngineConfig, capacity: Capacity) -> None:
        self._kv, self._stats = batch.kv, batch.stats
        self._max_drafts, self._max_draws = capacity.max_drafts, capacity.max_draws
        self._token_budget = capacity.token_budget
        self._has_draft_model = config.speculative == "draft"
        self._is_pinned = config.accept_length is not None
        self._payoff = None
        if capacity.step_cost:
            # With fewer drafts than all, a pinned length would not be reached.
            counts = range(self._max_drafts if self._is_pinned else 1, self._max_drafts + 1)
            self._payoff = Payoff(capacity.step_cost, capacity.draft_cost, counts)

    def add_drafts(self, plan: Plan, decodes: list[Sequence]) -> None:
        """Give drafts the room that the plan's decodes and chunks have left."""
        tokens_left = self._token_budget - sum(chunk.count for chunk in plan.chunks)
        room = min(tokens_left, self._max_draws - len(plan.chunks)) - len(decodes)
        count, chosen = self._choose(plan, decodes, room)
        slack, drafts = [seq.slack for seq in decodes], [0] * len(decodes)
        for index in chosen:
            seq, position = decodes[index], plan.decode_positions[index]
            drafts[index] = self._grant(plan, seq, position, min(count, room))
            room -= drafts[index]
        if any(drafts) or any(slack):
            plan.drafts.extend(drafts)
            plan.slack.extend(slack)

    def observe(self, plan: Plan, result: Result) -> None:
        """Count what a finished step accepted."""
        self._stats.spec_decode_num_drafts += len(plan.drafts) - plan.drafts.count(0)
        self._stats.spec_decode_num_draft_tokens += sum(plan.drafts)
        self._stats.spec_decode_num_accepted_tokens += sum(result.accepted)
        if self._payoff:
            self._payoff.acceptance.observe(plan.drafts, result.accepted)

    def _choose(self, plan: Plan, decodes: list[Sequence], room: int) -> tuple[int, list[int]]:
        """Give the number of drafts, and the indices of the decodes that are to have them."""
        able = [index for index, seq in enumerate(decodes) if seq.takes_drafts]
        if self._is_pinned:  # A draft that is accepted unchecked would break a grammar.
            able = [index for index in able if not decodes[index].matcher]
        if not able or not (payoff := self._payoff):
            return self._max_drafts, able
        pool, positions = self._kv.pool, sum(plan.decode_positions)
        load = Load(len(decodes), positions, positions * (pool.size - pool.free) / pool.references)
        count, saving_ms = payoff.best(load, len(able), room)
        if count and self._has_draft_model:
            worth = [index for index in able if self._repays(decodes[index], payoff, saving_ms)]
            if worth and (count := payoff.best(load, len(worth), room)[0]):
                return count, worth
        elif count:
            return count, able
        # Rows take turns at probing, but slowly, since a draft model has to catch up with each.
        index = able[self._stats.steps // (HORIZON if self._has_draft_model else 1) % len(able)]
        count = payoff.probe(load, self._unseen(decodes[index]))
        return count, [index] if count else []

    def _repays(self, seq: Sequence, payoff: Payoff, saving_ms: float) -> bool:
        """Tell whether the rest of a sequence would repay the draft model's catching up."""
        return payoff.catch_up_ms(self._unseen(seq)) <= saving_ms * min(seq.tokens_left, HORIZON)

    def _grant(self, plan: Plan, seq: Sequence, position: int, count: int) -> int:
        """Give a decode up to `count` drafts. Drafts take only free blocks, and preempt nobody."""
        farthest = position + seq.slack
        count = min(count, seq.max_length - 2 - farthest)
        if count <= 0 or not self._kv.extend(seq, farthest + count):
            return 0
        if seq.sent_blocks < len(seq.blocks):
            plan.updates.append(seq.take_update(speculates=True))
        if self._has_draft_model and not self._catch_up(plan, seq, position):
            return 0
        seq.slack += count
        return count

    def _unseen(self, seq: Sequence) -> int:
        """Count the tokens that the draft model must read before it can draft for this decode.

        It skips the blocks that it has filled for other sequences. Its first pass takes the last
        two tokens, so those are not counted.
        """
        if not self._has_draft_model:
            return 0
        drafted, size, end = self._kv.pool.drafted, self._kv.block_size, seq.computed - 2
        while seq.draft_computed < end and seq.blocks[seq.draft_computed // size] in drafted:
            seq.draft_computed = min(end, (seq.draft_computed // size + 1) * size)
        return max(0, end - seq.draft_computed)

    def _catch_up(self, plan: Plan, seq: Sequence, position: int) -> bool:
        """Let the draft model read what it has missed. Tell whether it can draft in this step."""
        if unseen := self._unseen(seq):
            count = min(unseen, self._token_budget - sum(chunk.count for chunk in plan.catch_up))
            if seq.slack or not count:  # A chunk needs exact positions.
                return False
            plan.catch_up.append(Chunk(seq.row, seq.draft_computed, count, False))
            seq.draft_computed += count
            self._kv.pool.drafted.update(seq.blocks[: seq.draft_computed // self._kv.block_size])
            if count < unseen:
                return False
        seq.draft_computed = position
        return True
