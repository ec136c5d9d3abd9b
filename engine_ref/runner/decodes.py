"""Lists a step's decode attention: the prefixes to read together, and each sequence's own parts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine_ref.kernels import tiles

Ints = NDArray[np.int32]

PREFIX_UNIT = 128  # In positions. It is a multiple of every tile's number of keys.
LEAST_SAVING = 8192  # In positions per step. Reading fewer is quicker than starting a kernel.


class Prefix(NamedTuple):
    decodes: NDArray[np.intp]  # Those that begin with the same blocks.
    length: int

    @property
    def saving(self) -> int:
        return (len(self.decodes) - 1) * self.length


def find_prefixes(table: Ints, rows: Ints, positions: Ints, block_size: int) -> list[Prefix]:
    """Group the decodes by shared prefix, at the one depth that saves the most reading."""
    if positions.sum() < LEAST_SAVING or len(set(table[rows, 0].tolist())) == len(rows):
        return []
    # The prefix cache and forks share whole beginnings, so sorting makes neighbours of sharers.
    blocks = table[rows, : positions.max() // block_size + 1]
    probes = [(1 << power) - 1 for power in range(blocks.shape[1].bit_length())]
    order = np.lexsort(blocks[:, probes[::-1]].T)
    blocks, positions = blocks[order], positions[order]
    differs = blocks[1:] != blocks[:-1]
    differs[:, -1] = True
    # Past a sequence's end, its row holds whatever an earlier owner left.
    common = np.minimum(differs.argmax(1) * block_size, np.minimum(positions[1:], positions[:-1]))
    common -= common % PREFIX_UNIT

    depths = np.sort(common)[::-1]
    savings = depths * np.arange(1, len(depths) + 1)
    if savings.max() < LEAST_SAVING:
        return []
    linked = np.concatenate([[False], common >= depths[savings.argmax()], [False]])
    runs = np.flatnonzero(linked[1:] != linked[:-1]).reshape(-1, 2).tolist()
    return [Prefix(order[first : last + 1], int(common[first:last].min())) for first, last in runs]


def list_prefixes(
    prefixes: Sequence[Prefix], tile_decodes: int, items: Ints, sharers: Ints
) -> tuple[Ints, Ints]:
    """Fill `items` and `sharers`. Give each decode's covered positions and its number of parts."""
    cut = [
        Prefix(prefix.decodes[first : first + tile_decodes], prefix.length)
        for prefix in prefixes
        for first in range(0, len(prefix.decodes), tile_decodes)
    ]
    cut = sorted(cut, key=lambda tile: -tile.saving)[: len(items)]
    most_parts = min(tiles.PREFIX_PARTS, max(1, tiles.PREFIX_ITEMS // len(cut)))
    covered, parts = np.zeros((2, len(sharers)), np.int32)
    listed, first = [], 0
    for decodes, length in cut:
        span = -(-length // (most_parts * PREFIX_UNIT)) * PREFIX_UNIT
        starts = range(0, length, span)
        for part, start in enumerate(starts):
            listed.append((first, len(decodes), part, start, min(start + span, length)))
        sharers[first : first + len(decodes)] = decodes
        covered[decodes], parts[decodes] = length, len(starts)
        first += len(decodes)
    items[: len(listed)] = listed
    return covered, parts


def is_short(positions: list[int]) -> bool:
    """Tell whether the card can run a program for each tile of these decodes at once."""
    if len(positions) > tiles.SHORT_DECODES:
        return False
    return sum(position // tiles.SPLIT_POSITIONS + 1 for position in positions) <= tiles.SHORT_ITEMS


def list_decodes(starts: Ints, ends: Ints, prefix_parts: Ints, items: Ints, splits: int) -> None:
    """Cut the sequences into parts of equal length, if there are too few to fill the card."""
    lengths, unit = ends - starts, tiles.SPLIT_POSITIONS
    least = max(int(lengths.sum()) / splits, int(lengths.max()) / tiles.DECODE_SPLITS)
    span = math.ceil(least / unit) * unit
    order = np.argsort(-lengths)  # The longest go first, so that none runs alone at the end.
    parts = (lengths[order] + (span - 1)) // span
    tokens, first_items = order.repeat(parts), (parts.cumsum() - parts).repeat(parts)
    part = np.arange(len(tokens)) - first_items
    begins = starts[tokens] + part * span
    stops = np.minimum(begins + span, ends[tokens])
    # A sequence's first part takes in what was read of its prefix.
    merged = prefix_parts[tokens] * (part == 0)
    items[: len(tokens)].T[:] = tokens, begins, stops, first_items, parts.repeat(parts), merged
