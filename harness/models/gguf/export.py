"""Exports a checkpoint to GGUF, so that llama.cpp runs the same weights as the other engines.

A faithful export is fit to deploy. The other kind gives no text for tokens that hold part of a
character, so that no reply to a random prompt can fail.

Quantised files are made from a GGUF file by llama.cpp's llama-quantize. All of them are cached.
"""

import hashlib
import json
import math
import os
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode
from msgspec import Struct
from tokenizers import Tokenizer

from harness.models.config import Config
from harness.models.gguf.header import size_of
from harness.models.layers import EMBEDDING, HEAD, head_dim, kv_heads, read_tensors
from harness.models.resolve import Model
from harness.models.staging import make_once
from harness.models.tensors import NUMPY_TYPES, Array, Shape, StoredTensor, stored_tensors
from harness.paths import cache_dir
from tokendyno_errors import CheckpointError

RECIPE = 3  # Raise it when the same checkpoint would give another file.
TENSORS_AHEAD = 4
QUANTISER = "llama-quantize"
LOG_LINES = 3
STORAGE = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
FILE_TYPES = {
    "F32": gguf.LlamaFileType.ALL_F32,
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "BF16": gguf.LlamaFileType.MOSTLY_BF16,
}
ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
# llama.cpp knows ways of splitting text by name. Each is told by a piece of its pattern.
SPLIT_PATTERNS = {
    r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*": "llama-bpe",
    r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*": "qwen2",
    r"\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*": "tekken",
}


class Export(Struct, frozen=True):
    """One tensor to write to the file, with a function that reads it."""

    name: str
    shape: Shape
    storage: str
    read: Callable[[], Array]


def export_refusal(model: Model) -> str | None:
    if reason := _obstacle(model):
        return (
            f"tokendyno cannot write {model.name} as GGUF: {reason}. Download a GGUF file, or make "
            "one with llama.cpp's convert_hf_to_gguf.py, and give it as this engine's own model: "
            "'llamacpp -m FILE.gguf'."
        )
    return None


