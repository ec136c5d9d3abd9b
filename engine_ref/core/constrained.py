"""Finds a step's sequences that have a grammar, and keeps each grammar level with its tokens."""

from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING

from engine_ref.core.grammars import Constrained
from engine_ref.core.plan import Result
from engine_ref.core.scheduler import Step
from engine_ref.core.sequence import Sequence

if TYPE_CHECKING:
    from llguidance import LLMatcher


def list_constrained(step: Step, decode_tokens: list[int]) -> list[Constrained]:
    """List what the step's masks are made from. `decode_tokens` includes the drafts."""
    drafts = _for_each_sequence(step, step.plan.drafts)
    return [
        Constrained(
            matcher,
            first,
            decode_tokens[first + 1 : first + 1 + drafts[index]],
            seq.request.params.ignore_eos,
        )
        for index, first, seq, matcher in _with_grammars(step)
    ]


def advance_grammars(step: Step, result: Result) -> None:
    """Let each grammar read its new tokens. This comes before the step is committed."""
    if not step.plan.constrained:
        return
    accepted = _for_each_sequence(step, result.accepted)
    for index, first, seq, matcher in _with_grammars(step):
        run = result.tokens[first : first + 1 + accepted[index]]
        for length, token in enumerate(run, len(seq.tokens) + 1):
            # A matcher that has failed allows only the end token, and takes that without complaint.
            if not matcher.consume_token(token) or matcher.is_error():
                seq.fails_at = length
                break


def _with_grammars(step: Step) -> Iterator[tuple[int, int, Sequence, "LLMatcher"]]:
    """Give the index and the first draw of each one that is still in the batch."""
    drafts_before = [0, *accumulate(_for_each_sequence(step, step.plan.drafts))]
    for index in step.plan.constrained:
        seq, epoch = step.sampled[index]
        if seq.matcher and seq.epoch == epoch:
            yield index, index + drafts_before[index], seq, seq.matcher


def _for_each_sequence(step: Step, counts: list[int]) -> list[int]:
    """Pad counts of drafts, which only the decodes of a step that speculates have."""
    return counts + [0] * (len(step.sampled) - len(counts))
