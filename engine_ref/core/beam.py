"""Runs beam search by the rules of transformers' `generate`. Beams share their common blocks."""

from operator import attrgetter
from typing import NamedTuple

from engine_ref.core.batch import RunningBatch
from engine_ref.core.messages import FinishReason, Output, Scores
from engine_ref.core.sequence import Sequence, Status


class Candidate(NamedTuple):
    logprob: float  # Of all generated tokens, this one included.
    beam: Sequence
    token: int


class Hypothesis(NamedTuple):
    score: float
    logprob: float
    tokens: list[int]
    reason: FinishReason


def candidates_per_beam(width: int, stop_ids: frozenset[int]) -> int:
    """Count the candidates that each beam reports.

    One beam must be able to supply every survivor, even if all stop tokens are among its best.
    """
    return width + len(stop_ids)


class BeamSearch:
    """Each beam reports its likeliest next tokens and waits. The last report advances them all."""

    def __init__(self, root: Sequence, width: int, batch: RunningBatch) -> None:
        self.beams = {root: 0.0}  # With their log probabilities.
        self._root = root
        self._params = root.request.params
        self._width = width
        self._batch = batch
        self._candidates: list[Candidate] = []
        self._ended: list[Hypothesis] = []

    def report(self, beam: Sequence, scores: Scores) -> list[Output]:
        """Record a beam's candidates.

        Give the outputs if the search is over, and otherwise none.
        """
        generated = beam.length - beam.prompt_len
        banned = beam.sampling.stop_ids if generated < self._params.min_tokens else ()
        self._candidates += [
            Candidate(self.beams[beam] + logprob, beam, token)
            for token, logprob in scores.top
            if token not in banned
        ]
        beam.parked = True
        if not all(other.parked for other in self.beams):
            return []
        survivors = self._select(generated + 1)
        self._advance(survivors)
        return [] if survivors else self._outputs()

    def _select(self, generated: int) -> list[Candidate]:
        ranked = sorted(self._candidates, key=attrgetter("logprob"), reverse=True)
        self._candidates = []
        scale = generated**self._params.length_penalty
        survivors: list[Candidate] = []
        for place, (logprob, beam, token) in enumerate(ranked):
            stops = token in beam.sampling.stop_ids
            if not stops and beam.length + 1 < beam.max_length:
                survivors.append(ranked[place])
            elif place < self._width:
                tokens = [*beam.tokens[beam.prompt_len :], token]
                reason: FinishReason = "stop" if stops else "length"
                self._ended.append(Hypothesis(logprob / scale, logprob, tokens, reason))
            if len(survivors) == self._width:
                break
        self._ended = sorted(self._ended, key=attrgetter("score"), reverse=True)[: self._width]
        settled = len(self._ended) == self._width
        if settled and survivors and survivors[0].logprob / scale <= self._ended[-1].score:
            return []
        return survivors

    def _advance(self, survivors: list[Candidate]) -> None:
        """Extend the beams. Each one's best survivor keeps its row, and the others fork from it."""
        heirs = {candidate.beam: candidate for candidate in reversed(survivors)}
        for beam in self.beams:
            if beam not in heirs:
                self._batch.finish(beam)
        self.beams = {}
        for logprob, beam, token in survivors:
            if heirs[beam].token != token:
                child = beam.branch()
                child.choose(token)
                self._batch.fork(beam, child)
                self.beams[child] = logprob
        for logprob, beam, token in heirs.values():
            beam.choose(token)
            self.beams[beam] = logprob
            if beam.status is Status.WAITING:  # It was preempted while parked.
                self._batch.policy.push(beam)

    def _outputs(self) -> list[Output]:
        request_id, cached = self._root.request.id, self._root.cached_tokens or 0
        outputs: list[Output] = []
        for index, ended in enumerate(self._ended[: self._params.n]):
            outputs += [Output(request_id, index, token, None, cached) for token in ended.tokens]
            outputs[-len(ended.tokens)].queued_s = self._root.queued_s
            outputs[-1].finish_reason = ended.reason
            outputs[-1].cumulative_logprob = ended.logprob
        return outputs
