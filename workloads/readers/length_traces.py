"""Reads traces of token counts: Azure, BurstGPT, Mooncake, Qwen-Bailian and similar tables."""

import re
from collections.abc import Iterator

from workloads.readers import columns
from workloads.readers.columns import Row, RowError, identity, quote
from workloads.readers.fields import Fields
from workloads.request import Request

MOONCAKE_BLOCK_TOKENS = 512
BAILIAN_BLOCK_TOKENS = 16

# A request, with the key by which later turns refer to it in `after` (None if none do).
Keyed = tuple[int | None, Request]


def read_lengths(row: Row, fields: Fields) -> Iterator[Keyed]:
    if fields.is_other_record(row):
        fields.tally["Records left out for having no token counts: {:,}."] += 1
        row.clear()
    else:
        yield None, _request(row, fields, MOONCAKE_BLOCK_TOKENS, after=None)


def read_bailian(row: Row, fields: Fields) -> Iterator[Keyed]:
    parent = identity(row.pop("parentchatid", -1))
    request = _request(row, fields, BAILIAN_BLOCK_TOKENS, after=None if parent == -1 else parent)
    yield identity(row.pop("chatid", None)), request


def _request(row: Row, fields: Fields, block_size: int, after: int | None) -> Request:
    input_tokens = fields.input_tokens(row)
    ids = hash_ids(row)
    blocks = ids if input_tokens else ()
    return fields.request(
        row,
        input_tokens=input_tokens,
        output_tokens=fields.output_tokens(row, optional=False),
        after=after,
        blocks=blocks,
        block_tokens=block_tokens(len(blocks), input_tokens, fields.spec.block_size, block_size),
    )


def hash_ids(row: Row) -> tuple[int, ...]:
    value = row.take(columns.HASH_IDS)
    if value is None:
        return ()
    if isinstance(value, str):  # A list in one cell of a table.
        value = re.findall(r"[\w-]+", value)
    if not isinstance(value, list) or not all(isinstance(id_, int | float | str) for id_ in value):
        raise RowError(f"hash_ids is {quote(value)}, which is not a list of ids.")
    return tuple(map(identity, value))


def block_tokens(count: int, input_tokens: int, stated: int | None, usual: int) -> tuple[int, ...]:
    """Return each block's size. Refuse too few ids, unless the user stated the block size."""
    if count == 0:
        return ()
    size = stated or usual
    last = min(size, input_tokens - (count - 1) * size)
    if last < 1 or (count < input_tokens // size and stated is None):
        raise RowError(
            f"{count:,} hash ids do not suit {input_tokens:,} tokens in blocks of {size:,}. "
            "Add the trace's block_size=N after the file's name."
        )
    return (size,) * (count - 1) + (last,)
