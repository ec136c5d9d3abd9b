"""Amounts of memory and disk, in the binary units that engines and drivers use."""

MIB, GIB = 1 << 20, 1 << 30
BYTES_PER_VALUE = {"float32": 4, "float16": 2, "bfloat16": 2}


def binary_size(size_bytes: int) -> str:
    return f"{size_bytes / GIB:,.1f} GiB" if size_bytes >= GIB else f"{size_bytes / MIB:,.1f} MiB"
