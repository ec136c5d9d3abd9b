"""Shapes a completion's new tokens as one of the `choices` of OpenAI's replies and events."""

from itertools import accumulate
from typing import Any, Literal

from msgspec import Struct

from engine_ref.core.messages import FinishReason, Scores
from engine_ref.serve.generation import Completion, Draws, Generation, Logprob
from engine_ref.serve.protocol import Call, ChatCall, TextCall
from engine_ref.serve.tokenizer import Tokenizer
from engine_ref.serve.tool_calls import CallPart, CallReader


class ReplyMessage(Struct, omit_defaults=True, gc=False):
    content: str | None
    role: str | None = None
    tool_calls: list[CallPart] | None = None


class ChoiceBody(Struct, omit_defaults=True, gc=False):
    index: int
    finish_reason: FinishReason | Literal["tool_calls"] | None
    logprobs: dict[str, list[Any]] | None
    text: str | None = None
    delta: ReplyMessage | None = None
    message: ReplyMessage | None = None
    stop_reason: str | int | None = None
    cumulative_logprob: float | None = None
    token_ids: list[int] | None = None
    sampled_logits: list[Draws] | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    prompt_sampled_logits: list[Draws | None] | None = None


class Choice:
    """Gives what is new of a completion: at every token for a stream, and otherwise once."""

    def __init__(
        self,
        index: int,
        generation: Generation,
        completion: Completion,
        call: Call,
        tokenizer: Tokenizer,
    ) -> None:
        self.index = index
        self.generation = generation
        self.completion = completion
        self._call = call
        self._tokenizer = tokenizer
        self._params = params = generation.request.params
        self._chat = isinstance(call, ChatCall)
        self._echo = isinstance(call, TextCall) and call.echo
        self._only_echo = isinstance(call, TextCall) and call.max_tokens == 0
        scored = params.scores_output or params.scores_prompt or params.beam_width
        self._detailed = bool(scored or self._echo or call.return_token_ids)
        self._calls = CallReader(generation.call_marks) if generation.call_marks else None
        self._first = True
        self._offset = 0

    def take(self) -> ChoiceBody:
        completion = self.completion
        body = ChoiceBody(
            self.index, completion.finish_reason, None, None, None, None, completion.stop_reason
        )
        if self._detailed:
            self._add_details(body)
        if not self._chat:
            body.text = completion.text
        elif self._calls:
            self._add_calls(body, self._calls)
        elif self._call.stream:
            body.delta = ReplyMessage(completion.text)
        else:
            body.message = ReplyMessage(completion.text, "assistant")
        completion.text = ""
        completion.tokens = []
        return body

    def _add_calls(self, body: ChoiceBody, reader: CallReader) -> None:
        completion = self.completion
        content, parts = reader.read(completion.text, is_last=bool(completion.finish_reason))
        if reader.calls and completion.finish_reason == "stop" and completion.stop_reason is None:
            body.finish_reason = "tool_calls"
        is_empty_text = completion.finish_reason and not reader.calls
        message = ReplyMessage(content or ("" if is_empty_text else None), None, parts or None)
        if self._call.stream:
            body.delta = message
        else:
            body.message, message.role = message, "assistant"
            for part in parts:
                part.index = None

    def _add_details(self, body: ChoiceBody) -> None:
        completion, params = self.completion, self._params
        if self._only_echo:  # The core cannot run a prompt without sampling one token.
            completion.text, completion.tokens, completion.scores = "", [], []
            completion.length, body.finish_reason = 0, "length"
        tokens, scores, completion.scores = completion.tokens, completion.scores, []
        if self._call.return_token_ids:
            body.token_ids = tokens
        if params.sample_logits:
            body.sampled_logits = [position.draws for position in scores]
        if params.beam_width:
            body.cumulative_logprob = completion.cumulative_logprob

        positions: list[tuple[int, Scores | None]] = list(zip(tokens, scores, strict=False))
        if self._first:
            self._first = False
            positions[:0] = self._add_prompt(body)
        if params.logprobs is not None:
            shape = self._chat_logprobs if self._chat else self._text_logprobs
            body.logprobs = shape(positions)

    def _add_prompt(self, body: ChoiceBody) -> list[tuple[int, Scores | None]]:
        """Add the prompt's fields, and give the positions that `echo` puts before the reply's."""
        generation, prompt = self.generation, self.generation.request.prompt
        if self._call.return_token_ids and not self._chat:
            body.prompt_token_ids = prompt
        body.prompt_sampled_logits = generation.prompt_sampled_logits()
        if not self._echo or self._params.logprobs is None:
            body.prompt_logprobs = generation.prompt_logprobs(self._tokenizer)
        if not self._echo:
            return []
        assert isinstance(self._call, TextCall)
        given = self._call.prompts[self.index // self._params.n]
        text = given if isinstance(given, str) else self._tokenizer.decode(given)
        self.completion.text = text + self.completion.text
        return list(zip(prompt, [None, *(generation.prompt_scores or ())], strict=False))

    def _text_logprobs(self, positions: list[tuple[int, Scores | None]]) -> dict[str, list[Any]]:
        def top(token: int, scores: Scores) -> dict[str, float]:
            rivals = [*scores.top[: self._params.logprobs], (token, scores.logprob)]
            return {self._name(rival): logprob for rival, logprob in rivals}

        widths = (self._width(token) for token, _ in positions)
        *offsets, self._offset = accumulate(widths, initial=self._offset)
        return {
            "tokens": [self._name(token) for token, _ in positions],
            "token_logprobs": [scores and scores.logprob for _, scores in positions],
            "top_logprobs": [scores and top(token, scores) for token, scores in positions],
            "text_offset": offsets,
        }

    def _chat_logprobs(self, positions: list[tuple[int, Scores | None]]) -> dict[str, list[Any]]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            spelling = list(self._tokenizer.spellings.get(token, b""))
            return {"token": self._name(token), "logprob": logprob, "bytes": spelling}

        content = [
            entry(token, scores.logprob)
            | {"top_logprobs": [entry(*rival) for rival in scores.top[: self._params.logprobs]]}
            for token, scores in positions
            if scores
        ]
        return {"content": content}

    def _name(self, token: int) -> str:
        by_id = self._call.return_tokens_as_token_ids
        return f"token_id:{token}" if by_id else self._tokenizer.name(token)

    def _width(self, token: int) -> int:
        """Count the characters that begin in this token. A UTF-8 byte 10xxxxxx begins none."""
        if self._params.skip_special_tokens and token in self._tokenizer.special:
            return 0
        return sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.spellings.get(token, b""))
