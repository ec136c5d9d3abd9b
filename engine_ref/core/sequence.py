"""A sequence is one stream of tokens, with the engine's progress on it."""

from enum import Enum, auto
from typing import TYPE_CHECKING

from engine_ref.core.messages import Request, Scores
from engine_ref.core.plan import RowUpdate, Sampling

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Status(Enum):
    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()


class Sequence:
    """A sequence has no prefill or decode phase. Each step moves `computed` towards `length`."""

    def __init__(
        self, request: Request, index: int, sampling: Sampling, max_length: int, tokens: list[int]
    ) -> None:
        self.request = request
        self.index = index
        self.sampling = sampling
        self.prompt_len = len(request.prompt)
        self.max_length = max_length

        self.tokens = tokens  # The tokens whose values the host knows.
        self.length = len(tokens)  # It also counts one token for each step in flight.
        self.computed = 0  # Positions with KV in the cache, once the steps in flight have run.
        self.slack = 0  # Drafts in flight. Each one that is accepted adds to both counts above.
        self.draft_computed = 0  # Positions with KV in a draft model's cache.
        self.preempted_at = 0  # The highest `computed` at which it has been preempted.
        self.status = Status.WAITING
        self.epoch = 0  # Changes on leaving the batch, which makes its results in flight stale.
        self.rank = (0.0, 0)  # The policy's order: the lowest runs first and is preempted last.

        self.blocks: list[int] = []
        self.hashes: list[bytes] = []  # The hashes of its full blocks, computed when needed.
        self.published = 0  # Blocks that were offered to the prefix cache.
        self.cached_tokens: int | None = None  # None until it is first admitted.
        self.arrived_s = 0.0
        self.queued_s: float | None = None  # Its wait for admission, until that is reported.

        self.row = -1
        self.sent_tokens = 0  # How much of the row the executor already has.
        self.sent_blocks = 0

        self.matcher: LLMatcher | None = None  # Its grammar, which has read all of `tokens`.
        self.fails_at: int | None = None  # The length at which its grammar could not go on.
        self.forks: list[Sequence] = []  # They start from this one's KV once its prompt is in.
        self.is_beam = request.params.beam_width is not None
        # The host needs the exact position of each step to choose beams or draw `sample_logits`.
        self.takes_drafts = not (self.is_beam or request.params.sample_logits)
        self.parked = False  # A beam that waits for the rest of its search to take this step.
        self.wants_prompt_scores = index == 0 and request.params.scores_prompt
        self.prompt_scores: list[Scores] = []

    @property
    def tokens_left(self) -> int:
        """The largest number of positions that remain to be computed."""
        return self.max_length - self.computed

    def branch(self) -> "Sequence":
        twin = Sequence(self.request, self.index, self.sampling, self.max_length, self.tokens[:])
        twin.cached_tokens = self.cached_tokens
        return twin

    def choose(self, token: int) -> None:
        """Append a token that the host picked, in place of the one that the device sampled."""
        self.sent_tokens = min(self.sent_tokens, len(self.tokens))
        self.tokens.append(token)
        self.length += 1
        self.parked = False

    def settle(self, drafts: int, accepted: int) -> None:
        """Count the accepted drafts of a step that has ended."""
        self.slack -= drafts
        self.length += accepted
        self.computed += accepted
        self.draft_computed += accepted

    def take_update(self, speculates: bool) -> RowUpdate:
        """Give what the executor's row lacks. Sampled tokens are there already."""
        first, is_new = self.sent_tokens, self.sent_tokens == 0
        # Only penalties and drafting read tokens whose KV is there. Otherwise those stay behind,
        # so that forks need not each send a long prompt.
        if is_new and not (speculates or self.sampling.params.penalises):
            first = self.computed
        update = RowUpdate(
            self.row,
            first,
            self.tokens[first:],
            self.sent_blocks,
            self.blocks[self.sent_blocks :],
            self.sampling if is_new else None,
        )
        self.sent_tokens, self.sent_blocks = self.max_length, len(self.blocks)
        return update

    def leave_batch(self, status: Status) -> None:
        self.status = status
        self.epoch += 1
        self.length = len(self.tokens)
        self.preempted_at = max(self.preempted_at, self.computed)
        self.computed = self.sent_tokens = self.sent_blocks = 0
        self.slack = self.draft_computed = 0
        self.row = -1
