"""Plants bugs in the reference engine's core process, which finds this file on its PYTHONPATH.

The file that PLANTED_BUG names says which bug is active, so one server can show each in turn.
"""

import os
import sys
from hashlib import sha256
from pathlib import Path

WINDOW = 128


def active(bug):
    return Path(os.environ["PLANTED_BUG"]).read_text() == bug


def plant():
    from engine_ref.core.kv import PagedKV
    from engine_ref.kernels.plain_attention import PlainAttention

    admit, hash_blocks, bind = PagedKV.admit, PagedKV._hash_blocks, PlainAttention.bind
    admitted = []

    def admit_with_bugs(kv, seq):
        stale = seq.preempted_at and active("stale")
        kv.prefix_cache = not stale
        fits = admit(kv, seq)
        kv.prefix_cache = True
        if fits and stale:  # It takes its new blocks to hold the KV that it lost.
            seq.computed = min(seq.preempted_at, seq.length - 1)
        if fits and active("shared") and not seq.computed and len(seq.blocks) > 2:
            # The allocator hands out a block that a running request still holds.
            if running := [other for other in admitted[-4:] if len(other.blocks) > 2]:
                kv.pool.drop(seq.blocks[1])
                seq.blocks[1] = running[-1].blocks[1]
                kv.pool.hold(seq.blocks[1])
            admitted.append(seq)
        return fits

    def hash_with_collisions(kv, seq, count):
        if not active("collision"):
            return hash_blocks(kv, seq, count)
        for start in range(len(seq.hashes) * kv.block_size, count * kv.block_size, kv.block_size):
            # The hash covers only the first tokens of each block.
            hashed = seq.hashes[-1:], seq.request.cache_salt, seq.tokens[start : start + 3]
            seq.hashes.append(sha256(repr(hashed).encode()).digest())
        return None

    def bind_with_a_window(attention, batch):
        attend = bind(attention, batch)
        if not active("window"):
            return attend
        return lambda queries, cache, window: attend(queries, cache, WINDOW)

    PagedKV.admit, PagedKV._hash_blocks = admit_with_bugs, hash_with_collisions
    PlainAttention.bind = bind_with_a_window


if "engine_ref.serve.worker" in sys.orig_argv:
    plant()
