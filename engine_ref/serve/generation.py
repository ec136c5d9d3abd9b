"""Collects one request's completions as they grow, for both `LLM` and the server."""

from collections.abc import Callable, Container
from copy import copy

from msgspec import Struct

from engine_ref.core.messages import FinishReason, Output, Request, Scores
from engine_ref.core.params import SamplingParams
from engine_ref.serve.detokenizer import StopStrings, detokenizer
from engine_ref.serve.tokenizer import Tokenizer
from engine_ref.serve.tool_calls import TOKEN_MARK, CallMarks

Draws = list[tuple[int, int, float]]  # (token id, count, logprob)


class Logprob(Struct, frozen=True):
    logprob: float
    rank: int | None  # 1 is the likeliest. None: not among those that were asked for.
    decoded_token: str


class Completion:
    """One answer. Its `text`, `tokens` and `scores` hold what a stream has not yet taken."""

    def __init__(
        self,
        request: Request,
        index: int,
        tokenizer: Tokenizer,
        stops: StopStrings | None,
        marked: Container[int],  # The tokens that set tool calls off.
    ) -> None:
        self.index = index
        self.text = ""
        self.tokens: list[int] = []
        self.scores: list[Scores] = []
        self.length = 0
        self.first_token_s = self.last_token_s = 0.0  # When the server got tokens of it.
        self.cumulative_logprob: float | None = None
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None  # The request's stop string or id that ended it.
        self._params = params = request.params
        self._detokenizer = detokenizer(tokenizer, request.prompt, params.skip_special_tokens)
        self._stops = stops
        self._marked = marked

    def add(self, output: Output) -> None:
        self.tokens.append(output.token)
        self.length += 1
        if output.scores is not None:
            self.scores.append(output.scores)
            self.cumulative_logprob = (self.cumulative_logprob or 0.0) + output.scores.logprob

        text = (
            self._last_text(output)
            if output.finish_reason
            else self._detokenizer.step(output.token)
        )
        if self._stops:
            text += self._stops.marks.get(output.token, "")
        if output.token in self._marked:
            text += TOKEN_MARK
        if self._stops:
            text, stop = self._stops.feed(text, armed=self.length > self._params.min_tokens)
            if stop:
                self.finish_reason, self.stop_reason = "stop", stop
            elif self.finish_reason:
                text += self._stops.held
        self.text += text

    def _last_text(self, output: Output) -> str:
        self.finish_reason = output.finish_reason
        if output.cumulative_logprob is not None:
            self.cumulative_logprob = output.cumulative_logprob
        if output.finish_reason == "length":
            return self._detokenizer.step(output.token) + self._detokenizer.flush()
        if output.token in (self._params.stop_token_ids or ()):
            self.stop_reason = output.token
        return self._detokenizer.flush()  # The token that stops a completion is not in its text.


class Generation:
    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        abort: Callable[[int, int], None],
        call_marks: CallMarks | None = None,
        arrived_s: float = 0.0,
    ) -> None:
        self.request = request
        self.call_marks = call_marks
        self.arrived_s = arrived_s
        marked = set(call_marks.tokens.values()) if call_marks else ()
        stops = _stop_strings(request.params, tokenizer)
        self.completions = [
            Completion(request, index, tokenizer, stops and copy(stops), marked)
            for index in range(request.params.n)
        ]
        self.unfinished = request.params.n
        self.started = False  # Completion 0's first token brings the two fields below.
        self.cached_tokens = 0
        self.prompt_scores: list[Scores] | None = None
        self._abort = abort

    def add(self, output: Output) -> None:
        completion = self.completions[output.index]
        if completion.finish_reason:
            return  # The core ran on for a step or two before it heard of the stop string.
        if not self.started and output.index == 0:
            self.started = True
            self.cached_tokens = output.cached_tokens
            self.prompt_scores = output.prompt_scores
        completion.add(output)
        if completion.finish_reason:
            self.unfinished -= 1
            if not output.finish_reason:
                self._abort(output.request_id, output.index)

    def prompt_logprobs(self, tokenizer: Tokenizer) -> list[dict[int, Logprob] | None] | None:
        """Give a table for each prompt token. Nothing predicts the first, so its entry is None."""
        count = self.request.params.prompt_logprobs
        if count is None:
            return None
        scored = self.request.prompt[1:], self.prompt_scores or []
        return [None, *logprob_tables(*scored, count, tokenizer)]

    def prompt_sampled_logits(self) -> list[Draws | None] | None:
        if not self.request.params.sample_prompt_logits:
            return None
        return [None, *(scores.draws for scores in self.prompt_scores or ())]


def _stop_strings(params: SamplingParams, tokenizer: Tokenizer) -> StopStrings | None:
    if not (stops := params.stop_strings):
        return None
    skipped = tokenizer.special_within(stops) if params.skip_special_tokens else {}
    return StopStrings(stops, skipped)


def logprob_tables(
    tokens: list[int], scores: list[Scores], count: int, tokenizer: Tokenizer
) -> list[dict[int, Logprob]]:
    """Give for each position the `count` likeliest tokens and the actual one."""
    tables = []
    for token, position in zip(tokens, scores, strict=True):
        table = {token: Logprob(position.logprob, None, tokenizer.name(token))}
        for rank, (rival, logprob) in enumerate(position.top[:count], start=1):
            table[rival] = Logprob(logprob, rank, tokenizer.name(rival))
        tables.append(table)
    return tables
