"""Compiles grammars with llguidance, and works out which tokens each one allows next."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, lru_cache
from itertools import takewhile
from threading import Event
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine_ref.core.plan import Masks, mask_bytes
from engine_ref.errors import RequestError
from engine_ref.model.files import find_model

if TYPE_CHECKING:  # The engine runs without llguidance until a request has a grammar.
    from llguidance import LLExecutor, LLMatcher, LLTokenizer

GRAMMARS_KEPT = 128
MASK_THREADS = 1  # A mask takes microseconds, so waking more threads costs more than it saves.

# llguidance allows a whole slice of the vocabulary at once, if the grammar takes all of it. Its own
# slices start at 10 characters. These shorter ones serve a string that is near its `maxLength`.
SHORT_SLICES = [rf'[^"\\\x00-\x1F\x7F]{{1,{length}}}' for length in (2, 4, 6)]


class Constrained(NamedTuple):
    """A sequence with a grammar, in one step."""

    matcher: "LLMatcher"  # It has read all of the sequence's tokens.
    first_draw: int
    drafts: list[int]
    ends_late: bool  # It may end only where its grammar allows nothing else.


class Grammars:
    def __init__(self, model: str, vocab_size: int, eos_ids: tuple[int, ...]) -> None:
        self._model, self._vocab_size, self._eos_ids = model, vocab_size, eos_ids
        self._compiled: Callable[[str], LLMatcher] = lru_cache(GRAMMARS_KEPT)(self._compile)
        self._background = ThreadPoolExecutor(1)

    @cached_property
    def tokenizer(self) -> "LLTokenizer":
        """The vocabulary as a trie. Building it takes about a second, and holds the GIL."""
        if not self._eos_ids:
            raise RequestError("The model has no end token, so a grammar cannot end its reply.")
        try:
            from llguidance import LLTokenizer

            text = (find_model(self._model) / "tokenizer.json").read_text(encoding="utf-8-sig")
            spaces, *strings = LLTokenizer.json_slices()
            slices = [spaces, *SHORT_SLICES, *strings]
            return LLTokenizer(text, self._vocab_size, list(self._eos_ids), slices)
        except (ImportError, OSError, ValueError) as error:
            raise RequestError(f"This engine cannot apply a grammar here: {error}.") from None

    def matcher(self, grammar: str) -> "LLMatcher":
        """Give a matcher at the grammar's start. Any thread may call this, and it frees the GIL."""
        return self._compiled(grammar).deep_copy()

    def start_masks(
        self, sequences: list[Constrained], buffer: memoryview | None = None
    ) -> Callable[[], Masks]:
        """Start on a mask for each sequence's next token, and for the token after each draft.

        The function that is returned waits for them. Until then, nothing else may use the matchers,
        which are left as they were. After a draft that its grammar forbids, the masks are
        meaningless, since that draft cannot be accepted.
        """
        from llguidance import numpy as masking

        draws: list[int] = []
        ends_late: list[int] = []
        plain, drafted = [], []
        for matcher, first_draw, drafts, is_late in sequences:
            if drafts and (drafts := self._before_end(drafts)):
                drafted.append((matcher, len(draws), drafts))
            else:
                plain.append((matcher, len(draws)))
            if is_late:
                ends_late += range(len(draws), len(draws) + 1 + len(drafts))
            draws += range(first_draw, first_draw + 1 + len(drafts))
        row_bytes = mask_bytes(self._vocab_size)
        size = len(draws) * row_bytes
        masks = Masks(draws, buffer[:size] if buffer else memoryview(bytearray(size)))
        bits = np.frombuffer(masks.bits, np.int32).reshape(len(draws), row_bytes // 4)
        threads, started = self._threads, Event()

        def fill() -> Masks:
            started.set()
            if drafted:
                bits.fill(-1)  # llguidance writes no mask after a draft that is forbidden.
            if plain:
                masking.fill_next_token_bitmask_par(threads, plain, bits)
            if drafted:
                masking.fill_next_token_bitmask_par_with_draft_tokens(threads, drafted, bits)
            if ends_late:
                self._postpone_ends(bits.view(np.uint32), np.array(ends_late))
            return masks

        filled = self._background.submit(fill)
        started.wait()  # This hands over the GIL at once. llguidance frees it while it works.
        return filled.result

    def _before_end(self, drafts: list[int]) -> list[int]:
        """Cut the drafts at the first end token, since nothing follows that."""
        return list(takewhile(lambda token: token not in self._eos_ids, drafts))

    @cached_property
    def _threads(self) -> "LLExecutor":
        from llguidance import LLExecutor

        return LLExecutor(MASK_THREADS)

    def _compile(self, grammar: str) -> "LLMatcher":
        tokenizer = self.tokenizer
        from llguidance import LLMatcher

        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # The first mask is the slowest, so it is prepared here.
        if matcher.is_error():
            cause = matcher.get_error().partition("\n")[0]
            raise RequestError(f"No reply can fit the schema: {cause:.300}.")
        return matcher

    def _postpone_ends(self, bits: NDArray[np.uint32], rows: NDArray[np.intp]) -> None:
        """Forbid the end tokens in those of these masks that allow any other token."""
        ends = np.zeros(bits.shape[1], np.uint32)
        for token in self._eos_ids:
            ends[token // 32] |= 1 << token % 32
        words = np.flatnonzero(ends)
        rows = rows[(bits[rows[:, None], words] & ends[words]).any(1)]
        bits[rows[(bits[rows] & ~ends).any(1)]] &= ~ends
