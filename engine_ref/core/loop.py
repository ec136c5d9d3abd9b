"""The engine's main loop plans a step, hands it to the executor and collects an earlier one."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from engine_ref.config import EngineConfig
from engine_ref.core.batch import RunningBatch
from engine_ref.core.constrained import advance_grammars, list_constrained
from engine_ref.core.grammars import Grammars
from engine_ref.core.kv import ContiguousKV, PagedKV
from engine_ref.core.messages import Limits, Output, Request, Stats
from engine_ref.core.pipeline import PipelineScheduler
from engine_ref.core.plan import Capacity, Executor, Masks, Paused, Pending
from engine_ref.core.policy import POLICIES, Clock
from engine_ref.core.requests import Requests
from engine_ref.core.scheduler import Scheduler, Step

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Engine:
    def __init__(
        self, config: EngineConfig, executor: Executor, capacity: Capacity, clock: Clock
    ) -> None:
        self.info = capacity.info
        self.limits = Limits(capacity.vocab_size, capacity.max_model_len, capacity.max_num_seqs)
        self.grammars = Grammars(config.model, capacity.vocab_size, capacity.eos_ids)
        self._executor = executor
        self._is_pipeline = capacity.stages > 1
        self._depth = capacity.depth
        self._in_flight: deque[tuple[Step, Pending]] = deque()
        self._paused: tuple[Step, Paused] | None = None  # The newest step, while it needs masks.
        self._masks: Callable[[], Masks] | None = None  # Waits for them, once they are begun.

        policy = POLICIES[config.policy](clock, config.aging)
        self._batch = RunningBatch(_kv(config, capacity), policy, capacity.max_num_seqs, Stats())
        self._requests = Requests(self._batch, self.limits, capacity.eos_ids, config.seed)
        scheduler = PipelineScheduler if self._is_pipeline else Scheduler
        self._scheduler = scheduler(self._batch, config, capacity)

    def step(self) -> list[Output]:
        """Submit as many steps as there is room for, and give the outputs of the oldest.

        With a depth of 2, the device runs one step while the host plans the next.
        """
        while self._has_room and (step := self._scheduler.schedule()):
            self._resume()
            if step.plan.constrained:
                self._paused = step, self._executor.submit_paused(step.plan)
                self._start_masks()
            else:
                self._in_flight.append((step, self._executor.submit(step.plan)))
        self._resume()
        if not self._in_flight:
            return []
        step, pending = self._in_flight.popleft()
        result = pending()
        advance_grammars(step, result)
        self._start_masks()
        if self._scheduler.drafts:
            self._scheduler.drafts.observe(step.plan, result)
        return self._requests.commit(step, result)

    def _start_masks(self) -> None:
        """Start on the paused step's masks, once the host knows every token that comes before it.

        They are computed while the device runs that step's forward pass and the host plans the
        next. A pipeline plans only sequences whose tokens are known, so it need not wait.
        """
        if self._paused and (self._is_pipeline or not self._in_flight):
            step, paused = self._paused
            sequences = list_constrained(step, paused.drafts())
            self._masks = self.grammars.start_masks(sequences, paused.buffer)

    def _resume(self) -> None:
        """Let the paused step sample, if its masks have been begun."""
        if self._paused and self._masks:
            step, paused = self._paused
            self._in_flight.append((step, paused.resume(self._masks())))
            self._paused = self._masks = None

    @property
    def _has_room(self) -> bool:
        if self._paused and not self._masks:
            return False
        return len(self._in_flight) + bool(self._paused) < self._depth

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._in_flight or self._paused)

    def add(self, request: Request, matcher: "LLMatcher | None" = None) -> None:
        """Queue a request. Its grammar is compiled here, unless the caller brings the matcher."""
        if request.grammar and not matcher:
            matcher = self.grammars.matcher(request.grammar)
        self._requests.add(request, matcher)

    def abort(self, request_id: int, index: int | None = None) -> None:
        """End a request, or one of its completions. One that has already ended is left alone."""
        self._requests.abort(request_id, index)

    def reset_prefix_cache(self) -> None:
        self._batch.kv.pool.forget_all()

    def stats(self) -> Stats:
        pool = self._batch.kv.pool
        return replace(
            self._batch.stats,
            running=len(self._batch.running),
            waiting=self._requests.waiting,
            blocks_total=pool.size,
            blocks_used=pool.size - pool.free,
        )

    def check(self) -> None:
        """Assert that every block and row is accounted for."""
        self._batch.check()

    def probe(self) -> None:
        """Raise if a part of the engine died while it was idle. In one process, none can."""

    def close(self) -> None:
        self._executor.close()


def _kv(config: EngineConfig, capacity: Capacity) -> PagedKV:
    if config.kv == "paged":
        return PagedKV(capacity.num_blocks, config.block_size, config.prefix_cache)
    fixed_length = capacity.max_model_len if config.kv == "contiguous-context" else None
    return ContiguousKV(capacity.num_blocks, config.block_size, fixed_length)
