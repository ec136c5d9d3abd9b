"""Defines a step's work and its result, which pass between the scheduler and an executor.

An executor keeps a row for each running sequence: its tokens, its block table and its sampler's
settings. A plan sends only what changed in those rows, and names the positions to compute. A
sampled token is written to its row on the device, so the next plan never needs its value.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec import Struct, field

from engine_ref.core.messages import Scores
from engine_ref.core.params import SamplingParams
from engine_ref.core.payoff import StepCost
from engine_ref.core.stall import PromptCost

MAX_VERIFIED = 1024  # Tokens in a step. Past this it is bound by compute, and drafts seldom pay.


class Sampling(Struct, frozen=True, array_like=True):
    params: SamplingParams
    seed: int
    prompt_len: int
    stop_ids: frozenset[int]  # Banned until `min_tokens` are out.
    top: int | None  # How many of the likeliest tokens to report with each sampled one.


class RowUpdate(Struct, frozen=True, array_like=True):
    row: int
    first_token: int
    tokens: list[int]
    first_block: int
    blocks: list[int]
    sampling: Sampling | None  # Given when the row gets a new owner.


class Chunk(Struct, frozen=True, array_like=True):
    """A run of known tokens: some or all of a prompt, or of a preempted sequence."""

    row: int
    start: int
    count: int
    samples: bool  # It reaches the sequence's end, so a token follows.


class Plan(Struct, frozen=True):
    """One step's work, in this order: updates, copies (all at once), drafts, model, sampler."""

    updates: list[RowUpdate]  # Those of one row do not overlap.
    copies: list[tuple[int, int]]  # (source block, target block)
    decode_rows: list[int]
    decode_positions: list[int]
    chunks: list[Chunk]

    # A step that speculates has an entry in each of these two for every decode.
    drafts: list[int] = field(default_factory=list)  # How many drafts follow the decode's token.
    # The decode's drafts in earlier steps that are still in flight. Its true position is later
    # than the planned one by as many as were accepted, which only the device knows.
    slack: list[int] = field(default_factory=list)
    catch_up: list[Chunk] = field(default_factory=list)  # For a draft model to read first.
    # The sequences that have a grammar, as indices among the decodes and the chunks that sample.
    constrained: list[int] = field(default_factory=list)

    @property
    def decode_tokens(self) -> int:
        return len(self.decode_rows) + sum(self.drafts)


class Masks(Struct, frozen=True):
    """The tokens that grammars allow in some of a step's draws."""

    draws: list[int]  # Indices in the result's tokens.
    bits: memoryview  # For each draw, one bit per token of the vocabulary, padded to 32 bits.


NO_MASKS = Masks([], memoryview(bytearray()))


def mask_bytes(vocab_size: int) -> int:
    """Give the size of one draw's mask."""
    return 4 * -(-vocab_size // 32)


class Result(Struct, frozen=True):
    # One for each decode and each of its drafts, then one for each chunk that samples.
    tokens: list[int]
    scores: dict[int, Scores] = field(default_factory=dict)  # By index in `tokens`.
    # By row: the scores of the prompt tokens that follow each of the chunk's positions.
    prompt_scores: dict[int, list[Scores]] = field(default_factory=dict)
    experts_touched: int = 0
    moe_layers: int = 0
    # In a step that speculates: how many of each decode's drafts equal the sampler's own tokens.
    accepted: list[int] = field(default_factory=list)


class Capacity(Struct, frozen=True, kw_only=True):
    """The sizes that an executor was built for. No plan may exceed them."""

    vocab_size: int
    eos_ids: tuple[int, ...]
    max_model_len: int  # Never more than the blocks hold, so a sequence alone always fits.
    max_num_seqs: int
    token_budget: int  # At least `max_num_seqs`, so every decode fits in every step.
    num_blocks: int
    depth: int  # Steps in flight.
    stages: int = 1  # Of a pipeline, whose first stage has to be told each sampled token.
    prompt_cost: PromptCost | None = None  # As timed on a GPU.
    max_drafts: int = 0  # For one decode in one step.
    step_cost: StepCost | None = None  # Without it, every decode gets as many drafts as fit.
    draft_cost: StepCost | None = None  # Of the draft model, if there is one.
    info: dict[str, str] = field(default_factory=dict)

    @property
    def max_draws(self) -> int:
        """The most tokens that one step may sample. Each takes a row of logits."""
        wanted = min(self.max_num_seqs * (1 + self.max_drafts), self.token_budget, MAX_VERIFIED)
        return max(wanted, self.max_num_seqs)


Pending = Callable[[], Result]  # Waits for the step to end.


class Paused(NamedTuple):
    """A step that waits at its logits for masks."""

    resume: Callable[[Masks], Pending]  # Lets it go on to sample.
    # Waits for its decodes' tokens and drafts. They are empty if it has no drafts.
    drafts: Callable[[], list[int]] = list
    buffer: memoryview | None = None  # Masks that are written here reach the device without a copy.


class Executor(Protocol):
    def submit(self, plan: Plan) -> Pending:
        """Start the step without waiting for it. Steps run, and are awaited, in order."""

    def submit_paused(self, plan: Plan) -> Paused:
        """Start a step that needs masks, and stop it at its logits.

        No other step may be submitted until this one has been resumed.
        """

    def close(self) -> None: ...
