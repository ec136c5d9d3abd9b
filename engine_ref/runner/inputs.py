"""Packs a plan into one array of integers, which reaches the device in one copy."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from engine_ref.core.plan import Plan
from engine_ref.kernels import tiles
from engine_ref.kernels.batch import Batch, Draws
from engine_ref.kernels.ops import Attention
from engine_ref.runner.decodes import (
    Ints,
    Prefix,
    find_prefixes,
    is_short,
    list_decodes,
    list_prefixes,
)
from engine_ref.runner.state import SETTING_NAMES, SETTINGS, DeviceState
from engine_ref.runner.transfer import staged

SHORT_TOKENS = 64  # The most in a short step, drafts included.


class Shape(NamedTuple):
    """The sizes of a step, padding included. Each CUDA graph has one."""

    tokens: int
    sequences: int  # Each draft counts as one, since it is sampled from too.
    mixed: bool  # Besides decodes it may have chunks, and prefixes that are read together.
    short: bool = False  # It has only a few decodes, of few positions.
    verifies: bool = False  # Its decodes may have drafts, and positions that the device corrects.

    @staticmethod
    def of(plan: Plan, has_prefixes: bool = False) -> "Shape":
        decodes, chunks = plan.decode_tokens, plan.chunks
        tokens = decodes + sum(chunk.count for chunk in chunks)
        mixed = bool(chunks) or has_prefixes
        short = not mixed and decodes <= SHORT_TOKENS and is_short(_farthest(plan))
        return Shape(tokens, decodes + len(chunks), mixed, short, bool(plan.drafts))


def _farthest(plan: Plan) -> list[int]:
    """Give the last position that each decode may turn out to compute."""
    if not plan.drafts:
        return plan.decode_positions
    return list(map(sum, zip(plan.decode_positions, plan.slack, plan.drafts, strict=True)))


class Inputs(NamedTuple):
    batch: Batch
    draws: Draws
    draw_tokens: Tensor  # The tokens whose logits are sampled: decodes, then chunks' ends.
    slack: Tensor  # [decode], as in the plan.
    scores_prompt: bool = False  # It needs the logits of every token, and not only of the draws.

    @property
    def wanted(self) -> Tensor | None:
        """The tokens whose hidden state is needed after the last layer, or None for all."""
        has_others = len(self.batch.prefill_items) and not self.scores_prompt
        return self.draw_tokens if has_others else None


class Layout:
    """Holds one shape's sections, as views of a host array and of the inbox on the device."""

    def __init__(
        self, shape: Shape, attention: Attention, inbox: Tensor, state: DeviceState, width: int
    ) -> None:
        tokens, sequences, mixed, short, verifies = shape
        rows = min(sequences, state.spare_row)
        decode_items = tiles.SHORT_ITEMS if short else rows + attention.decode_splits
        prefill_items = tokens // attention.prefill_tokens + rows if mixed else 0
        together = attention.prefix_decodes if mixed and not verifies else 0
        prefix_items = tiles.PREFIX_ITEMS + sequences // together if together else 0
        sections = {  # Each with its dimensions and its padding.
            "rows": ((tokens,), state.spare_row),
            "positions": ((tokens,), 0),
            "totals": ((2,), 0),
            "decode_items": ((decode_items, 6), -1),
            "prefix_items": ((prefix_items, 5), -1),
            "sharers": ((sequences,), 0),
            "prefill_items": ((prefill_items, 2), -1),
            "query_starts": ((sequences + 1,), 0),
            "slack": ((rows if verifies else 0,), 0),
            "draw_rows": ((sequences,), state.spare_row),
            "draw_positions": ((sequences,), 0),
            "draw_tokens": ((sequences,), 0),
            **dict.fromkeys(SETTING_NAMES, ((sequences,), 0)),
        }
        # Sections start on 16 bytes, or Triton would compile each kernel again for each alignment.
        sizes = [int(np.prod(dims)) for dims, _ in sections.values()]
        spans = [-(-size // 4) * 4 for size in sizes]
        self.blank = np.repeat([fill for _, fill in sections.values()], spans).astype(np.int32)
        self.packed, self.inbox = self.blank.copy(), inbox[: len(self.blank)]
        self.host: dict[str, Ints] = {}
        views: dict[str, Tensor] = {}
        for (name, (dims, _)), size, end, span in zip(
            sections.items(), sizes, np.cumsum(spans).tolist(), spans, strict=True
        ):
            self.host[name] = self.packed[end - span :][:size].reshape(dims)
            views[name] = self.inbox[end - span :][:size].view(dims)

        settings = {
            name: views.pop(name).view(torch.float32 if SETTINGS[name].kind == "f" else torch.int32)
            for name in SETTING_NAMES
        }
        draws = Draws(views.pop("draw_rows"), views.pop("draw_positions"), **settings)
        draw_tokens, slack = views.pop("draw_tokens"), views.pop("slack")
        tables, width = (state.token_table, state.block_table), width if verifies else 1
        batch = Batch(*tables, is_short=short, width=width, **views)
        self.inputs = Inputs(batch, draws, draw_tokens, slack)


class Packer:
    def __init__(
        self, state: DeviceState, largest: Shape, attention: Attention, width: int = 1
    ) -> None:
        """Allocate the inbox. `width` is the most tokens that a decode has, drafts included."""
        self.largest = largest
        self._state, self._attention = state, attention
        lists = 6 * attention.decode_splits + 5 * tiles.PREFIX_ITEMS
        size = 4 * largest.tokens + 24 * largest.sequences + lists + 64
        inbox = torch.zeros(size, dtype=torch.int32, device=state.device)
        self._layout = lru_cache(512)(lambda shape: Layout(shape, attention, inbox, state, width))

    def shared_prefixes(self, plan: Plan) -> list[Prefix]:
        if len(plan.decode_rows) < 2 or plan.drafts or not self._attention.prefix_decodes:
            return []
        rows, positions = np.array([plan.decode_rows, plan.decode_positions], np.int32)
        return find_prefixes(self._state.host_block_table, rows, positions, self._state.block_size)

    def send(self, plan: Plan, shape: Shape, prefixes: Sequence[Prefix] = ()) -> Inputs:
        """Copy a plan to the device. One shape always has the same addresses, as a graph needs."""
        layout = self._layout(shape)
        host, decodes = layout.host, len(plan.decode_rows)
        layout.packed[:] = layout.blank
        if decodes:
            self._pack_decodes(plan, host)
            self._list_decodes(np.array(_farthest(plan), np.int32) + 1, prefixes, host)
        tokens = self._pack_chunks(plan, host)
        host["query_starts"][decodes + len(plan.chunks) :] = tokens
        host["totals"][:] = tokens, decodes
        settings = self._state.settings[host["draw_rows"]]
        for name in SETTING_NAMES:
            host[name][:] = settings[name].view(np.int32)
        if plan.drafts:  # A token drawn where a draft stands must not overwrite it.
            drafted = np.flatnonzero(np.diff(host["rows"][: plan.decode_tokens]) == 0)
            host["draw_rows"][drafted] = self._state.spare_row
        layout.inbox.copy_(staged(layout.packed, self._state.device), non_blocking=True)
        return layout.inputs

    def _pack_decodes(self, plan: Plan, host: dict[str, Ints]) -> None:
        """Lay out each decode's token, followed by its drafts. Each of them gets a draw."""
        rows, positions = np.array([plan.decode_rows, plan.decode_positions], np.int32)
        decodes, count = len(rows), plan.decode_tokens
        firsts = tokens = np.arange(count)
        if plan.drafts:
            widths = np.add(plan.drafts, 1)
            firsts = widths.cumsum() - widths
            rows, positions = rows.repeat(widths), (positions - firsts).repeat(widths) + tokens
            host["slack"][:decodes] = plan.slack
        host["rows"][:count] = host["draw_rows"][:count] = rows
        host["positions"][:count], host["draw_positions"][:count] = positions, positions + 1
        host["draw_tokens"][:count], host["query_starts"][:decodes] = tokens, firsts

    def _list_decodes(
        self, lengths: Ints, prefixes: Sequence[Prefix], host: dict[str, Ints]
    ) -> None:
        starts = parts = np.zeros_like(lengths)
        if prefixes:
            lists = host["prefix_items"], host["sharers"][: len(lengths)]
            starts, parts = list_prefixes(prefixes, self._attention.prefix_decodes, *lists)
        list_decodes(starts, lengths, parts, host["decode_items"], self._attention.decode_splits)

    def _pack_chunks(self, plan: Plan, host: dict[str, Ints]) -> int:
        token = draw = plan.decode_tokens
        items: list[tuple[int, int, int]] = []
        for sequence, chunk in enumerate(plan.chunks, len(plan.decode_rows)):
            end, size = token + chunk.count, self._attention.prefill_tokens
            host["query_starts"][sequence] = token
            host["rows"][token:end] = chunk.row
            host["positions"][token:end] = np.arange(chunk.start, chunk.start + chunk.count)
            for first in range(token, end, size):
                items.append((chunk.start + first - token, first, min(size, end - first)))
            if chunk.samples:
                host["draw_rows"][draw], host["draw_tokens"][draw] = chunk.row, end - 1
                host["draw_positions"][draw] = chunk.start + chunk.count
                draw += 1
            token = end
        if items:  # The longest walks start first, so that none is left running alone at the end.
            host["prefill_items"][: len(items)] = np.array(sorted(items, reverse=True))[:, 1:]
        return token
