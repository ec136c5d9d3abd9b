"""Defines what goes into the core and what comes out. All of it can be sent as msgpack."""

from typing import Literal

from msgspec import Struct

from engine_ref.core.params import SamplingParams
from engine_ref.errors import RequestError

FinishReason = Literal["stop", "length", "error"]  # error: its grammar could not go on.


class Request(Struct, frozen=True):
    id: int
    prompt: list[int]
    params: SamplingParams
    tenant: str = ""
    priority: int = 0  # Lower goes first.
    cache_salt: str = ""
    grammar: str = ""  # In llguidance's Lark syntax. The reply must fit it.


class Scores(Struct, frozen=True, array_like=True):
    """The model's own distribution at one position, before temperature, penalties or bias."""

    logprob: float  # Of the token at this position.
    top: list[tuple[int, float]]  # (token id, logprob), likeliest first.
    draws: list[tuple[int, int, float]]  # (token id, count, logprob), for `sample_logits`.


class Output(Struct, array_like=True, gc=False):
    """One generated token. Beam search sends all of its tokens when the search ends."""

    request_id: int
    index: int  # Which of the request's `n` completions.
    token: int
    finish_reason: FinishReason | None = None  # With "stop", the token is the one that stopped it.
    cached_tokens: int = 0  # Prompt tokens that came from the prefix cache.
    scores: Scores | None = None
    # With completion 0's first token: the scores of every prompt token but the first.
    prompt_scores: list[Scores] | None = None
    cumulative_logprob: float | None = None  # With a beam's last token.
    queued_s: float | None = None  # With the first token: how long the request waited to start.


class Stats(Struct):
    """The engine's statistics. Gauges come first, and the counters begin at `steps`."""

    running: int = 0
    waiting: int = 0
    blocks_total: int = 0
    blocks_used: int = 0  # Held by a sequence. Cached blocks that nobody holds count as free.

    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    finished: int = 0
    aborted: int = 0
    preemptions: int = 0
    forks: int = 0
    block_copies: int = 0
    spec_decode_num_drafts: int = 0  # Decodes that had drafts. These three are named as in vLLM.
    spec_decode_num_draft_tokens: int = 0
    spec_decode_num_accepted_tokens: int = 0
    # Summed over steps, so that the ratio of two increases is a mean over that time.
    batch_sum: int = 0  # Sequences in the step.
    kv_tokens_sum: int = 0  # Tokens that running sequences have in the cache.
    kv_mapped_sum: int = 0  # Token slots in their block tables, a shared block once per holder.
    kv_reserved_sum: int = 0  # Token slots in the blocks in use, a shared block once.
    experts_touched_sum: int = 0  # Distinct experts, over all MoE layers.
    moe_layers_sum: int = 0


class Limits(Struct, frozen=True):
    """The limits of a running engine. The front end checks a request before it answers 200."""

    vocab_size: int
    max_model_len: int  # Never more than the KV pool holds.
    max_num_seqs: int

    def check(self, request: Request) -> None:
        prompt, params = request.prompt, request.params
        if not prompt:
            raise RequestError("The prompt is empty.")
        if len(prompt) + (params.max_tokens or 1) > self.max_model_len:
            raise RequestError(
                f"{len(prompt):,} prompt tokens and {params.max_tokens or 1:,} to generate exceed "
                f"the context of {self.max_model_len:,}. Shorten the prompt or lower max_tokens."
            )
        named = [min(prompt), max(prompt), *(params.stop_token_ids or ())]
        for token in (*named, *(params.logit_bias or ())):
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"Token id {token} is outside the vocabulary of {self.vocab_size:,}."
                )
        if request.grammar and (params.beam_width or params.min_tokens):
            raise RequestError(
                "Tools and response_format cannot be combined with beam_width or min_tokens."
            )
        width = params.beam_width or params.n
        if width > self.max_num_seqs:
            raise RequestError(
                f"The request needs {width} sequences, and max_num_seqs is {self.max_num_seqs}."
            )
