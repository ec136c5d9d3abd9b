"""Holds what stays on the device: the KV cache, and a row for each running sequence."""

from copy import copy

import numpy as np
import torch

from engine_ref.core.plan import Capacity, Plan, Sampling
from engine_ref.kernels.batch import LayerCache
from engine_ref.runner.transfer import upload

# What the sampler needs of a row, under the names that `Draws` gives it.
SETTINGS = np.dtype(
    [("seeds", "i4"), ("temperatures", "f4"), ("top_ks", "i4"), ("top_ps", "f4"), ("min_ps", "f4")]
)
SETTING_NAMES = SETTINGS.names or ()

BlockShape = tuple[int, int, int, int]  # Layers, positions, KV heads, head dim.


class DeviceState:
    def __init__(
        self,
        capacity: Capacity,
        block_shape: BlockShape,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.device = device
        block_size = block_shape[1]
        # One spare row and one spare block take whatever a graph's padding writes.
        self.spare_row, spare_block = capacity.max_num_seqs, capacity.num_blocks
        rows = self.spare_row + 1
        self._allocate_cache(spare_block, block_shape, dtype)

        # Both tables lie in one tensor, so that one scatter updates them.
        self._token_width = -(-(capacity.max_model_len + 1) // 16) * 16
        self._block_width = -(-self._token_width // (16 * block_size)) * 16
        self._blocks_start = rows * self._token_width
        size = self._blocks_start + rows * self._block_width
        self._tables = torch.zeros(size, dtype=torch.int32, device=device)
        self.token_table = self._tables[: self._blocks_start].view(rows, -1)
        self.block_table = self._tables[self._blocks_start :].view(rows, -1).fill_(spare_block)
        # The position of each row's newest token, as of its last step that speculated.
        self.heads = torch.zeros(rows, dtype=torch.int32, device=device)

        # The host's copy, in which it looks for shared prefixes.
        self.host_block_table = np.zeros(self.block_table.shape, np.int32)
        self.block_size = block_size

        self.sampling: dict[int, Sampling] = {}
        self.settings = np.zeros(rows, SETTINGS)
        self.settings["temperatures"] = -1
        self._vocab_size = capacity.vocab_size

    def with_own_cache(self, block_shape: BlockShape, dtype: torch.dtype) -> "DeviceState":
        """Give the state of a second model, which shares these rows and block tables."""
        twin = copy(self)
        twin._allocate_cache(self.cache.shape[2] - 1, block_shape, dtype)
        return twin

    def apply(self, plan: Plan) -> None:
        """Write the plan's updates into the rows, and make its copies of blocks."""
        places: list[int] = []
        values: list[int] = []
        for update in plan.updates:
            row = update.row
            if sampling := update.sampling:
                self.sampling[row] = sampling
                self._note_settings(row, sampling)
            first_token = row * self._token_width + update.first_token
            first_block = self._blocks_start + row * self._block_width + update.first_block
            places += range(first_token, first_token + len(update.tokens))
            places += range(first_block, first_block + len(update.blocks))
            values += update.tokens
            values += update.blocks
            self.host_block_table[row, update.first_block :][: len(update.blocks)] = update.blocks
        if places:
            where, what = upload([places, values], self.device, np.int64)
            self._tables.scatter_(0, where, what.int())
        if plan.copies:
            sources, targets = upload(plan.copies, self.device, np.int64).unbind(1)
            cache = self.cache.view(torch.uint8)  # torch cannot index FP8.
            cache.index_copy_(2, targets, cache.index_select(2, sources))

    def _allocate_cache(self, blocks: int, block_shape: BlockShape, dtype: torch.dtype) -> None:
        shape = (block_shape[0], 2, blocks + 1, *block_shape[1:])
        self.cache = torch.empty(shape, device=self.device, dtype=dtype)
        self.cache[:, :, blocks] = 0  # The spare block.
        self.kv = [LayerCache(*layer) for layer in self.cache]

    def _note_settings(self, row: int, sampling: Sampling) -> None:
        params = sampling.params
        top_k = params.top_k if 0 < params.top_k < self._vocab_size else 0
        self.settings[row] = sampling.seed, params.temperature, top_k, params.top_p, params.min_p
