"""Reads a GGUF file's header. The gguf package's reader takes seconds over a vocabulary."""

import os
import re
import struct
from collections import defaultdict
from pathlib import Path
from typing import Any, BinaryIO

from msgspec import Struct

from harness.models.architecture import Role, Tensor
from harness.models.config import Config, Json, parse_config
from tokendyno_errors import CheckpointError

MAGIC = b"GGUF"
STRING, ARRAY = 8, 9
SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # As `struct` spells them.
MAX_STRING_BYTES = 1 << 26
MAX_LAYERS = 4096  # A longer array belongs to the vocabulary, and only its length is kept.
MAX_DIMENSIONS = 4
SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
# Beside the ids that a file names, llama.cpp ends at special tokens that it knows by name.
END_TOKEN = re.compile(
    r"</s>|<[^<>\s]*(end_?of_?[tu]|end▁of|im_end|\|(end|return|call)\||eo[stm]|fim_pad|repo_?name"
    r"|file_sep)[^<>\s]*>"
)

CONFIG_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.value_length_mla": "v_head_dim",
    "attention.key_length_swa": "swa_head_dim",
    "attention.value_length_swa": "swa_v_head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "attention.kv_lora_rank": "kv_lora_rank",
    "rope.dimension_count": "qk_rope_head_dim",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "ssm.conv_kernel": "conv_kernel",
    "ssm.inner_size": "mamba_d_ssm",
    "ssm.state_size": "state_size",
    "ssm.group_count": "n_groups",
    "shortconv.l_cache": "conv_kernel",
}


class Header(Struct, frozen=True):
    metadata: Json  # Without the architecture's name, which most keys begin with.
    tensors: tuple[Tensor, ...]

    @property
    def file_type(self) -> str:
        """The file's quantisation type, such as F16 or Q4_K_M."""
        from gguf import LlamaFileType

        names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
        stated = self.metadata.get("general.file_type")
        return (isinstance(stated, int) and names.get(stated)) or "unknown GGUF type"


