"""Writes a byte-level BPE tokenizer as GGUF metadata."""

import json
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType
from gguf.vocab import bytes_to_unicode
from tokenizers import Tokenizer

from harness.models.config import Config

# llama.cpp knows ways of splitting text by name. Each is told by a piece of its pattern.
SPLIT_PATTERNS = {
    r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*": "llama-bpe",
    r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*": "qwen2",
    r"\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*": "tekken",
}


def read_byte_level_bpe(path: Path) -> dict[str, Any] | None:
    """Return the content of tokenizer.json, or None unless it is a byte-level BPE."""
    try:
        raw: dict[str, Any] = json.loads(path.read_bytes())
        is_bpe = raw["model"].get("type", "BPE") == "BPE" and "merges" in raw["model"]
        return raw if is_bpe and any(step["type"] == "ByteLevel" for step in _steps(raw)) else None
    except (ValueError, KeyError, TypeError):
        return None


def partial_tokens(raw: dict[str, Any]) -> list[int]:
    """Return the ids whose bytes are not valid UTF-8 by themselves."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    added = {token["id"] for token in raw.get("added_tokens", ())}
    partial = []
    for token, token_id in raw["model"]["vocab"].items():
        try:
            bytes(byte_of.get(letter, 0) for letter in token).decode()
        except UnicodeDecodeError:
            partial.append(token_id)
    return sorted(set(partial) - added)


def add_vocabulary(writer: GGUFWriter, tokenizer_path: Path, config: Config) -> None:
    raw = read_byte_level_bpe(tokenizer_path)
    assert raw is not None
    tokens, types = _tokens(raw, config.vocab_size)
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in raw["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_split_name(_steps(raw)))
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(merges)

    settings = _settings(tokenizer_path.parent)
    tokenizer = Tokenizer.from_file(str(tokenizer_path))
    opening = tokenizer.encode("").ids[:1]
    writer.add_add_bos_token(bool(opening))
    ends = [*_named_id(tokenizer, settings.get("eos_token")), *config.eos_token_ids]
    if starts := [*opening, *_named_id(tokenizer, settings.get("bos_token")), *ends]:
        writer.add_bos_token_id(starts[0])
    adders = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, token_id in zip(adders, dict.fromkeys(ends), strict=False):
        add(token_id)
    if template := settings.get("chat_template"):
        writer.add_chat_template(template)


def _tokens(raw: dict[str, Any], vocab_size: int) -> tuple[list[str], list[int]]:
    known = {at: (token, TokenType.NORMAL) for token, at in raw["model"]["vocab"].items()}
    # llama-server fails a request whose text is not valid UTF-8. An unused token is sampled and
    # read like any other but has no text, so this costs no time and changes no token.
    known |= {at: (known[at][0], TokenType.UNUSED) for at in partial_tokens(raw)}
    for added in raw.get("added_tokens", ()):
        kind = TokenType.CONTROL if added.get("special") else TokenType.USER_DEFINED
        known[added["id"]] = (added["content"], kind)
    entries = [known.get(at, (f"[PAD{at}]", TokenType.UNUSED)) for at in range(vocab_size)]
    return [token for token, _ in entries], [int(kind) for _, kind in entries]


def _steps(raw: dict[str, Any]) -> list[dict[str, Any]]:
    pre_tokenizer = raw["pre_tokenizer"] or {"type": None}
    return list(pre_tokenizer.get("pretokenizers") or [pre_tokenizer])


def _split_name(steps: list[dict[str, Any]]) -> str:
    """Guess llama.cpp's name for the pre-tokenizer. Preflight detects a wrong guess."""
    patterns = "".join(step.get("pattern", {}).get("Regex", "") for step in steps)
    for piece, name in SPLIT_PATTERNS.items():
        if piece in patterns:
            return name
    return "smollm" if any(step["type"] == "Digits" for step in steps) else "gpt-2"


def _settings(folder: Path) -> dict[str, Any]:
    path, template = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    settings: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
    if template.exists():
        settings["chat_template"] = template.read_text(encoding="utf-8-sig")
    return settings


def _named_id(tokenizer: Tokenizer, token: str | dict[str, str] | None) -> list[int]:
    text = token.get("content") if isinstance(token, dict) else token
    token_id = tokenizer.token_to_id(text) if text else None
    return [] if token_id is None else [token_id]
