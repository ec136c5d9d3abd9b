"""Writes a `synthetic:` checkpoint: a folder that transformers and vLLM load like any other.

The tokenizer is a byte-level BPE, padded to size with ASCII words. Every word is a space and some
letters, and is the merge of a shorter word and one letter. So any run of words encodes back to the
same ids, and any other text encodes byte by byte.

The weights are seeded and random, but behave enough like trained ones to be compared. Activations
stay near 1 through every layer, so bfloat16 rounding errors do not grow. Attention is sharp enough
for a wrong rope to change the output. Logits are neither flat nor spiked.

The model writes only words, never half a UTF-8 character or a special token, which some servers
drop or fail on. Channel 0 of the residual stream ensures this: it is positive in every embedding
and larger in those of the other tokens, no layer writes to it, and the final norm negates it.
"""

import json
import math
import os
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import count, islice, product
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from harness.models.architecture import Tensor
from harness.models.config import Config, read_config
from harness.models.layers import EMBEDDING, FINAL_NORM, HEAD, read_tensors, tensor_groups
from harness.models.staging import make_once
from harness.models.tensors import INDEX, NUMPY_TYPES, Array, Shape, write_bfloat16
from harness.paths import cache_dir
from tokendyno_errors import CheckpointError, suggest

PREFIX = "synthetic:"
RECIPE = 1  # Raise it when the same name would give other files, so that no stale copy is used.

SPECIAL_TOKENS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
BOS_ID, EOS_ID = 0, 2
FIRST_WORD_ID = len(SPECIAL_TOKENS) + 256
SPACE = "Ġ"  # As the byte-level alphabet spells it.

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

LOGIT_STD = 2.5
SCORE_STD = 2.0  # Of attention scores, before their softmax.
WORD_MARK, OTHER_MARK = 1 / 8, 2.0  # Channel 0 of an embedding.
OTHER_PENALTY = 40.0  # Roughly what is taken off the logit of a token that is not a word.
CHUNK_VALUES = 1 << 18

COMMON: dict[str, Any] = {
    "head_dim": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
LLAMA = COMMON | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rope_theta": 1e4}
MISTRAL = LLAMA | {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
QWEN3 = COMMON | {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
}
QWEN3_MOE = QWEN3 | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "norm_topk_prob": True,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def _dense(
    family: dict[str, Any],
    layers: int,
    hidden: int,
    heads: tuple[int, int],
    intermediate: int,
    vocabulary: int,
    **other: object,
) -> dict[str, Any]:
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "intermediate_size": intermediate,
        "vocab_size": vocabulary,
    }
    return family | sizes | other


def _experts(count: int, per_token: int, size: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": per_token, "moe_intermediate_size": size}


# The config.json of each model, copied in shape from a real one.
SHAPES = {
    "tiny": _dense(LLAMA, 2, 128, (4, 2), 256, 4096, head_dim=32, max_position_embeddings=32768),
    "tiny-moe": _dense(QWEN3_MOE, 2, 128, (4, 2), 256, 4096, head_dim=32, **_experts(8, 2, 64)),
    "qwen3-0.6b": _dense(QWEN3, 28, 1024, (16, 8), 3072, 151936, tie_word_embeddings=True),
    "qwen3-8b": _dense(QWEN3, 36, 4096, (32, 8), 12288, 151936),
    "qwen3-30b-a3b": _dense(QWEN3_MOE, 48, 2048, (32, 4), 6144, 151936, **_experts(128, 8, 768)),
    "mistral-7b": _dense(
        MISTRAL, 32, 4096, (32, 8), 14336, 32000, max_position_embeddings=32768, sliding_window=4096
    ),
    "llama-3.1-8b": _dense(LLAMA, 32, 4096, (32, 8), 14336, 128256)
    | {"max_position_embeddings": 131072, "rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE},
    "openllama-7b": _dense(
        LLAMA, 32, 4096, (32, 32), 11008, 32000, max_position_embeddings=2048, rms_norm_eps=1e-6
    ),
}
# A third of its layers, so that three engines fit on one card together.
SHAPES["qwen3-30b-a3b-third"] = SHAPES["qwen3-30b-a3b"] | {"num_hidden_layers": 16}


def synthetic_folder(name: str, weights: bool) -> Path:
    """Return the cached checkpoint, writing it if needed. `weights=False` skips them."""
    whole = checkpoint_path(name)
    config = SHAPES[whole.name]
    described = whole.parent / "described" / whole.name
    make_once(described, partial(describe, config), doing=f"making a tokenizer for {name}")
    if not weights:
        return described
    size_bytes = _size_bytes(read_config(described))
    doing = f"writing random weights for {name}"
    return make_once(whole, partial(write_checkpoint, config), size_bytes, doing)


def checkpoint_path(name: str) -> Path:
    shape = name.lower().removeprefix(PREFIX)
    if shape not in SHAPES:
        raise CheckpointError(f"There is no synthetic model {shape!r}. {suggest(shape, SHAPES)}")
    return cache_dir() / f"synthetic-v{RECIPE}" / shape


def describe(config: dict[str, object], folder: Path) -> None:
    """Write everything but the weights."""
    folder.mkdir()
    token_ids = {"bos_token_id": BOS_ID, "eos_token_id": EOS_ID}
    (folder / "config.json").write_text(json.dumps(config | token_ids, indent=2))
    (folder / "generation_config.json").write_text(json.dumps(token_ids, indent=2))
    shapes = read_config(folder)
    write_tokenizer(folder, shapes.vocab_size, shapes.max_position_embeddings)


def write_checkpoint(config: dict[str, object], folder: Path) -> None:
    """Write the whole checkpoint, with one file per layer so that threads can share it."""
    describe(config, folder)
    model = read_config(folder)
    groups = [_shapes(group) for group in tensor_groups(model)]
    files = [f"model-{at + 1:05}-of-{len(groups):05}.safetensors" for at in range(len(groups))]

    def write(file: str, group: dict[str, Shape]) -> None:
        chunks = (chunk for name, shape in group.items() for chunk in draw(name, shape, model))
        write_bfloat16(folder / file, group, chunks)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write, files, groups))
    places = {name: file for file, group in zip(files, groups, strict=True) for name in group}
    index = {"metadata": {"total_size": _size_bytes(model)}, "weight_map": places}
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def _shapes(tensors: list[Tensor]) -> dict[str, Shape]:
    return {
        tensor.name.replace(".experts.0.", f".experts.{copy}."): tensor.shape
        for tensor in tensors
        for copy in range(tensor.copies)
    }


def _size_bytes(config: Config) -> int:
    return 2 * sum(tensor.values for tensor in read_tensors(config))


def write_tokenizer(folder: Path, vocab_size: int, context: int) -> None:
    words = list(islice(_words(), vocab_size - FIRST_WORD_ID))
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIAL_TOKENS))
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": SPECIAL_TOKENS[BOS_ID],
        "eos_token": SPECIAL_TOKENS[EOS_ID],
        "add_bos_token": False,
        "clean_up_tokenization_spaces": False,
        "model_max_length": context,
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))


