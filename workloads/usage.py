"""Reads token counts, in a reply or in a log, and gives them one meaning whoever wrote them.

Providers differ in the names of the counts, and in whether the prompt includes cached tokens and
the output includes reasoning. A name gives the documented meaning, and the other counts check it.
"""

import re
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from functools import lru_cache
from typing import Any

from msgspec import Struct

MAX_TOKENS = 2**31 - 1
TOTAL_SLACK_TOKENS = 2  # A total may count start and end tokens that its parts leave out.


class Part(Enum):
    WHOLE_PROMPT = auto()
    INPUT = auto()  # The prompt, without any cached tokens that are counted apart.
    OUTPUT = auto()
    TOTAL = auto()
    CACHED = auto()
    CACHED_APART = auto()
    WRITTEN = auto()  # Written to a cache.
    WRITTEN_APART = auto()
    OTHER_INPUT = auto()  # It is added to the prompt if the total has room for it.
    REASONING = auto()
    REASONING_APART = auto()


# Case and punctuation do not matter. Of two names for one count, the earlier is read.
SPELLINGS = {
    # OpenRouter's records, OpenAI and those that copy it, Gemini, Ollama, Cohere, OpenInference.
    Part.WHOLE_PROMPT: """native_tokens_prompt tokens_prompt prompt_tokens promptTokenCount
        prompt_eval_count tokens.input_tokens billed_units.input_tokens prompt""",
    # Anthropic, OpenAI's Responses, Bedrock, OpenTelemetry, Langfuse.
    Part.INPUT: "input_tokens inputTokenCount input",
    Part.OUTPUT: """native_tokens_completion tokens_completion completion_tokens output_tokens
        candidatesTokenCount outputTokenCount eval_count tokens.output_tokens
        billed_units.output_tokens generation_token_count completion output""",
    Part.TOTAL: "total_tokens totalTokenCount total",
    Part.CACHED: """prompt_tokens_details.cached_tokens input_tokens_details.cached_tokens
        prompt_cache_hit_tokens cachedContentTokenCount num_cached_tokens native_tokens_cached
        cached_tokens cached_input_tokens cache_read_tokens input_token_details.cache_read
        prompt_details.cache_read""",
    Part.CACHED_APART: """cache_read_input_tokens cacheReadInputTokenCount input_cached_tokens
        input_cache_read""",
    Part.WRITTEN: """prompt_tokens_details.cache_write_tokens cache_write_tokens
        input_tokens_details.cache_write_tokens input_token_details.cache_creation
        prompt_details.cache_write""",
    Part.WRITTEN_APART: """cache_creation_input_tokens cacheWriteInputTokens
        cacheWriteInputTokenCount input_cache_creation input_cache_write_tokens""",
    Part.OTHER_INPUT: """toolUsePromptTokenCount input_audio_tokens input_image_tokens input_audio
        input_cache_creation_5m input_cache_creation_1h""",
    Part.REASONING: """completion_tokens_details.reasoning_tokens reasoning_tokens
        output_tokens_details.reasoning_tokens output_tokens_details.thinking_tokens
        completion_tokens_details.thinking_tokens native_tokens_reasoning reasoning.output_tokens
        output_token_details.reasoning completion_details.reasoning""",
    Part.REASONING_APART: "thoughtsTokenCount output_reasoning_tokens output_reasoning",
}
# What may stand before a count's name. Before a name such as "input", only the first kind may.
_USAGE_OBJECT = re.compile(r".*(?:usage(?:metadata|details|object)?|llmtokencount)")
_OTHER_HOLDER = re.compile(r"(?:response(?:body)?)?(?:meta)?|data|input|output")
_OPENTELEMETRY = "genaiusage"  # Its input includes the cached tokens, under Anthropic's names.


class Usage(Struct, frozen=True, gc=False):
    """A count is None where it is missing or impossible."""

    prompt: int | None = None  # It includes the cached tokens.
    output: int | None = None  # It includes the reasoning.
    cached: int | None = None
    reasoning: int | None = None
    total_too_low: bool = False  # The total is under the prompt plus the output.


