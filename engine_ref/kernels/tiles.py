"""Tile sizes for attention and small products: as measured on Hopper, and cut to fit others."""

from typing import NamedTuple


class Card(NamedTuple):
    processors: int
    shared_bytes: int  # That one program may have.
    is_hopper: bool = False  # It runs the kernels of `hopper/`.


class Tile(NamedTuple):
    rows: int  # Query tokens × the query heads of one KV head.
    keys: int
    warps: int
    stages: int  # The block table takes half of them: it needs 5 to have 2 tiles on their way.


class AttentionTiles(NamedTuple):
    prefill: Tile
    prefix: Tile
    decode: Tile
    many_decodes: Tile
    fused_decode: Tile


ATTENTION = AttentionTiles(
    prefill=Tile(256, 64, 16, 5),
    prefix=Tile(64, 64, 4, 5),
    decode=Tile(16, 64, 2, 3),
    many_decodes=Tile(16, 32, 1, 3),
    fused_decode=Tile(16, 128, 8, 1),
)
FP8_ATTENTION = ATTENTION._replace(prefill=Tile(128, 64, 4, 5))
SMALLER = (Tile(128, 32, 4, 5), Tile(64, 32, 4, 2), Tile(32, 32, 4, 2), Tile(16, 16, 4, 2))

USUAL_CHUNKS = 8  # In a step.
SHORT_DECODES, SHORT_ITEMS = 16, 32  # The most in a step that takes the fused kernel.
MANY_DECODES = 128  # From here on, programs of one warp are enough to fill the card.
SMALL_TOKENS, SMALL_FP8_TOKENS = 64, 256  # Past these, torch's products are the faster.
STREAM_BYTES = 208 << 10  # Of shared memory. A short kernel must fit beside the product.

# A decode is split over several programs when there are too few to fill the card.
DECODE_SPLITS = 64  # Work items to aim at with 8 KV heads or more, and the most of one sequence.
ONE_WARP_DECODE_SPLITS = 128  # The same aim for a kernel whose programs are single warps.
SPLIT_POSITIONS = 128  # An item has a whole number of these.

# So is a shared prefix.
PREFIX_ITEMS = 32
PREFIX_PARTS = 8


def decode_splits(usual: int, kv_heads: int) -> int:
    """An item has a program for each KV head, so a model with fewer heads needs more items."""
    return max(usual, usual * 8 // kv_heads)


def fitting(
    best: AttentionTiles, group: int, vector_bytes: int, shared_bytes: int
) -> AttentionTiles:
    """`vector_bytes` is the size of one head's vector, and `group` its KV head's query heads."""

    def fit(tile: Tile) -> Tile:
        smaller = [each._replace(rows=min(each.rows, tile.rows)) for each in SMALLER]
        # Far more tokens than keys would leave most of a short prompt's tiles masked.
        for each in smaller if tile.rows > max(128, 64 * group) else (tile, *smaller):
            buffers = max(2, (each.stages + 1) // 2)  # Each of keys and values.
            if (each.rows + 2 * each.keys * buffers) * vector_bytes <= shared_bytes:
                break
        return each._replace(rows=max(each.rows, padded(group)))

    return AttentionTiles(*map(fit, best))


class MatmulTile(NamedTuple):
    rows: int  # Of the weights.
    tokens: int
    depth: int
    splits: int  # Programs that share a tile's columns.
    stages: int


def matmul_tile(tokens: int, height: int, width: int, itemsize: int, card: Card) -> MatmulTile:
    """About one program a processor, each with much in flight; or, if more, several that fit."""
    processors, shared_bytes, _ = card
    rows, per_tile = 64, min(128, max(16, padded(tokens)))

    def programs() -> int:
        return -(-height // rows) * -(-tokens // per_tile)

    while per_tile > 32 and 2 * programs() <= processors:
        per_tile //= 2
    if programs() > processors and per_tile != 32:
        rows = 128
    splits = 1
    while splits < 4 and width >= 2048 and 2 * splits * programs() <= processors:
        splits *= 2
    is_alone = programs() <= processors
    depth_bytes = 128 if rows + per_tile >= 192 else 512 if is_alone and per_tile == 16 else 256
    room = shared_bytes if is_alone else shared_bytes // 2
    stages = max(2, min(5, room // ((rows + per_tile) * depth_bytes)))
    return MatmulTile(rows, per_tile, depth_bytes // itemsize, splits, stages)


class StreamTile(NamedTuple):
    rows: int  # Of the folded weights.
    tokens: int  # Rows of the folded inputs.
    depth: int
    fold: int  # Rows that each row is read as.
    stages: int
    programs: int


def streaming_pays(tokens: int) -> bool:
    """Say whether Hopper's streaming product is the faster. At other sizes the portable one is."""
    return tokens <= SMALL_TOKENS or 192 < tokens <= SMALL_FP8_TOKENS


def stream_tile(tokens: int, height: int, itemsize: int, card: Card) -> StreamTile:
    """Give each processor at most one program, with nearly all of its shared memory."""
    rows, per_tile, fold = 64, min(128, max(8, padded(tokens))), 1

    def tile_count() -> int:
        return -(-height * fold // rows) * -(-tokens * fold // per_tile)

    if 2 * tile_count() <= card.processors:
        if tokens <= 32:
            fold, per_tile = 2, max(8, padded(2 * tokens))
        else:
            per_tile //= 2
    elif tile_count() > card.processors and tokens > SMALL_TOKENS:
        rows = 128
    depth_bytes = 512 if rows + per_tile <= 96 else 256 if rows + per_tile <= 128 else 128
    budget = STREAM_BYTES - 2 * rows * per_tile  # The result passes through the rest.
    stages = budget // ((rows + per_tile) * depth_bytes)
    rounds = -(-tile_count() // card.processors)
    programs = -(-tile_count() // rounds)
    return StreamTile(rows, per_tile, depth_bytes // itemsize, fold, stages, programs)


class ExpertTile(NamedTuple):
    rows: int  # Of one expert's tokens.
    columns: int
    depth_bytes: int
    warps: int
    stages: int


PIPELINED_EXPERT_TOKENS = 16  # Past this mean for an expert, Hopper's own product is the faster.


def expert_tiles(tokens_per_expert: float, shared_bytes: int) -> tuple[ExpertTile, ExpertTile]:
    """Give the tiles of the gated product and of the one after it."""
    is_roomy = shared_bytes >= 200 << 10
    if tokens_per_expert <= 16:  # Reading the weights is then all the work.
        return ExpertTile(16, 32, 256, 2, 3), ExpertTile(16, 128 if is_roomy else 64, 256, 4, 3)
    if tokens_per_expert <= 48 or not is_roomy:
        return ExpertTile(64, 64, 128, 4, 3), ExpertTile(64, 128, 128, 4, 3)
    return ExpertTile(128, 128, 128, 8, 4), ExpertTile(128, 256, 128, 8, 4)


def padded(size: int) -> int:
    """Triton's blocks are powers of two."""
    return 1 << (size - 1).bit_length()
