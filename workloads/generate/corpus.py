"""Makes prompts of natural text, because random words mismeasure speculative decoding.

corpus.txt was written for tokendyno by a language model, and is under the project's licence. Being
new, it is not text that a model can recite. Each passage stops in mid-flow, so that a model goes on
with it rather than ending.
"""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

from msgspec.structs import replace

from tokendyno_errors import WorkloadError
from workloads.counting import TokenCounter
from workloads.request import Request

SEPARATOR = "\n\n"
# A draft does badly on new text, and well on text that the prompt already holds.
TASKS = {"continue": "", "rewrite": "\n\nThe same text again, with any mistakes corrected:\n\n"}
WORDS_DROPPED_PER_ROUND = 5


@cache
def passages() -> tuple[str, ...]:
    """Return the corpus as unrelated passages of about 200 to 400 tokens each."""
    text = files("workloads.generate").joinpath("corpus.txt").read_text(encoding="utf-8")
    return tuple(text.rstrip("\n").split("\n%%\n"))


def text_ending_with(index: int) -> str:
    """Join all passages so that this one is last. A prompt of any length is cut from the end."""
    cut = index % len(passages()) + 1
    return SEPARATOR.join(passages()[cut:] + passages()[:cut])


def with_natural_text(requests: Sequence[Request], counter: TokenCounter) -> list[Request]:
    """Give each request as many whole words as fit its length, alternating between the tasks."""
    return [_with_text(request, index, counter) for index, request in enumerate(requests)]


def _with_text(request: Request, index: int, counter: TokenCounter) -> Request:
    round_, passage = divmod(index, len(passages()))
    task, suffix = list(TASKS.items())[(passage + round_) % len(TASKS)]
    words = text_ending_with(passage).split(" ")
    # Each round stops elsewhere, or a draft could learn its answer from the round before.
    del words[len(words) - round_ * WORDS_DROPPED_PER_ROUND % (len(words) // 10) :]

    def tail(count: int) -> str:
        return " ".join(words[-count:]) + suffix

    counts = range(1, min(request.input_tokens, len(words)) + 1)
    fitting = bisect_left(counts, True, key=lambda n: counter.count(tail(n)) > request.input_tokens)
    if fitting == len(words):
        raise WorkloadError(
            f"There is natural text for prompts of about {counter.count(tail(fitting)):,} tokens, "
            f"not {request.input_tokens:,}. For longer ones, give a file of your own."
        )
    written = replace(request, text=tail(max(fitting, 1)), request_class=task)
    return counter.measure(written)
