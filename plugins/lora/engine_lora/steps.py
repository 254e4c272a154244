"""The worker's side: fills the slots, and adds each row's adapter at every site."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.kernels.layout import Ints
from engine.plugin import Apply, Batch, Plan, Site, StepHandler, StepRows
from engine_lora.assignment import Assignment
from engine_lora.base_weights import BaseWeights
from engine_lora.held import HeldAdapter, SavedMatrices, hold
from engine_lora.kernels import load_kernels
from engine_lora.kernels.operands import FIELDS, RANK, Bank, Rows
from engine_lora.layout import Layout
from engine_lora.messages import AdapterStep, Filling
from engine_lora.options import LORA, LoraOptions
from engine_lora.replacements import SavedEmbeddings, SavedHeads

_PLAIN, _ADAPTED = range(2)


class AdapterSteps(StepHandler[AdapterStep]):
    """A step without adapters has graphs of its own, which are the base model's."""

    feature, num_variants = LORA.name, 2

    def __init__(self, layout: Layout, plan: Plan, options: LoraOptions) -> None:
        target, max_rows, num_slots = layout.target, plan.max_num_batched_tokens, options.max_loras
        self._layout, self._kernels, self._base = layout, load_kernels(target.kernel_set), BaseWeights()
        self._values = torch.empty(num_slots, layout.slot_values, dtype=target.dtype, device=target.device)
        self._table = self._values.new_zeros((num_slots, len(layout.entries), FIELDS), dtype=torch.int64)
        self._assignment = Assignment(max_rows, num_slots, target.device)
        self._embeddings = {
            number: SavedEmbeddings(site, target, max_rows) for number, site in layout.embeddings.items()
        }
        self._heads = SavedHeads(layout, min(options.max_lora_heads, num_slots))

        self._held: dict[bytes, HeldAdapter] = {}
        self._saved_by_slot: dict[int, SavedMatrices] = {}
        self._first_entries = [site.first_entry for site in layout.sites.values()]
        self._adapts_site = np.zeros((num_slots, len(layout.sites)), np.bool_)
        # Of the step at hand.
        self._rows: Rows | None = None
        self._is_site_used = np.ones(len(layout.sites), np.bool_)

    @staticmethod
    def nbytes(layout: Layout, plan: Plan, options: LoraOptions) -> int:
        max_rows, num_slots = plan.max_num_batched_tokens, options.max_loras
        slot_bytes = layout.slot_values * layout.target.dtype.itemsize
        slot_bytes += len(layout.entries) * FIELDS * torch.int64.itemsize
        return (
            num_slots * slot_bytes
            + Assignment.size(max_rows, num_slots) * torch.int32.itemsize
            + sum(
                SavedEmbeddings.nbytes(site, layout.target, max_rows) for site in layout.embeddings.values()
            )
            + SavedHeads.nbytes(layout, min(options.max_lora_heads, num_slots))
        )

    def wrap(self, site: Site) -> Callable[[Apply, Tensor, Batch], Tensor]:
        self._base.add(site)
        place = self._layout.sites[site.segments[0].module]
        bank = Bank(self._values, self._table, place.first_entry, place.inputs, place.widths, place.max_rank)
        return partial(self._apply, site.kind, place.number, bank)

    def prepare(self, data: AdapterStep | None, rows: StepRows) -> int:
        if data is None:
            self._rows = None
            return _PLAIN
        for slot, filling in data.fillings.items():
            self._fill(slot, filling)
        if data.kept is not None:
            self._held = {digest: self._held[digest] for digest in data.kept}
        used = [slot for slot in set(data.slots.tolist()) if slot >= 0]
        self._adapts_site[used].any(0, out=self._is_site_used)
        self._assign(
            {slot: self._saved_by_slot[slot] for slot in used}, data.slots.repeat(rows.lengths), rows
        )
        return _ADAPTED

    def rehearse(self, variant: int, rows: StepRows) -> None:
        self._rows, self._is_site_used[:] = None, True
        if variant == _ADAPTED:
            self._assign({}, np.empty(0, np.int32), rows)

    def close(self) -> None:
        vars(self).clear()

    def _assign(self, saved: dict[int, SavedMatrices], slots: Ints, rows: StepRows) -> None:
        padded = np.full(rows.num_rows, -1, np.int32)
        padded[: len(slots)] = slots
        for embeddings in self._embeddings.values():
            embeddings.prepare(saved, slots, rows.read_token_ids)
        self._heads.prepare(saved)
        self._rows = self._assignment.fill(padded, self._kernels.tile_rows(rows.num_rows))

    def _fill(self, slot: int, filling: Filling) -> None:
        """The copies queue behind the steps that still read the slot."""
        if filling.adapter:
            self._held[filling.digest] = hold(filling.adapter, self._layout, self._base)
        if former := self._saved_by_slot.get(slot):
            self._heads.evict(former)
        adapter, start = self._held[filling.digest], 0
        self._saved_by_slot[slot] = adapter.saved
        for piece in adapter.values:
            self._values[slot, start : start + len(piece)].copy_(piece, non_blocking=True)
            start += len(piece)
        self._table[slot].copy_(torch.from_numpy(adapter.table), non_blocking=True)
        self._adapts_site[slot] = np.maximum.reduceat(adapter.table[:, RANK], self._first_entries) > 0

    def _apply(self, kind: str, number: int, bank: Bank, inner: Apply, x: Tensor, batch: Batch) -> Tensor:
        if (rows := self._rows) is None:
            return inner(x, batch)
        if kind == "grouped":
            rows = Rows(rows.slots, routing=batch.routing)
        elif kind == "head":
            assert batch.output_rows is not None
            rows = Rows(rows.slots.index_select(0, batch.output_rows))

        def base() -> Tensor:
            out = inner(x, batch).contiguous()
            if kind == "head":
                self._heads.apply(out, x, rows.slots)
            return self._embeddings[number].apply(out) if kind == "embedding" else out

        return self._kernels.adapt(base, x.contiguous(), bank, rows) if self._is_site_used[number] else base()