def is_gguf(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def shards_of(path: Path) -> list[Path]:
    """List the files of a model in order, given any one. Most models have only that one."""
    named = SHARD.fullmatch(path.name)
    count = _read_shard(path).metadata.get("split.count") if named else None
    if not named or not isinstance(count, int) or count < 2:
        return [path]
    if count != int(named[2]):
        raise _misnamed(path, count)
    return [path.with_name(f"{named[1]}-{n + 1:05}-of-{named[2]}.gguf") for n in range(count)]


def size_of(path: Path) -> int:
    return sum(shard.stat().st_size for shard in shards_of(path))


def read_header(path: Path) -> Header:
    """Read the header, including the tensors of every shard if the model is split."""
    shards = list(map(_read_shard, shards_of(path)))
    tensors = [tensor for shard in shards for tensor in shard.tensors]
    if isinstance(count := shards[0].metadata.get("split.count"), int) and count > len(shards):
        raise _misnamed(path, count)
    if shards[1:] and shards[0].metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise CheckpointError(f"The shards of {path} are not of one model. Download them again.")
    tied = all(tensor.name != "output.weight" for tensor in tensors)
    with_roles = (Tensor(t.name, t.shape, _role(t, tied), bits=t.bits) for t in tensors)
    return Header(shards[0].metadata, tuple(with_roles))


def gguf_config(header: Header, path: Path) -> Config:
    """Build a config with enough fields to size the cache. The header lists the weights."""
    metadata = header.metadata
    raw = {ours: metadata[key] for key, ours in CONFIG_KEYS.items() if key in metadata}
    pattern = metadata.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        raw["hybrid_layer_pattern"] = [int(slides is True or slides == 1) for slides in pattern]
    elif pattern:
        raw["sliding_window_pattern"] = pattern
    try:
        layers = metadata.get("block_count", 0) - metadata.get("nextn_predict_layers", 0)
        key_dim = metadata.get("attention.key_length_mla", raw.get("head_dim", 0))
        raw |= {
            "model_type": str(metadata.get("general.architecture")).replace("-", "_"),
            "num_hidden_layers": layers,
            "vocab_size": len(metadata.get("tokenizer.ggml.tokens", ())),
            "qk_nope_head_dim": max(key_dim - raw.get("qk_rope_head_dim", 0), 0),
            "use_sliding_window": False,  # llama.cpp slides only by a pattern.
            "state_dtype": "float32",
            "is_encoder": metadata.get("attention.causal") is False,
        }
    except TypeError:
        raise _damaged(path) from None
    return parse_config(raw | _layer_types(header.tensors), path)


def _layer_types(tensors: tuple[Tensor, ...]) -> Json:
    """Infer each layer's kind from the names of its tensors."""
    parts = defaultdict(set)
    for tensor in tensors:
        if found := re.match(r"blk\.(\d+)\.(attn_output|ssm|shortconv)?", tensor.name):
            parts[int(found[1])].add(found[2])
    types = {}
    for index, held in parts.items():
        if held & {"ssm", "shortconv"}:
            attends = "attn_output" in held and "ssm" in held
            types[index] = {"layer_types": ["attention_and_mamba" if attends else "mamba"]}
        elif "attn_output" not in held:
            types[index] = {"layer_types": ["none"]}
    return {"per_layer_config": types, "attn_layer_indices": list(parts) if types else None}


def _role(tensor: Tensor, tied: bool) -> Role:
    if tensor.name == ("token_embd.weight" if tied else "output.weight"):
        return Role.HEAD
    if "_embd." in tensor.name:
        return Role.TABLE
    if "_exps." in tensor.name:
        return Role.EXPERT
    return Role.LINEAR if len(tensor.shape) > 1 else Role.SMALL


def _read_shard(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            *_, tensor_count, count = struct.unpack("<4sIQQ", file.read(24))
            pairs = [(_string(file), _value(file, _integer(file, "I"))) for _ in range(count)]
            tensors = tuple(_tensor(file) for _ in range(tensor_count))
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing. It is one of the model's shards.") from None
    except (struct.error, KeyError, ValueError, OverflowError, OSError, RecursionError):
        raise _damaged(path) from None
    prefix = f"{dict(pairs).get('general.architecture')}."
    return Header({key.removeprefix(prefix): value for key, value in pairs}, tensors)


def _misnamed(path: Path, count: int) -> CheckpointError:
    return CheckpointError(
        f"{path} is one of {count} shards. Keep them in one folder under their own names, which "
        f"end as in -00001-of-{count:05}.gguf."
    )


def _damaged(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} is damaged or cut short. Download it again.")


def _tensor(file: BinaryIO) -> Tensor:
    from gguf import GGML_QUANT_SIZES

    name, dimensions = _string(file), _integer(file, "I")
    if not name or dimensions > MAX_DIMENSIONS:
        raise ValueError(name)
    shape = tuple(_integer(file, "Q") for _ in range(dimensions))
    kind, _offset = _integer(file, "I"), _integer(file, "Q")
    sizes: dict[Any, tuple[int, int]] = GGML_QUANT_SIZES
    if kind not in sizes:  # Of a newer llama.cpp, which may still run the file.
        return Tensor(name, shape)
    block_values, block_bytes = sizes[kind]
    return Tensor(name, shape, bits=8 * block_bytes / block_values)


def _value(file: BinaryIO, kind: int) -> object:
    if kind == STRING:
        return _string(file)
    if kind != ARRAY:
        return struct.unpack(f"<{SCALARS[kind]}", file.read(struct.calcsize(SCALARS[kind])))[0]
    kind, length = _integer(file, "I"), _integer(file, "Q")
    if length <= MAX_LAYERS:
        return [_value(file, kind) for _ in range(length)]
    if kind in SCALARS:
        file.seek(length * struct.calcsize(SCALARS[kind]), os.SEEK_CUR)
    else:
        for _ in range(length):
            _value(file, kind)
    return range(length)


def _string(file: BinaryIO) -> str:
    length = _integer(file, "Q")
    if length > MAX_STRING_BYTES:
        raise ValueError(length)
    return file.read(length).decode(errors="replace")


def _integer(file: BinaryIO, code: str) -> int:
    return int(struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0])
