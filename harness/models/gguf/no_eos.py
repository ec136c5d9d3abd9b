"""Copies a GGUF file so that no token ends an answer, for servers without ignore_eos.

The model then writes its end token and goes on, as other engines do with ignore_eos.
"""

import re
import shutil
import zlib
from functools import partial
from pathlib import Path

from gguf import GGUFReader, GGUFValueType

from harness.models.gguf.header import END_TOKEN
from harness.models.staging import make_once
from harness.paths import cache_dir

RECIPE = 2  # Raise it when the same file would give another copy.
END_KEYS = ("eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id")
# The byte 0xFF, as BPE and SentencePiece name it. No text holds it, so no trained model writes it.
NEVER_WRITTEN = ("ÿ", "<0xFF>")


def disguised(text: str) -> str:
    """Rename each end token in the text as the copy does, keeping its length and brackets."""
    return END_TOKEN.sub(lambda token: re.sub("[a-z]", "x", token[0], count=1), text)


def endless_copy(original: Path) -> Path:
    stat = original.stat()
    stamp = zlib.crc32(f"{RECIPE} {original} {stat.st_mtime_ns}".encode())
    path = cache_dir() / "gguf" / f"{original.stem}-endless-{stamp:08x}.gguf"
    doing = f"taking the end tokens out of a copy of {original.name}"
    return make_once(path, partial(_write, original), stat.st_size, doing, size_is_known=False)


def _write(original: Path, path: Path) -> None:
    shutil.copyfile(original, path)
    file = GGUFReader(path, "r+")
    tokens = file.fields["tokenizer.ggml.tokens"]
    end_id = len(tokens.data) - 1  # There has to be one.
    for token_id, part in enumerate(tokens.data):
        name = bytes(tokens.parts[part]).decode(errors="replace")
        if END_TOKEN.fullmatch(name):
            tokens.parts[part][:] = list(disguised(name).encode())
        elif name in NEVER_WRITTEN:
            end_id = token_id
    for key in END_KEYS:
        if field := file.get_field(f"tokenizer.ggml.{key}"):
            for part in field.data:
                field.parts[part][:] = end_id
    for name, field in file.fields.items():
        if name.startswith("tokenizer.chat_template") and field.types == [GGUFValueType.STRING]:
            field.parts[-1][:] = list(disguised(field.contents()).encode())
    file.data.flush()