def gguf_path(model: Model, dtype: str, faithful: bool = False) -> Path:
    """Return the export's cache path, which changes when a local folder's files change."""
    folder = model.weights_folder
    files = sorted(folder.iterdir()) if Path(model.name).expanduser().is_dir() else []
    stamps = [(f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in files if f.is_file()]
    digest = hashlib.sha256(repr((RECIPE, str(folder), stamps)).encode()).hexdigest()[:12]
    stem = re.sub(r"[^\w.]+", "-", Path(model.name).name).strip(".-")[:80] or "model"
    kind = STORAGE[dtype].lower() + ("-faithful" if faithful else "")
    return cache_dir() / "gguf" / f"{stem}-{kind}-{digest}.gguf"


def export_gguf(model: Model, dtype: str, faithful: bool = False) -> Path:
    """Return the cached GGUF file, writing it if needed."""
    if refusal := export_refusal(model):
        raise CheckpointError(refusal)
    assert model.architecture is not None
    path = gguf_path(model, dtype, faithful)
    if path.exists():
        return path
    storage = STORAGE[dtype]
    size_bytes = model.architecture.parameters * np.dtype(NUMPY_TYPES[storage]).itemsize
    write = partial(write_gguf, model.fetched(), storage, faithful=faithful)
    return make_once(path, write, size_bytes, f"exporting {model.name} to GGUF")


def find_quantiser(server: str, path: str | None) -> str:
    """Find llama-quantize beside this server, then on PATH, or return its bare name."""
    found = shutil.which(server, path=path)
    beside = found and shutil.which(QUANTISER, path=Path(found).resolve().parent)
    return beside or shutil.which(QUANTISER, path=path) or QUANTISER


def quantise_refusal(program: str, scheme: str, target: Path) -> str | None:
    if not scheme.isidentifier():
        return f"{scheme!r} is not a type of GGUF file, such as Q8_0 or Q4_K_M."
    if not target.exists() and not shutil.which(program):
        return f"{QUANTISER}, which comes with llama.cpp, is not on PATH."
    return None


def quantised_path(source: Path, scheme: str) -> Path:
    """Return the result's cache path, which changes when a user's source file changes."""
    folder = cache_dir() / "gguf"
    if source.parent == folder:
        return folder / f"{source.stem}-{scheme}.gguf"
    status = source.stat()
    stamp = repr((str(source), status.st_size, status.st_mtime_ns))
    digest = hashlib.sha256(stamp.encode()).hexdigest()[:12]
    return folder / f"{source.stem[:80]}-{digest}-{scheme}.gguf"


def quantise(program: str, source: Callable[[], Path], scheme: str, target: Path) -> Path:
    """Return `target`, writing it if needed. `source` may be slow, so it is called only then."""
    if target.exists():
        return target
    original = source()

    def write(path: Path) -> None:
        done = subprocess.run(
            [program, original, path, scheme],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if done.returncode:
            ending = " ".join(done.stdout.strip().splitlines()[-LOG_LINES:])
            raise CheckpointError(f"{QUANTISER} could not make {scheme} of {original}: {ending}")

    doing = f"quantising to {scheme} with {QUANTISER}"
    return make_once(target, write, size_of(original) // 2, doing, size_is_known=False)


def write_gguf(model: Model, storage: str, path: Path, faithful: bool = False) -> None:
    config, tokenizer = model.config, model.tokenizer
    assert tokenizer is not None
    exports = list(_exports(model.folder, config, storage))
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.model_type]])
    try:
        writer.add_name(model.name)
        writer.add_file_type(FILE_TYPES[storage])
        _add_shapes(writer, config)
        _add_vocabulary(writer, tokenizer, config, faithful)
        for export in exports:
            kind = np.dtype(NUMPY_TYPES[export.storage])
            size_bytes = math.prod(export.shape) * kind.itemsize
            raw_dtype = gguf.GGMLQuantizationType[export.storage]
            writer.add_tensor_info(export.name, export.shape, kind, size_bytes, raw_dtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for values in _read_ahead(exports):
            writer.write_tensor_data(values)
    finally:
        writer.close()


def interleave(rows: Array, head_dim: int) -> Array:
    """Reorder the rows of q or k from transformers' rope layout to llama.cpp's.

    transformers pairs dimension i of a head with i + half, and llama.cpp pairs 2i with 2i + 1.
    Without this, a model's text still reads well but is wrong.
    """
    return rows.reshape(-1, 2, head_dim // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def _obstacle(model: Model) -> str | None:
    config = model.config
    is_plain = config.hidden_act == "silu" and not (
        config.mlp_bias or model.scheme or model.unknown
    )
    is_decoder = all(name.endswith("ForCausalLM") for name in config.architectures)
    if config.model_type not in ARCHITECTURES or not is_plain or not is_decoder:
        return "it exports only dense, unquantised Llama, Mistral, Qwen2 and Qwen3 models"
    if config.model_type == "qwen3" and config.attention_bias:
        return "llama.cpp's Qwen3 has no attention bias"
    rope = config.rope
    if rope.rope_type not in ("default", "linear", "llama3", "yarn"):
        return f"it does not export rope scaling of the kind {rope.rope_type!r}"
    is_plain_yarn = (rope.beta_fast, rope.beta_slow, rope.truncate) == (32, 1, True)
    if rope.attention_factor or rope.mscale or not is_plain_yarn:
        return "its YaRN settings are not the usual ones"
    if rope.rope_type == "llama3" and config.model_type != "llama":
        return "llama.cpp has llama3 rope scaling only for Llama"
    if model.tokenizer is None or not _is_byte_level_bpe(model.tokenizer):
        return "its tokenizer is not a byte-level BPE in a tokenizer.json"
    return None


@cache  # Planning asks many times, and the file is large.
def _is_byte_level_bpe(tokenizer: Path) -> bool:
    return read_byte_level_bpe(tokenizer) is not None


def _add_shapes(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.context or 0)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(kv_heads(config))
    writer.add_key_length(head_dim(config))
    writer.add_value_length(head_dim(config))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(head_dim(config))
    writer.add_rope_freq_base(config.rope.rope_theta)
    if config.rope.rope_type in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(config.rope.rope_type))
        writer.add_rope_scaling_factor(config.rope.factor)
        writer.add_rope_scaling_orig_ctx_len(_original_context(config))


def _exports(folder: Path, config: Config, storage: str) -> Iterator[Export]:
    stored = stored_tensors(folder)
    architecture = ARCHITECTURES[config.model_type]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    if config.rope.rope_type == "llama3":
        divisors = partial(_llama3_divisors, config)
        yield Export("rope_freqs.weight", (head_dim(config) // 2,), "F32", divisors)
    if config.tie_word_embeddings and HEAD in stored:
        stored.setdefault(EMBEDDING, stored[HEAD])  # transformers ties them either way.
    for wanted in read_tensors(config):
        name, shape = wanted.name, wanted.shape
        tensor = stored.get(name)
        if tensor is None or tensor.shape != shape or tensor.dtype not in NUMPY_TYPES:
            raise CheckpointError(
                f"The safetensors files in {folder} lack {name} as a 16- or 32-bit tensor of "
                f"shape {shape}, which config.json implies."
            )
        rotates = architecture == gguf.MODEL_ARCH.LLAMA and re.search(r"\.[qk]_proj\.", name)
        kind = storage if len(shape) == 2 else "F32"  # ggml wants norms and biases in float32.
        read = partial(_read, tensor, kind, head_dim(config) if rotates else None)
        yield Export(str(names.get_name(name, (".weight", ".bias"))), shape, kind, read)


def _read(tensor: StoredTensor, storage: str, rope_head_dim: int | None) -> Array:
    values = tensor.read().astype(NUMPY_TYPES[storage], copy=False)
    return interleave(values, rope_head_dim) if rope_head_dim else values


def _read_ahead(exports: Iterable[Export]) -> Iterator[Array]:
    """Yield the tensors in order, reading a few ahead so that memory use stays small."""
    with ThreadPoolExecutor(min(TENSORS_AHEAD, os.cpu_count() or 1)) as pool:
        pending: deque[Future[Array]] = deque()
        for export in exports:
            pending.append(pool.submit(export.read))
            if len(pending) > TENSORS_AHEAD:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _llama3_divisors(config: Config) -> Array:
    """Return each rope frequency's divisor, from 1 (fastest) to `factor` (slowest)."""
    rope = config.rope
    frequencies = rope.rope_theta ** -(np.arange(0, head_dim(config), 2) / head_dim(config))
    turns = _original_context(config) * frequencies / (2 * math.pi)
    kept = np.interp(turns, (rope.low_freq_factor, rope.high_freq_factor), (0, 1))
    return np.asarray(1 / (kept + (1 - kept) / rope.factor), np.float32)


def _original_context(config: Config) -> int:
    return config.rope.original_max_position_embeddings or config.max_position_embeddings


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


def _add_vocabulary(
    writer: gguf.GGUFWriter, tokenizer_path: Path, config: Config, faithful: bool
) -> None:
    raw = read_byte_level_bpe(tokenizer_path)
    assert raw is not None
    tokens, types = _tokens(raw, config.vocab_size, faithful)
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


def _tokens(raw: dict[str, Any], vocab_size: int, faithful: bool) -> tuple[list[str], list[int]]:
    known = {at: (token, gguf.TokenType.NORMAL) for token, at in raw["model"]["vocab"].items()}
    # llama-server fails a request whose text is not valid UTF-8. An unused token is sampled and
    # read like any other but has no text, so this costs no time and changes no token.
    if not faithful:
        known |= {at: (known[at][0], gguf.TokenType.UNUSED) for at in partial_tokens(raw)}
    for added in raw.get("added_tokens", ()):
        kind = gguf.TokenType.CONTROL if added.get("special") else gguf.TokenType.USER_DEFINED
        known[added["id"]] = (added["content"], kind)
    entries = [known.get(at, (f"[PAD{at}]", gguf.TokenType.UNUSED)) for at in range(vocab_size)]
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
