"""Reads the token counts of a `usage` object, in a reply or in a log, whoever wrote it."""

from msgspec import Struct

MAX_TOKENS = 2**31 - 1


class Details(Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    thinking_tokens: int | None = None


class Usage(Struct, gc=False):
    """The fields are the providers' spellings. The properties mean the same for all of them.

    A property is None where the count is missing or impossible.
    """

    # OpenAI's chat, completions and embeddings.
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None
    # OpenAI's Responses and Anthropic's Messages.
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: Details | None = None
    output_tokens_details: Details | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None

    @property
    def prompt(self) -> int | None:
        """Count the whole prompt, including the tokens that came from a cache."""
        total = self.prompt_tokens or self.input_tokens
        if total is not None and not self.prompt_tokens and self.input_tokens_details is None:
            # Anthropic's input_tokens leaves out what was read from the cache or written to it.
            total += (self.cache_read_input_tokens or 0) + (self.cache_creation_input_tokens or 0)
        return valid_count(total) or None  # A gateway that does not count writes zeros.

    @property
    def output(self) -> int | None:
        """Count the generated tokens, including reasoning."""
        return valid_count(self.completion_tokens or self.output_tokens) or None

    @property
    def cached(self) -> int | None:
        details = self.prompt_tokens_details or self.input_tokens_details
        return valid_count(details.cached_tokens if details else self.cache_read_input_tokens)

    @property
    def reasoning(self) -> int | None:
        details = self.completion_tokens_details or self.output_tokens_details or Details()
        return valid_count(details.reasoning_tokens or details.thinking_tokens)

    def update(self, later: "Usage") -> None:
        """Take the counts that a later event of the same stream gives, and keep the others."""
        for name in self.__struct_fields__:
            if (value := getattr(later, name)) is not None:
                setattr(self, name, value)


def valid_count(tokens: int | None) -> int | None:
    return tokens if tokens is not None and 0 <= tokens <= MAX_TOKENS else None
