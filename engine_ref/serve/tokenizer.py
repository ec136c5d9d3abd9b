"""Reads a checkpoint's tokenizer.json, to turn text into ids and ids into bytes."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from engine_ref.errors import ModelError, RequestError

# Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards.
PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
BYTE_OF_CHARACTER = {chr(byte): byte for byte in PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - PRINTABLE))
}
BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Encoding takes about 200 times a text's size in memory, so a long one is counted in pieces.
PIECE_CHARACTERS = 16_384
TOKENS_ADDED_BY_A_CUT = 16  # The most that cutting through one token can add to the count.


class Tokenizer:
    """Encodes and spells tokens. Without tokenizer.json, prompts must be ids and text is empty."""

    def __init__(self, folder: Path) -> None:
        self.backend = _load(folder / "tokenizer.json")
        decoder = self.backend.decoder if self.backend else None
        spell = _speller(json.loads(decoder.__getstate__()) if decoder else {})
        self.tabulated = spell is not None or self.backend is None

        vocabulary: dict[str, int] = self.backend.get_vocab() if self.backend else {}
        added = self.backend.get_added_tokens_decoder() if self.backend else {}
        spell = spell or str.encode
        self.spellings = {token: spell(piece) for piece, token in vocabulary.items()}
        self.special: dict[int, str] = {
            token: entry.content for token, entry in added.items() if entry.special
        }
        # The tokens that a grammar can name only by id. This is llguidance's rule for them.
        self.markers: dict[str, int] = {
            entry.content: token
            for token, entry in added.items()
            if entry.special or (entry.content[0], entry.content[-1]) == ("<", ">")
        }
        # What each token adds to generated text, for those that hold whole characters.
        self.texts = {
            token: "" if token in self.special else text
            for token, spelling in self.spellings.items()
            if "\ufffd" not in (text := spelling.decode(errors="replace"))
        }

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if self.backend is None:
            raise RequestError("The model has no tokenizer.json. Give the prompt as token ids.")
        try:  # Unlike `encode`, the batch call lets go of the GIL.
            [encoding] = self.backend.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
        except TypeError:
            raise RequestError("The prompt holds a lone surrogate, which is not text.") from None
        return list(encoding.ids)

    def surely_exceeds(self, text: str, tokens: int) -> bool:
        """Tell whether a text has more than so many tokens, reading only as far as needed."""
        at_least = 0
        for start in range(0, len(text), PIECE_CHARACTERS):
            at_least += len(self.encode(text[start : start + PIECE_CHARACTERS], False))
            at_least -= TOKENS_ADDED_BY_A_CUT
            if at_least > tokens:
                return True
        return False

    def special_within(self, texts: Sequence[str]) -> dict[int, str]:
        """Give the special tokens that these texts spell out."""
        joined = "\0".join(texts)
        return {token: text for token, text in self.special.items() if text in joined}

    def decode(self, tokens: list[int]) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=False)) if self.backend else ""

    def name(self, token: int) -> str:
        """Spell a token as logprobs show it.

        Part of a character is spelt in bytes, as by OpenAI.
        """
        spelling = self.spellings.get(token)
        if spelling is None:
            return f"token_id:{token}"
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


def _load(path: Path) -> Any:
    if not path.exists():
        return None
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"Cannot read {path}: {error}.") from None
    # Some checkpoints keep their training run's settings, which would cut prompts silently.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _speller(decoder: dict[str, Any]) -> Callable[[str], bytes] | None:
    """Give a function from a token to its bytes, if those do not depend on its neighbours."""
    steps = decoder.get("decoders", [decoder])
    kinds = [step.get("type") for step in steps]
    if kinds == ["ByteLevel"]:
        return _spell_byte_level
    # "Strip" drops the space that opens a text, and a continuation opens none.
    sentencepiece = [kind for kind in kinds if kind != "Strip"] == [
        "Replace",
        "ByteFallback",
        "Fuse",
    ]
    if sentencepiece and steps[0].get("pattern") == {"String": "▁"}:
        return _spell_sentencepiece
    return None


def _spell_byte_level(piece: str) -> bytes:
    try:
        return bytes(map(BYTE_OF_CHARACTER.__getitem__, piece))
    except KeyError:  # An added token, written as plain text.
        return piece.encode()


def _spell_sentencepiece(piece: str) -> bytes:
    byte = BYTE_TOKEN.fullmatch(piece)
    return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()
