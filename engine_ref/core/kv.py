"""Manages the KV cache for the scheduler: block tables, shared prefixes and copy-on-write."""

from array import array
from hashlib import sha256

from engine_ref.core.blocks import BlockPool
from engine_ref.core.sequence import Sequence


class PagedKV:
    """Gives a sequence one block at a time, as it grows."""

    can_share = True

    def __init__(self, num_blocks: int, block_size: int, prefix_cache: bool) -> None:
        self.pool = BlockPool(num_blocks)
        self.block_size = block_size
        self.prefix_cache = prefix_cache

    def admit(self, seq: Sequence) -> bool:
        """Take the cached prefix and room for the other known tokens: all of it, or nothing."""
        hits = self._match(seq)
        missing = self.blocks_for(seq) - len(hits)
        revived = sum(self.pool.holders[block] == 0 for block in hits)
        if missing + revived > self.pool.free:
            return False
        for block in hits:
            self.pool.hold(block)
        seq.blocks = hits + [self.pool.allocate() for _ in range(missing)]
        seq.published = len(hits)
        seq.computed = len(hits) * self.block_size
        return True

    def blocks_for(self, seq: Sequence) -> int:
        """Count the blocks that a sequence holds, or would hold once admitted."""
        return len(seq.blocks) or -(-self._room_on_admission(seq) // self.block_size)

    def reserve(self, seq: Sequence, copies: list[tuple[int, int]]) -> bool:
        """Make the next position writable: add a block, or copy one that others hold too."""
        index = seq.computed // self.block_size
        if index < len(seq.blocks) and self.pool.holders[seq.blocks[index]] == 1:
            return True
        if not self.pool.free:
            return False
        block = self.pool.allocate()
        if index == len(seq.blocks):
            seq.blocks.append(block)
            self.publish(seq)
        else:
            copies.append((seq.blocks[index], block))
            self.pool.drop(seq.blocks[index])
            seq.blocks[index] = block
            seq.sent_blocks = min(seq.sent_blocks, index)
        return True

    def extend(self, seq: Sequence, position: int) -> bool:
        """Add blocks until the table reaches this position: all that it takes, or none."""
        missing = position // self.block_size + 1 - len(seq.blocks)
        if missing > self.pool.free:
            return False
        if missing > 0:
            seq.blocks += [self.pool.allocate() for _ in range(missing)]
            self.publish(seq)
        return True

    def fork(self, parent: Sequence, child: Sequence, computed: int) -> None:
        """Let the child start from the parent's first `computed` positions, without a copy.

        Its last block can stay in the prefix cache: if the parent has filled it, the child
        has the same token to write there.
        """
        child.blocks = parent.blocks[: -(-computed // self.block_size)]
        for block in child.blocks:
            self.pool.hold(block)
        child.computed = computed
        child.published = min(parent.published, computed // self.block_size)
        child.hashes = parent.hashes[: computed // self.block_size]

    def publish(self, seq: Sequence) -> None:
        """Offer the full blocks whose tokens are known and whose KV is at least planned.

        `computed` counts no draft until it is accepted, so a rejected one is never offered.
        """
        if not self.prefix_cache:
            return
        full = min(seq.computed, len(seq.tokens)) // self.block_size
        self._hash_blocks(seq, full)
        for index in range(seq.published, full):
            self.pool.publish(seq.blocks[index], seq.hashes[index])
        seq.published = full

    def release(self, seq: Sequence) -> None:
        self.publish(seq)
        # The last block is freed first, so that eviction shortens a prefix from its end.
        for block in reversed(seq.blocks):
            self.pool.drop(block)
        seq.blocks = []

    def _room_on_admission(self, seq: Sequence) -> int:
        return seq.length

    def _match(self, seq: Sequence) -> list[int]:
        # Scoring a prompt needs the model's output at every position.
        if not self.prefix_cache or seq.wants_prompt_scores:
            return []
        # The last token is always computed: the next one is sampled from its logits.
        limit = (seq.length - 1) // self.block_size
        hits: list[int] = []
        for index in range(limit):
            self._hash_blocks(seq, index + 1)
            if (block := self.pool.find(seq.hashes[index])) is None:
                break
            hits.append(block)
        return hits

    def _hash_blocks(self, seq: Sequence, count: int) -> None:
        """Hash the sequence's first `count` blocks.

        Each hash covers the one before it, so it stands for the whole prefix and its salt.
        """
        hashes, size = seq.hashes, self.block_size
        for start in range(len(hashes) * size, count * size, size):
            before = hashes[-1] if hashes else _root_hash(seq.request.cache_salt)
            tokens = array("i", seq.tokens[start : start + size])
            hashes.append(sha256(before + tokens.tobytes()).digest())


class ContiguousKV(PagedKV):
    """Reserves a sequence's whole length up front and shares nothing, as a baseline for paging."""

    can_share = False

    def __init__(self, num_blocks: int, block_size: int, fixed_length: int | None) -> None:
        super().__init__(num_blocks, block_size, prefix_cache=False)
        self.fixed_length = fixed_length

    def _room_on_admission(self, seq: Sequence) -> int:
        return self.fixed_length or seq.max_length


def _root_hash(salt: str) -> bytes:
    # It is hashed twice, so that no salt can spell out another prefix's hash and tokens.
    return sha256(sha256(salt.encode(errors="surrogatepass")).digest()).digest()