def read_usage(usage: Mapping[str, Any] | None) -> Usage:
    """Read a reply's `usage` object."""
    counts = dict(_counts_in(usage or {}, "usage"))
    return reconcile(count_keys(tuple(counts)), counts)


@lru_cache(maxsize=1024)
def count_keys(keys: tuple[str, ...]) -> dict[str, Part]:
    """Find the counts among some keys, which are nested names in lowercase letters and digits."""
    found: dict[str, Part] = {}
    for part, names in SPELLINGS.items():
        for name in names.split():
            ending, is_one_word = _key(name), name.isalpha() and name.islower()
            for key in (key for key in keys if key.endswith(ending)):
                holder = key.removesuffix(ending)
                if holder.endswith(_OPENTELEMETRY) and part is Part.INPUT:
                    found.setdefault(key, Part.WHOLE_PROMPT)
                elif _USAGE_OBJECT.fullmatch(holder) or (
                    not is_one_word and _OTHER_HOLDER.fullmatch(holder)
                ):
                    found.setdefault(key, part)
    return found


def reconcile(parts: Mapping[str, Part], counts: Mapping[str, int]) -> Usage:
    """Work out the whole prompt and the whole output from counts under the keys of `parts`."""
    given: dict[Part, int] = {}
    for key, part in parts.items():
        if key in counts and (part is Part.OTHER_INPUT or not given.get(part)):
            given[part] = given.get(part, 0) + counts[key]  # A gateway that cannot count writes 0.

    def first(*wanted: Part) -> int:
        return next(filter(None, map(given.get, wanted)), 0)

    prompt, output = first(Part.WHOLE_PROMPT, Part.INPUT), first(Part.OUTPUT)
    cached = first(Part.CACHED, Part.CACHED_APART)
    reasoning = first(Part.REASONING, Part.REASONING_APART)
    in_cache = cached + first(Part.WRITTEN, Part.WRITTEN_APART)
    # What the total holds beyond the prompt and the output. None: there is no total to check.
    rest = first(Part.TOTAL) - prompt - output if first(Part.TOTAL) and prompt + in_cache else None

    named_apart = not first(Part.WHOLE_PROMPT, Part.CACHED, Part.WRITTEN)
    if rest is None or rest < 0:
        cache_is_apart = named_apart
    else:
        cache_is_apart = rest >= in_cache if named_apart else in_cache in (rest, rest - reasoning)
    added = in_cache if cache_is_apart or in_cache > prompt else 0
    if rest is not None and rest >= added + first(Part.OTHER_INPUT):
        added += first(Part.OTHER_INPUT)

    if rest is not None and rest - added > (0 if reasoning else TOTAL_SLACK_TOKENS):
        output, reasoning = output + rest - added, max(reasoning, rest - added)
    elif reasoning > output or (rest is None and first(Part.REASONING_APART)):
        output += reasoning
    return Usage(
        prompt=valid_count(prompt + added) or None,
        output=valid_count(output) or None,
        cached=cached if given.keys() & {Part.CACHED, Part.CACHED_APART} else None,
        reasoning=reasoning or None,
        total_too_low=rest is not None and rest < -TOTAL_SLACK_TOKENS,
    )


def valid_count(tokens: object) -> int | None:
    """Return a count, which a gateway may write as 20.0 or "20", or None if it is impossible."""
    if isinstance(tokens, str) and re.fullmatch(r"[0-9]{1,10}(\.0*)?", tokens):
        tokens = float(tokens)
    if isinstance(tokens, int | float) and 0 <= tokens <= MAX_TOKENS and tokens == int(tokens):
        return int(tokens)
    return None


def _counts_in(fields: Mapping[str, Any], holder: str, depth: int = 1) -> Iterator[tuple[str, int]]:
    for name, value in fields.items():
        if isinstance(value, dict) and depth:
            yield from _counts_in(value, holder + _key(name), depth - 1)
        elif (count := valid_count(value)) is not None:
            yield holder + _key(name), count


@lru_cache(maxsize=1024)
def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())
