"""Tracks who holds each KV block, and which free blocks are kept for their contents."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class BlockPool:
    """A block is held, cached (nobody holds it, but its hash finds it) or empty."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.holders = [0] * size
        self.references = 0  # The sum of `holders`.
        self.drafted: set[int] = set()  # Full blocks that hold a draft model's KV too.
        self._empty = list(reversed(range(size)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._cached)

    def allocate(self) -> int:
        block = self._empty.pop() if self._empty else next(iter(self._cached))
        if (digest := self._hash_of.pop(block, None)) is not None:
            del self._block_of[digest]
        self.drafted.discard(block)
        self.hold(block)
        return block

    def hold(self, block: int) -> None:
        self._cached.pop(block, None)
        self.holders[block] += 1
        self.references += 1

    def drop(self, block: int) -> None:
        self.holders[block] -= 1
        self.references -= 1
        if self.holders[block]:
            return
        if block in self._hash_of:
            self._cached[block] = None
        else:
            self._empty.append(block)

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def publish(self, block: int, digest: bytes) -> None:
        if digest not in self._block_of and block not in self._hash_of:
            self._block_of[digest] = block
            self._hash_of[block] = digest

    def forget_all(self) -> None:
        self._empty.extend(self._cached)
        self._cached.clear()
        self._block_of.clear()
        self._hash_of.clear()

    def check(self, tables: Iterable[list[int]]) -> None:
        """Assert the invariants, given every block table that exists."""
        held = Counter(block for table in tables for block in table)
        assert self.holders == [held[block] for block in range(self.size)]
        assert self.references == held.total()
        assert sorted([*held, *self._cached, *self._empty]) == list(range(self.size))
        assert self._block_of == {digest: block for block, digest in self._hash_of.items()}
        assert all(block in self._hash_of for block in self._cached)
        assert not any(block in self._hash_of for block in self._empty)
