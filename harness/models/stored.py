"""Checks config.json against the stored tensors, and settles a conflict as transformers does."""

import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from harness.models.config import Config
from harness.models.quantisation import Scheme, named_scheme
from harness.models.tensors import NUMPY_TYPES, StoredTensor, stored_tensors
from harness.precision import format_name
from tokendyno_errors import CheckpointError

TOKEN_TABLE = re.compile(r"(embed_tokens|embeddings|wte)\.weight$")
HEAD = re.compile(r"\blm_head\.")
MATRIX = re.compile(r"(weight|weight_packed|_blocks)$")
SCALES = re.compile(r"scale|absmax|codebook")
ROWS_AT_A_TIME = 4096

Stored = Mapping[str, StoredTensor]


def as_stored(folder: Path, config: Config, scheme: Scheme | None) -> tuple[Config, Scheme | None]:
    """Correct the config and the scheme by the weight files, if those are here and readable."""
    try:
        stored = stored_tensors(folder)
    except CheckpointError:
        stored = {}
    if not stored:
        return config, scheme
    plain = (each.dtype for each in stored.values() if each.dtype in NUMPY_TYPES)
    config = replace(
        config,
        dtype=config.dtype or next(map(format_name, plain), None),
        tie_word_embeddings=config.tie_word_embeddings and not _has_own_head(stored),
    )
    return config, _stored_scheme(folder, stored, scheme)


def _has_own_head(stored: Stored) -> bool:
    """Return whether a head is stored that is more than a copy of the embedding."""
    heads = [each for name, each in stored.items() if HEAD.search(name) and MATRIX.search(name)]
    tables = [each for name, each in stored.items() if TOKEN_TABLE.search(name)]
    if not heads or not tables:
        return False
    changed_ns = max(each.path.stat().st_mtime_ns for each in (heads[0], *tables))
    return not any(_are_equal(heads[0], table, changed_ns) for table in tables)


@cache
def _are_equal(one: StoredTensor, other: StoredTensor, changed_ns: int) -> bool:
    """Compare two tensors in parts. `changed_ns` only keeps a rewritten file from the cache."""
    if one.shape != other.shape or not {one.dtype, other.dtype} <= NUMPY_TYPES.keys():
        return False
    rows = one.shape[0]
    parts = (slice(at, min(at + ROWS_AT_A_TIME, rows)) for at in range(0, rows, ROWS_AT_A_TIME))
    return all(
        np.array_equal(one.read(part).astype(np.float32), other.read(part).astype(np.float32))
        for part in parts
    )


def _stored_scheme(folder: Path, stored: Stored, stated: Scheme | None) -> Scheme | None:
    kinds = {each.dtype for name, each in stored.items() if MATRIX.search(name)}
    narrow = kinds - {*NUMPY_TYPES, "F64"}
    if stated is None and narrow:
        return named_scheme("fp8" if narrow == {"F8_E4M3"} else "quantised")
    is_plain = all(each.dtype in NUMPY_TYPES for each in stored.values())
    # bitsandbytes quantises plain weights as it loads them.
    if (
        stated
        and is_plain
        and stated.name != "bitsandbytes"
        and not any(map(SCALES.search, stored))
    ):
        raise CheckpointError(
            f"The config in {folder} says that the weights are {stated.name}, but no stored tensor "
            "is quantised. Remove quantization_config from config.json, or get the right weights."
        )
    return stated
