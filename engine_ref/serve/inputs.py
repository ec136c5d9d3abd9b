"""Turns a parsed call into the core's requests, and refuses a bad one before any 200 is sent."""

import asyncio
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from engine_ref.core.messages import Limits, Request
from engine_ref.core.params import SamplingParams
from engine_ref.errors import RequestError
from engine_ref.serve.chat import ChatTemplate, Message, with_short_ids
from engine_ref.serve.grammar_check import GrammarChecker
from engine_ref.serve.protocol import ChatCall, TextCall
from engine_ref.serve.structured import ReplyForm, json_grammar, offered_functions, tool_form
from engine_ref.serve.tokenizer import Tokenizer

MAX_SEQUENCES = 1024  # In one call: prompts × n.
MAX_SCORES = 1_000_000  # In one reply: logprobs and sampled logits, over all positions.
INLINE_CHARACTERS = 4096  # More text than this is tokenised in a thread, while streams flow.
INLINE_MESSAGES = 32
GRAMMAR_THREADS = 4  # They are not the tokenising threads, so slow schemas hold up no other call.
COUNTED_CHARACTERS = 65_536  # More text than this is first counted, as far as the context goes.


class PromptTooLong(RequestError):
    def __init__(self, count: str, context: int) -> None:
        super().__init__(
            f"{count} prompt tokens exceed the context of {context:,}. Shorten the prompt."
        )


class InputProcessor:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokenizer = Tokenizer(folder)
        self._template = ChatTemplate(folder)
        self._ids = itertools.count()
        self._checker = GrammarChecker()
        self._grammar_threads = ThreadPoolExecutor(GRAMMAR_THREADS)

    async def reply_form(self, call: TextCall | ChatCall, params: SamplingParams) -> ReplyForm:
        """Give the grammar that the call's tools and format ask for, once it has compiled."""
        wants_calls = isinstance(call, ChatCall) and (call.tools or call.tool_choice != "auto")
        if not wants_calls and not params.response_format:
            return ReplyForm()

        def build() -> ReplyForm:
            if isinstance(call, ChatCall):
                offered_functions(call)  # This refuses a bad choice, even without tools.
            if isinstance(call, ChatCall) and call.tools:
                calls = self._template.call_format
                form = tool_form(call, params.response_format, calls, self.tokenizer)
            else:
                form = ReplyForm(json_grammar(params.response_format))
            if form.grammar:
                self._checker.check(form.grammar)
            return form

        return await asyncio.wrap_future(self._grammar_threads.submit(build))

    async def requests(
        self, call: TextCall | ChatCall, params: SamplingParams, limits: Limits, grammar: str
    ) -> list[Request]:
        fields = call.user, call.priority, call.cache_salt, grammar
        params = replace(params, response_format=None)  # The core needs only the grammar.
        requests = [
            Request(next(self._ids), prompt, params, *fields)
            for prompt in await self.prompts(call, limits.max_model_len, params.n)
        ]
        for request in requests:
            limits.check(request)
        if (scores := sum(_scores(request, limits) for request in requests)) > MAX_SCORES:
            raise RequestError(
                f"The reply could hold {scores:,} logprobs and sampled logits, and the limit is "
                f"{MAX_SCORES:,}. Lower max_tokens, n, logprobs or sample_logits."
            )
        return requests

    async def prompts(
        self, call: TextCall | ChatCall, longest: int, copies: int = 1
    ) -> list[list[int]]:
        """Tokenise the call's prompts.

        Refuse one of over `longest` tokens without reading it all.
        """
        if call.prompt_count * copies > MAX_SEQUENCES:
            raise RequestError(f"One call may ask for at most {MAX_SEQUENCES:,} completions.")

        def encode() -> list[list[int]]:
            if isinstance(call, ChatCall):
                return [self._encode_chat(call, longest)]
            return [self._encode(prompt, call, longest) for prompt in call.prompts]

        return encode() if _is_small(call) else await asyncio.to_thread(encode)

    def _encode_chat(self, call: ChatCall, longest: int) -> list[int]:
        messages: Sequence[Message] = call.messages
        variables = call.chat_template_kwargs | ({"tools": call.tools} if call.tools else {})
        if call.tools or any(message.get("tool_calls") for message in messages):
            with suppress(RequestError):  # Without `tools`, the calls may be in any format.
                messages = (
                    with_short_ids(messages) if self._template.call_format.short_ids else messages
                )
        chat = messages, call.add_generation_prompt, variables
        tokens = self._encode(self._template.render(*chat), call, longest)
        self._template.check_nothing_is_lost(*chat)
        return tokens

    def _encode(
        self, prompt: str | list[int], call: TextCall | ChatCall, longest: int
    ) -> list[int]:
        if isinstance(prompt, str):
            if len(prompt) > COUNTED_CHARACTERS and self.tokenizer.surely_exceeds(prompt, longest):
                raise PromptTooLong(f"Over {longest:,}", longest)
            prompt = self.tokenizer.encode(prompt, call.add_special_tokens)
        if len(prompt) > longest:
            raise PromptTooLong(f"{len(prompt):,}", longest)
        return prompt


def _is_small(call: TextCall | ChatCall) -> bool:
    if isinstance(call, TextCall):
        return sum(len(each) for each in call.prompts if isinstance(each, str)) <= INLINE_CHARACTERS
    contents = [message.get("content") for message in call.messages]
    sizes = [len(each) if isinstance(each, str) else INLINE_CHARACTERS for each in contents]
    return not call.tools and len(sizes) <= INLINE_MESSAGES and sum(sizes) <= INLINE_CHARACTERS


def _scores(request: Request, limits: Limits) -> int:
    params, prompt = request.params, len(request.prompt)
    generated = params.max_tokens or limits.max_model_len - prompt
    positions = generated * params.scores_output + prompt * params.scores_prompt
    top = max(params.logprobs or 0, params.prompt_logprobs or 0)
    return params.n * positions * (1 + top + params.sample_logits)
