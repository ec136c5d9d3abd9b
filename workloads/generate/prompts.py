"""Turns requests into prompts of exactly their length, as token ids, text or chat messages."""

import hashlib
from functools import lru_cache
from pathlib import Path

import numpy as np
from msgspec.structs import asdict
from numpy.typing import NDArray

from tokendyno_errors import WorkloadError
from workloads.body import Json
from workloads.generate.images import picture_url
from workloads.generate.vocabulary import load_tokenizer, vocabulary_of
from workloads.request import Request

LAP_MARK_WORDS = 3
BLOCKS_KEPT = 2048
KEPT_BLOCK_TOKENS = 512  # Longer blocks would fill the memory, and a prompt has few of them.
INPUT_STRIDE = 2053  # A prime above the largest batch, so that first tokens still differ.


class Prompts:
    """Makes prompts from only the nonce, the request and its index, so every process agrees.

    `overhead` is how many tokens the server adds to a text prompt, such as a chat template's.
    Made-up text is that much shorter. By default it is what the tokenizer itself adds.
    `mark_first_lap` makes the user's own text differ by nonce, as made-up text does.
    """

    def __init__(
        self,
        tokenizer: Path | str | None,
        nonce: str | int,
        overhead: int | None = None,
        mark_first_lap: bool = False,
    ) -> None:
        path = None if tokenizer is None else Path(tokenizer)
        self._tokenizer = None if path is None else load_tokenizer(path)
        self._vocabulary = vocabulary_of(path)
        self._ids = np.array(self._vocabulary.ids)
        self._words = np.array(self._vocabulary.words, dtype=object)
        self._nonce = nonce
        self._mark_first_lap = mark_first_lap
        # An agent's prompt has about a thousand blocks, and its previous prompt had nearly all.
        self._block = lru_cache(BLOCKS_KEPT)(self._stream)
        if overhead is None:
            overhead = self._tokenizer.num_special_tokens_to_add(False) if self._tokenizer else 0
        self._overhead = overhead
        self.exact_text = self._vocabulary.exact  # Whether made-up text has its request's length.

    def ids(self, request: Request, index: int) -> list[int]:
        if request.own_text is None:
            ids: list[int] = self._ids[self._draw(request, index) % len(self._ids)].tolist()
            return ids
        if self._tokenizer is None:
            raise WorkloadError("Text cannot be sent as token ids without a model's tokenizer.")
        return list(self._tokenizer.encode(self.text(request, index)).ids)

    def text(self, request: Request, index: int) -> str:
        if (text := request.own_text) is not None:
            return self.lap_mark(request) + text
        length = max(1, request.input_tokens - self._overhead)
        return self._write(self._draw(request, index)[:length])

    def messages(self, request: Request, index: int) -> list[Json]:
        messages: list[Json] = [asdict(message) for message in request.messages]
        if messages:
            messages[0]["content"] = self.lap_mark(request) + messages[0]["content"]
        else:
            messages = [{"role": "user", "content": self.text(request, index)}]
        if request.images:
            urls = (
                picture_url(size, f"{self._nonce}/{index}/{number}")
                for number, size in enumerate(request.images)
            )
            pictures = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
            messages[-1]["content"] = [*pictures, {"type": "text", "text": messages[-1]["content"]}]
        return messages

    def inputs(self, request: Request, index: int) -> list[str]:
        """Generate a request's inputs to embed, each as a separate prompt."""
        return [
            self.text(Request(input_tokens=length, output_tokens=0), index * INPUT_STRIDE + place)
            for place, length in enumerate(request.inputs)
        ]

    def _write(self, draws: NDArray[np.int64]) -> str:
        return self._vocabulary.write(self._words[draws % len(self._words)].tolist())

    def lap_mark(self, request: Request) -> str:
        """Return words to put before the user's text, so that a later lap misses the cache."""
        if request.lap == 0 and not self._mark_first_lap:
            return ""
        return self._write(self._stream("lap", request.lap, LAP_MARK_WORDS)) + "\n"

    def _draw(self, request: Request, index: int) -> NDArray[np.int64]:
        """Draw a random number per token: first for the shared blocks, then for the rest."""
        family = f"block/{request.lap}"
        parts = [
            (self._block if size <= KEPT_BLOCK_TOKENS else self._stream)(family, block, size)
            for block, size in request.sized_blocks()
        ]
        parts.append(self._stream("own", index, request.input_tokens - sum(request.block_tokens)))
        return np.concatenate(parts)

    def _stream(self, family: str, serial: int, length: int) -> NDArray[np.int64]:
        """Draw seeded random numbers. A shorter draw is a prefix of a longer one."""
        key = f"{self._nonce}/{family}"
        data = hashlib.shake_128(f"{key}/{serial}".encode()).digest(4 * length)
        draws = np.frombuffer(data, dtype="<u4").astype(np.int64)
        # First tokens count upwards, so that neighbours never share even one by chance.
        start = int.from_bytes(hashlib.shake_128(key.encode()).digest(4))
        draws[:1] = (start + serial) % 2**62
        return draws