def _words() -> Iterator[str]:
    for length in count(1):
        for letters in product(ascii_lowercase, repeat=length):
            yield SPACE + "".join(letters)


def draw(name: str, shape: Shape, config: Config) -> Iterator[Array]:
    """Yield one tensor's bfloat16 values, a few rows at a time, seeded by its name."""
    bits = np.random.SFC64(zlib.crc32(name.encode()))
    if len(shape) == 1:
        yield _rounded(_vector(name, shape[0], np.random.Generator(bits)))
        return
    rows, columns = shape
    # Looking 16 random bits up in a table is several times faster than drawing and rounding.
    table = _normal_table(_std(name, columns, config))
    step = max(1, CHUNK_VALUES // columns)
    for first in range(0, rows, step):
        size = min(step, rows - first) * columns
        indices = bits.random_raw(math.ceil(size / 4)).view(np.uint16)[:size]
        chunk = table.take(indices).reshape(-1, columns)
        if name in (EMBEDDING, HEAD):
            is_word = np.arange(first, first + len(chunk)) >= FIRST_WORD_ID
            chunk[:, 0] = np.where(is_word, WORD_MARK, OTHER_MARK)
        elif first == 0 and _writes_residual(name):
            chunk[0] = 0
        yield chunk


def _writes_residual(name: str) -> bool:
    return name.endswith(("o_proj.weight", "down_proj.weight"))


def _std(name: str, fan_in: int, config: Config) -> float:
    if name in (EMBEDDING, HEAD):
        return 1.0
    if name.endswith(("q_proj.weight", "k_proj.weight")):
        return math.sqrt(SCORE_STD / fan_in)
    if _writes_residual(name):
        return math.sqrt(2 / config.num_hidden_layers / fan_in)
    return math.sqrt(1 / fan_in)


def _vector(name: str, size: int, random: np.random.Generator) -> Array:
    if name.endswith(".bias"):
        return random.normal(0, 0.2, size) * (np.arange(size) > 0)
    weight = random.uniform(0.8, 1.2, size)
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        weight *= math.sqrt(SCORE_STD)
    elif name == FINAL_NORM:
        # Without the signs, a tied head would find its own input and repeat it for ever.
        weight *= random.choice((-1, 1), size) * LOGIT_STD / math.sqrt(size)
        weight[0] = -OTHER_PENALTY / (WORD_MARK * OTHER_MARK)
    return weight


@lru_cache(maxsize=16)
def _normal_table(std: float) -> Array:
    half = np.random.Generator(np.random.SFC64(0)).standard_normal(1 << 15) * std
    return _rounded(np.concatenate([half, -half]))


def _rounded(values: Array) -> Array:
    return values.astype(np.float32).astype(NUMPY_TYPES["BF16"])
