"""Decides what each step computes, under a budget of tokens and one of time.

It never needs the value of a token in flight, so it can plan the next step while the device
still runs this one.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from engine_ref.config import EngineConfig
from engine_ref.core.batch import RunningBatch
from engine_ref.core.drafts import DraftPlanner
from engine_ref.core.fair_preemption import make_way
from engine_ref.core.plan import Capacity, Chunk, Plan
from engine_ref.core.sequence import Sequence
from engine_ref.core.stall import StallBudget


class Step(NamedTuple):
    """A plan with the sequences that its results belong to, each with its epoch when planned."""

    plan: Plan
    sampled: list[tuple[Sequence, int]]  # In the order of the result's tokens.
    chunked: list[tuple[Sequence, int]]  # In the order of the plan's chunks.


class Scheduler:
    def __init__(self, batch: RunningBatch, config: EngineConfig, capacity: Capacity) -> None:
        self.batch = batch
        self.token_budget, self.prompt_cost = capacity.token_budget, capacity.prompt_cost
        self.chunked_prefill = config.chunked_prefill
        self.max_stall_ms = config.max_stall_ms if config.chunked_prefill else 0
        self.static = config.batching == "static"
        self.drafts = DraftPlanner(batch, config, capacity) if capacity.max_drafts else None
        self._filling = False  # A static batch takes in prompts until it is full, then decodes.

    def schedule(self) -> Step | None:
        if not self.batch.running:
            self._filling = self.static
        elif not self.static:
            make_way(self.batch)
        step = Step(Plan([], [], [], [], []), [], [])
        behind = self._plan_decodes(step)
        self._plan_chunks(step, behind)
        if self.drafts:
            decodes = step.sampled[: len(step.plan.decode_rows)]
            self.drafts.add_drafts(step.plan, [seq for seq, _ in decodes])
        if step.sampled or step.chunked:
            self._count(step.plan)
            return step
        # Parked beams must not hold the room that the rest of their search is waiting for.
        if self.batch.running and all(seq.parked for seq in self.batch.running):
            self.batch.preempt_last()
        return None

    def _plan_decodes(self, step: Step) -> deque[Sequence]:
        """Plan one token for each sequence that has caught up, and give those that have not."""
        plan, behind = step.plan, deque[Sequence]()
        for seq in self._due(plan):  # Preemption shortens the list from its unvisited end.
            position, length = seq.computed, seq.length
            if position == length or length + seq.slack >= seq.max_length:
                continue  # It is a beam between steps, or its last token may be in flight.
            decodes = position + 1 == length > seq.prompt_len
            if decodes and self._filling:
                continue
            if not self._make_room(seq, plan):
                break
            if not decodes:
                behind.append(seq)
                continue
            if seq.sent_blocks < len(seq.blocks) or seq.sent_tokens < length:
                plan.updates.append(seq.take_update(self.drafts is not None))
            plan.decode_rows.append(seq.row)
            plan.decode_positions.append(position)
            seq.computed = length
            self._expect_token(step, seq)
        return behind

    def _due(self, plan: Plan) -> Iterable[Sequence]:
        """Give the sequences that may take part in this step, best rank first."""
        return self.batch.running

    def _make_room(self, seq: Sequence, plan: Plan) -> bool:
        """Preempt until the sequence has a block for each position at which it may be."""
        kv, farthest = self.batch.kv, seq.computed + seq.slack
        while not kv.reserve(seq, plan.copies) or (seq.slack and not kv.extend(seq, farthest)):
            if self.batch.preempt_last() is seq:
                return False
        return True

    def _plan_chunks(self, step: Step, behind: deque[Sequence]) -> None:
        """Spend the rest of the budget on prompts, begun or waiting, in the policy's order."""
        behind = deque(sorted(behind, key=self.batch.policy.turn))
        streams, prompts = len(step.sampled), len(behind) + self.batch.policy.queued()
        budget = self.token_budget - streams
        stall = StallBudget(self.prompt_cost, self.max_stall_ms, streams, prompts)
        while budget and not stall.is_spent and (seq := self._next_prompt(behind)):
            remaining = seq.length - seq.computed
            if remaining > budget and not self.chunked_prefill:
                return
            count = stall.take(seq.computed, min(remaining, budget))
            self._plan_chunk(step, seq, count)
            budget -= count
        if budget:
            self._filling = False

    def _next_prompt(self, behind: deque[Sequence]) -> Sequence | None:
        is_open = self._filling or not self.static
        policy = self.batch.policy
        waiting = policy.peek() if is_open else None
        is_next = waiting and (not behind or policy.turn(waiting) < policy.turn(behind[0]))
        if waiting and is_next and self.batch.admit(waiting):
            return waiting
        return behind.popleft() if behind else None

    def _plan_chunk(self, step: Step, seq: Sequence, count: int) -> None:
        samples = seq.computed + count == seq.length
        step.plan.updates.append(seq.take_update(self.drafts is not None))
        step.plan.chunks.append(Chunk(seq.row, seq.computed, count, samples))
        step.chunked.append((seq, seq.epoch))
        seq.computed += count
        self.batch.kv.publish(seq)
        self.batch.policy.prefilled(seq, count)
        if samples:
            self._expect_token(step, seq)
            self.batch.start_forks(seq)

    def _expect_token(self, step: Step, seq: Sequence) -> None:
        if seq.matcher:
            step.plan.constrained.append(len(step.sampled))
        step.sampled.append((seq, seq.epoch))
        if not seq.is_beam:  # A beam's next token is chosen on the host, so it has to wait.
            seq.length += 1

    def _count(self, plan: Plan) -> None:
        stats, kv = self.batch.stats, self.batch.kv
        stats.steps += 1
        stats.batch_sum += len(plan.decode_rows) + len(plan.chunks)
        stats.computed_tokens += plan.decode_tokens + sum(chunk.count for chunk in plan.chunks)
        stats.block_copies += len(plan.copies)
        stats.kv_tokens_sum += sum([seq.computed for seq in self.batch.running])
        stats.kv_mapped_sum += kv.pool.references * kv.block_size
        stats.kv_reserved_sum += (kv.pool.size - kv.pool.free) * kv.block_size
