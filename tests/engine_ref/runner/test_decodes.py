import numpy as np
import pytest

from engine_ref.kernels import tiles
from engine_ref.runner.decodes import find_prefixes, list_decodes, list_prefixes

BLOCK = 16


def tables(*beginnings, length):
    """A row for each list of leading blocks. The rest of a row is its own."""
    table = np.arange(len(beginnings) * length, dtype=np.int32).reshape(-1, length) + 10_000
    for row, blocks in enumerate(beginnings):
        table[row, : len(blocks)] = blocks
    return table


def found(table, positions):
    rows = np.arange(len(table), dtype=np.int32)
    prefixes = find_prefixes(table, rows, np.array(positions, np.int32), BLOCK)
    return sorted((sorted(prefix.decodes.tolist()), prefix.length) for prefix in prefixes)


def test_long_documents_count_for_more_than_the_short_system_prompt_before_them():
    system, first, second = [*range(8)], [*range(100, 300)], [*range(300, 500)]
    table = tables(*[system + first, system + second] * 3, system, [], length=220)
    assert found(table, [3400] * 8) == [([0, 2, 4], 3328), ([1, 3, 5], 3328)]


def test_what_an_earlier_owner_left_in_a_row_is_not_shared():
    table = tables(*[range(400)] * 4, length=401)
    assert found(table, [6400, 6400, 6400, 200]) == [([0, 1, 2], 6400)]


def test_a_small_saving_is_not_worth_a_kernel():
    assert found(tables(*[range(8)] * 20, length=64), [1000] * 20) == []


@pytest.mark.parametrize("seed", range(30))
def test_the_lists_cover_each_position_once_and_fit_their_room(seed):
    random = np.random.default_rng(seed)
    count, families = random.integers(2, 257), random.integers(1, 100)
    shared = [range(1000 * n, 1000 * n + random.integers(300)) for n in range(-families, 0)]
    beginnings = [shared[n] for n in random.integers(families, size=count)]
    table = tables(*beginnings, length=400)
    positions = np.array(
        [len(each) * BLOCK + random.integers(900) for each in beginnings], np.int32
    )
    prefixes = find_prefixes(table, np.arange(count), positions, BLOCK)

    prefix_items = np.full((tiles.PREFIX_ITEMS + count // 16, 5), -1, np.int32)
    items, sharers = np.full((count + tiles.DECODE_SPLITS, 6), -1), np.zeros(count, np.int32)
    starts = parts = np.zeros(count, np.int32)
    if prefixes:
        starts, parts = list_prefixes(prefixes, 16, prefix_items, sharers)
    list_decodes(starts, positions + 1, parts, items, tiles.DECODE_SPLITS)

    read, merged = np.zeros((count, 400 * BLOCK), int), np.zeros(count, int)
    for first, members, _, start, end in prefix_items[prefix_items[:, 0] >= 0]:
        decodes = sharers[first : first + members]
        assert (table[decodes, : end // BLOCK] == table[decodes[0], : end // BLOCK]).all()
        read[decodes, start:end] += 1
        merged[decodes] += 1
    for token, start, end, _, _, prefix_parts in items[items[:, 0] >= 0]:
        read[token, start:end] += 1
        merged[token] -= prefix_parts
    assert (read == (np.arange(400 * BLOCK) <= positions[:, None])).all()
    assert not merged.any()
