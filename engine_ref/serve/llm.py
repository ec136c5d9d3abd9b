"""The offline API, shaped like vLLM's. The engine runs in the caller's own process."""

import gc
import itertools
import operator
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, Self, cast

import msgspec
import torch
from msgspec import Struct

from engine_ref.config import EngineConfig
from engine_ref.core.loop import Engine
from engine_ref.core.messages import FinishReason, Request
from engine_ref.core.params import SamplingParams
from engine_ref.errors import ConfigError, RequestError
from engine_ref.model.files import find_model
from engine_ref.runner.build import build_engine
from engine_ref.serve.chat import ChatTemplate, Message
from engine_ref.serve.generation import Completion, Draws, Generation, Logprob, logprob_tables
from engine_ref.serve.grammar_check import GrammarChecker
from engine_ref.serve.structured import json_grammar
from engine_ref.serve.tokenizer import Tokenizer

# Text, token ids, or {"prompt": text} or {"prompt_token_ids": ids} with an optional "cache_salt".
Prompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


class CompletionOutput(Struct, frozen=True, kw_only=True):
    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    cumulative_logprob: float | None  # With logprobs, sample_logits or beam search.
    logprobs: list[dict[int, Logprob]] | None
    sampled_logits: list[Draws] | None


class RequestOutput(Struct, frozen=True, kw_only=True):
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    prompt_sampled_logits: list[Draws | None] | None


class LLM:
    """Runs a model from a folder or a Hub id. `settings` are the fields of `EngineConfig`."""

    def __init__(self, model: str | Path, **settings: Any) -> None:
        if isinstance(settings.get("draft_model"), Path):
            settings["draft_model"] = str(settings["draft_model"])
        try:
            config = msgspec.convert({"model": str(model), **settings}, EngineConfig)
        except msgspec.ValidationError as error:
            raise ConfigError(f"Bad engine setting: {error}.") from None
        folder = find_model(config.model)
        self.tokenizer = Tokenizer(folder)
        self.template = ChatTemplate(folder)
        self._config = msgspec.structs.replace(config, model=str(folder))
        self._engine: Engine | None = build_engine(self._config)
        self._ids = itertools.count()
        self._checker = GrammarChecker()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            self._engine = build_engine(self._config)
        return self._engine

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = False,  # vLLM's scripts pass it. There is no progress bar.
    ) -> list[RequestOutput]:
        """Give one result for each prompt, in order. The settings are shared, or one per prompt."""
        batch = _batch(prompts)
        params = sampling_params or SamplingParams()
        each = [params] * len(batch) if isinstance(params, SamplingParams) else params
        if len(each) != len(batch):
            raise RequestError(f"There are {len(batch)} prompts and {len(each)} SamplingParams.")
        generations = self._run(list(map(self._request, batch, each)))
        return list(map(self._result, batch, generations))

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        add_generation_prompt: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Run `generate` on one conversation or several, through the model's chat template."""
        single = not messages or isinstance(messages, Mapping) or isinstance(messages[0], Mapping)
        prompts = []
        for chat in cast(Sequence[Sequence[Message]], [messages] if single else messages):
            text = self.template.render(chat, add_generation_prompt, chat_template_kwargs)
            self.template.check_nothing_is_lost(chat, add_generation_prompt, chat_template_kwargs)
            tokens = self.tokenizer.encode(text, add_special_tokens=False)
            prompts.append({"prompt": text, "prompt_token_ids": tokens})
        return self.generate(prompts, sampling_params)

    def reset_prefix_cache(self) -> None:
        if self._engine:
            self._engine.reset_prefix_cache()

    def close(self) -> None:
        """Free the weights and the KV cache. A later `generate` or `chat` loads them again."""
        if self._engine:
            self._engine.close()
            self._engine = None
            gc.collect()
            torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, prompt: Mapping[str, Any], params: SamplingParams) -> Request:
        if "prompt_token_ids" in prompt:
            try:
                tokens = list(map(operator.index, prompt["prompt_token_ids"]))
            except TypeError:
                raise RequestError("A prompt must be text, or a list of token ids.") from None
        elif isinstance(prompt.get("prompt"), str):
            tokens = self.tokenizer.encode(prompt["prompt"])
        else:
            raise RequestError("A prompt given as a dict needs 'prompt' or 'prompt_token_ids'.")
        if not isinstance(salt := prompt.get("cache_salt") or "", str):
            raise RequestError("cache_salt must be text.")
        params = _well_typed(params)
        if grammar := json_grammar(params.response_format):
            self._checker.check(grammar)
        request = Request(next(self._ids), tokens, params, cache_salt=salt, grammar=grammar)
        self.engine.limits.check(request)
        return request

    def _run(self, requests: list[Request]) -> list[Generation]:
        engine = self.engine
        running = {each.id: Generation(each, self.tokenizer, engine.abort) for each in requests}
        try:
            for request in requests:
                engine.add(request)
            while engine.busy:
                for output in engine.step():
                    running[output.request_id].add(output)
        except BaseException:  # After Ctrl-C, the next call must find the engine empty.
            for request in requests:
                engine.abort(request.id)
            # Blocks are published when their step is planned, and that step may never have run.
            engine.reset_prefix_cache()
            raise
        return list(running.values())

    def _result(self, prompt: Mapping[str, Any], generation: Generation) -> RequestOutput:
        request = generation.request
        return RequestOutput(
            request_id=str(request.id),
            prompt=prompt.get("prompt"),
            prompt_token_ids=request.prompt,
            outputs=[self._output(each, request.params) for each in generation.completions],
            num_cached_tokens=generation.cached_tokens,
            prompt_logprobs=generation.prompt_logprobs(self.tokenizer),
            prompt_sampled_logits=generation.prompt_sampled_logits(),
        )

    def _output(self, completion: Completion, params: SamplingParams) -> CompletionOutput:
        tokens, scores = completion.tokens, completion.scores
        logprobs = None
        if params.logprobs is not None:
            logprobs = logprob_tables(tokens, scores, params.logprobs, self.tokenizer)
        return CompletionOutput(
            index=completion.index,
            text=completion.text,
            token_ids=tokens,
            finish_reason=completion.finish_reason,
            stop_reason=completion.stop_reason,
            cumulative_logprob=completion.cumulative_logprob,
            logprobs=logprobs,
            sampled_logits=[each.draws for each in scores] if params.sample_logits else None,
        )


def _well_typed(params: SamplingParams) -> SamplingParams:
    """Check the fields' types, which Python does not. A `max_tokens` of 2.5 is never reached."""

    def plain(value: Any) -> Any:
        return value.tolist() if hasattr(value, "tolist") else list(value)  # numpy, or a range.

    try:
        return msgspec.convert(msgspec.to_builtins(params, enc_hook=plain), SamplingParams)
    except (msgspec.ValidationError, TypeError) as error:
        raise RequestError(f"Bad SamplingParams: {error}.") from None


def _batch(prompts: Any) -> list[Mapping[str, Any]]:
    """Turn one prompt or several, in any accepted form, into a list of dicts."""
    if not hasattr(prompts, "__len__"):
        raise RequestError("prompts must be one prompt, or a list of them.")
    if isinstance(prompts, str | Mapping) or (len(prompts) and isinstance(prompts[0], Integral)):
        prompts = [prompts]
    return [
        prompt
        if isinstance(prompt, Mapping)
        else {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        for prompt in prompts
    ]
