"""Turns each request into sequences, and each step's result into outputs."""

import random
from hashlib import sha256
from typing import TYPE_CHECKING

from engine_ref.core.batch import RunningBatch
from engine_ref.core.beam import BeamSearch, candidates_per_beam
from engine_ref.core.messages import FinishReason, Limits, Output, Request, Scores
from engine_ref.core.params import SamplingParams
from engine_ref.core.plan import Result, Sampling
from engine_ref.core.scheduler import Step
from engine_ref.core.sequence import Sequence, Status
from engine_ref.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Requests:
    def __init__(
        self, batch: RunningBatch, limits: Limits, eos_ids: tuple[int, ...], seed: int
    ) -> None:
        self.limits = limits
        self._batch = batch
        self._stats = batch.stats
        self._eos_ids = eos_ids
        self._seeds = random.Random(seed)
        self._sequences: dict[int, list[Sequence]] = {}
        self._searches: dict[int, BeamSearch] = {}

    def __len__(self) -> int:
        return len(self._sequences) + len(self._searches)

    @property
    def waiting(self) -> int:
        """The number of requests that have no sequence in the batch."""
        return len(self) - len({seq.request.id for seq in self._batch.running})

    def add(self, request: Request, matcher: "LLMatcher | None") -> None:
        self.limits.check(request)
        if request.id in self._sequences or request.id in self._searches:
            raise RequestError(f"Request {request.id} is already in progress.")
        first = self._new_sequence(request, 0)
        self._check_choice(request.params, first.sampling.stop_ids)
        if width := request.params.beam_width:
            self._searches[request.id] = BeamSearch(first, width, self._batch)
        else:
            first.forks = [self._new_sequence(request, i) for i in range(1, request.params.n)]
            self._sequences[request.id] = [first, *first.forks]
            first.matcher = matcher
            for fork in first.forks:
                fork.matcher = matcher and matcher.deep_copy()
        first.arrived_s = self._batch.policy.clock()
        self._batch.policy.rank(first)
        self._batch.policy.push(first)

    def abort(self, request_id: int, index: int | None = None) -> None:
        if search := self._searches.pop(request_id, None):
            for beam in search.beams:
                self._batch.finish(beam)
            self._stats.aborted += 1
        # Forks are ended first, since ending their parent would start them.
        for seq in self._sequences.get(request_id, [])[::-1]:
            if index in (None, seq.index) and seq.status is not Status.FINISHED:
                self._finish(seq)
                self._stats.aborted += 1

    def commit(self, step: Step, result: Result) -> list[Output]:
        """Record a finished step. Whatever left the batch since it was planned is skipped."""
        if result.prompt_scores:
            self._record_prompt_scores(step, result)
        outputs: list[Output] = []
        runs = zip(step.plan.drafts, result.accepted, strict=True)
        first = 0
        for seq, epoch in step.sampled:
            drafts, accepted = next(runs, (0, 0))
            if drafts and seq.epoch == epoch:
                seq.settle(drafts, accepted)
            for draw in range(first, first + 1 + accepted):
                if seq.epoch != epoch:  # This also cuts a run at the token that ends it.
                    break
                self._batch.policy.generated(seq)
                if seq.is_beam:
                    outputs += self._report_beam(seq, result.scores[draw])
                else:
                    outputs.append(self._append(seq, result.tokens[draw], result.scores.get(draw)))
            first += 1 + drafts
        self._stats.generated_tokens += len(outputs)
        self._stats.experts_touched_sum += result.experts_touched
        self._stats.moe_layers_sum += result.moe_layers
        return outputs

    def _append(self, seq: Sequence, token: int, scores: Scores | None) -> Output:
        seq.tokens.append(token)
        reason: FinishReason | None = None
        if len(seq.tokens) == seq.fails_at:
            reason = "error"
        elif token in seq.sampling.stop_ids:
            reason = "stop"
        elif len(seq.tokens) == seq.max_length:
            reason = "length"
        output = Output(seq.request.id, seq.index, token, reason, seq.cached_tokens or 0, scores)
        if seq.queued_s is not None:
            output.queued_s, seq.queued_s = seq.queued_s, None
        if seq.wants_prompt_scores:
            output.prompt_scores, seq.wants_prompt_scores = seq.prompt_scores, False
        if reason:
            self._finish(seq)
            self._stats.finished += 1
        return output

    def _report_beam(self, beam: Sequence, scores: Scores) -> list[Output]:
        search = self._searches[beam.request.id]
        outputs = search.report(beam, scores)
        if not search.beams:
            del self._searches[beam.request.id]
            self._stats.finished += 1
        return outputs

    def _record_prompt_scores(self, step: Step, result: Result) -> None:
        for (seq, epoch), chunk in zip(step.chunked, step.plan.chunks, strict=True):
            if seq.epoch == epoch and seq.wants_prompt_scores:
                seq.prompt_scores[chunk.start :] = result.prompt_scores.get(chunk.row, [])

    def _finish(self, seq: Sequence) -> None:
        self._batch.finish(seq)
        if all(other.status is Status.FINISHED for other in self._sequences[seq.request.id]):
            del self._sequences[seq.request.id]

    def _check_choice(self, params: SamplingParams, stop_ids: frozenset[int]) -> None:
        """Refuse a request whose stop tokens leave it too few others to choose from."""
        needed = params.beam_width or min(params.min_tokens, 1)
        if needed > (left := self.limits.vocab_size - len(stop_ids)):
            raise RequestError(
                f"Only {left} of the model's tokens are not stop tokens, and "
                f"{'beam_width' if params.beam_width else 'min_tokens'} needs {needed}."
            )

    def _new_sequence(self, request: Request, index: int) -> Sequence:
        params, prompt_len = request.params, len(request.prompt)
        max_tokens = params.max_tokens or self.limits.max_model_len - prompt_len
        # Once a grammar is complete, nothing can follow it, whatever `ignore_eos` says.
        eos_ids = () if params.ignore_eos and not request.grammar else self._eos_ids
        stop_ids = frozenset((*eos_ids, *(params.stop_token_ids or ())))
        if params.beam_width:
            top = candidates_per_beam(params.beam_width, stop_ids)
            sampling = Sampling(SamplingParams(temperature=0), 0, prompt_len, stop_ids, top)
        else:
            given = self._seeds.getrandbits(64) if params.seed is None else params.seed
            seed = completion_seed(given, index)
            sampling = Sampling(params, seed, prompt_len, stop_ids, params.logprobs)
        return Sequence(request, index, sampling, prompt_len + max_tokens, list(request.prompt))


def completion_seed(request_seed: int, index: int) -> int:
    """Derive one completion's seed. It has the 31 bits that the device's sampler takes."""
    return int.from_bytes(sha256(f"{request_seed}/{index}".encode()).digest()[:4]) >> 1
