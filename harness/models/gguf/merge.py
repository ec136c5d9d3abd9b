"""Joins the shards of a GGUF model into one file, for servers that take only one."""

import zlib
from functools import partial
from pathlib import Path

from gguf import GGUFReader, GGUFValueType, GGUFWriter

from harness.models.gguf.header import shards_of, size_of
from harness.models.staging import make_once
from harness.paths import cache_dir

# The writer makes the first three anew, and a whole file has no split.
LEFT_OUT = ("GGUF.", "general.architecture", "general.alignment", "split.")


def in_one_file(path: Path) -> Path:
    """Return the file itself, or a cached copy with all of its shards."""
    shards = shards_of(path)
    if len(shards) == 1:
        return path
    stamp = zlib.crc32(repr([(str(each), each.stat().st_mtime_ns) for each in shards]).encode())
    name = path.name.rsplit("-", 3)[0]
    merged = cache_dir() / "gguf" / f"{name}-merged-{stamp:08x}.gguf"
    doing = f"merging the {len(shards)} shards of {name}"
    return make_once(merged, partial(_write, shards), size_of(path), doing)


def _write(shards: list[Path], path: Path) -> None:
    files = [GGUFReader(shard) for shard in shards]
    fields = files[0].fields
    tensors = [tensor for file in files for tensor in file.tensors]
    writer = GGUFWriter(path, fields["general.architecture"].contents())
    try:
        for name, field in fields.items():
            kind, *inner = field.types
            is_array = kind == GGUFValueType.ARRAY
            if not name.startswith(LEFT_OUT) and (inner or not is_array):  # No array may be empty.
                writer.add_key_value(name, field.contents(), kind, *inner[:1])
        for tensor in tensors:
            data = tensor.data
            writer.add_tensor_info(
                tensor.name, data.shape, data.dtype, data.nbytes, tensor.tensor_type
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in tensors:
            writer.write_tensor_data(tensor.data)
    finally:
        writer.close()
