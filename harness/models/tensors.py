"""Reads and writes safetensors files through numpy, without torch."""

import json
import math
import re
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from ml_dtypes import bfloat16
from msgspec import Struct
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tokendyno_errors import CheckpointError

Array = NDArray[Any]
Shape = tuple[int, ...]

INDEX = "model.safetensors.index.json"
NUMPY_TYPES: dict[str, type[np.generic]] = {"F32": np.float32, "F16": np.float16, "BF16": bfloat16}


class StoredTensor(Struct, frozen=True):
    path: Path
    name: str
    dtype: str  # Such as BF16, F8_E4M3 or BOOL. `read` takes only the keys of NUMPY_TYPES.
    shape: Shape

    @property
    def bits(self) -> int:
        return int(found[0]) if (found := re.search(r"\d+", self.dtype)) else 8

    def read(self, rows: slice | None = None) -> Array:
        with safe_open(self.path, "numpy") as file:
            values = file.get_slice(self.name)[rows] if rows else file.get_tensor(self.name)
            return np.asarray(values)


def weight_files(folder: Path) -> list[Path]:
    """Return the weight files, by the index if any: some repositories hold a second copy."""
    if not (folder / INDEX).exists():
        single = folder / "model.safetensors"
        return [single] if single.exists() else sorted(folder.glob("*.safetensors"))
    try:
        names = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
    except (ValueError, KeyError, TypeError, AttributeError):
        raise CheckpointError(f"{folder / INDEX} is damaged: it has no weight_map.") from None
    return [folder / name for name in sorted(set(names))]


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118 - It is not iterable.
                    part = file.get_slice(name)
                    shape = tuple(part.get_shape())
                    tensors[name] = StoredTensor(path, name, part.get_dtype(), shape)
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error}.") from None
        except SafetensorError as error:
            raise CheckpointError(
                f"{path} is cut short or is not a safetensors file ({error}). Download it again, "
                "or run `git lfs pull` if it came from git."
            ) from None
    return tensors


def write_bfloat16(path: Path, shapes: Mapping[str, Shape], chunks: Iterable[Array]) -> None:
    """Stream the tensors of `shapes` to a file, from `chunks` of their values in that order.

    The safetensors package would need every tensor in memory at once.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, end)}
    encoded = msgspec.json.encode(header)
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for chunk in chunks:
            file.write(chunk.view(np.uint16).data)
