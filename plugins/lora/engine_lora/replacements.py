"""Embeddings and heads that adapters have saved whole. They are too large to reserve for every slot."""

import logging
import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from engine.kernels.layout import Ints
from engine.plugin import SiteOutline, Target
from engine_lora.held import SavedMatrices
from engine_lora.layout import Layout

logger = logging.getLogger(__name__)


class SavedEmbeddings:
    """Of one site. They stay on the host, from where each step's rows are fetched before the forward."""

    def __init__(self, site: SiteOutline, target: Target, max_rows: int) -> None:
        (segment,), device, self._dtype = site.segments, target.device, target.compute_dtype
        self._module, self._first_token = segment.module, segment.shard.rows.start
        self._rows = torch.empty(max_rows, site.columns, dtype=self._dtype, device=device)
        self._is_replaced = torch.zeros(max_rows, 1, dtype=torch.bool, device=device)
        self._is_clear = True

    @staticmethod
    def nbytes(site: SiteOutline, target: Target, max_rows: int) -> int:
        return max_rows * (site.columns * target.compute_dtype.itemsize + 1)

    def prepare(
        self, adapters: Mapping[int, SavedMatrices], slots: Ints, read_token_ids: Callable[[], Tensor]
    ) -> None:
        module = self._module
        matrices = {
            slot: each.embeddings[module] for slot, each in adapters.items() if module in each.embeddings
        }
        if not self._is_clear:
            self._is_replaced.zero_()
        self._is_clear = not matrices
        if not matrices:
            return
        # This waits for the last step's samples.
        token_ids, device = read_token_ids().cpu() - self._first_token, self._rows.device
        for slot, matrix in matrices.items():
            rows = torch.from_numpy(np.flatnonzero(slots == slot))
            # What is found for other ranks' tokens will be dropped.
            own = token_ids[rows].clamp(0, len(matrix) - 1)
            found, places = matrix.index_select(0, own).to(device, self._dtype), rows.to(device)
            self._rows.index_copy_(0, places, found)
            self._is_replaced.index_fill_(0, places, True)

    def apply(self, embedded: Tensor) -> Tensor:
        return torch.where(self._is_replaced[: len(embedded)], self._rows[: len(embedded)], embedded)


class SavedHeads:
    """The head runs outside graphs, so one that has no room on the GPU can pass through it piece by piece."""

    def __init__(self, layout: Layout, count: int) -> None:
        self._target = target = layout.target
        self._buffers = torch.empty(self._shape(layout, count), dtype=target.dtype, device=target.device)
        self._owners: list[SavedMatrices | None] = [None] * len(self._buffers)
        self._in_step: dict[int, list[Tensor]] = {}
        self._has_warned = target.device.type == "cpu"

    @classmethod
    def nbytes(cls, layout: Layout, count: int) -> int:
        return math.prod(cls._shape(layout, count)) * layout.target.dtype.itemsize

    def prepare(self, adapters: Mapping[int, SavedMatrices]) -> None:
        self._in_step = {
            slot: self._keep_on_device(each, each.head, adapters)
            for slot, each in adapters.items()
            if each.head
        }

    def evict(self, adapter: SavedMatrices) -> None:
        self._owners = [None if owner is adapter else owner for owner in self._owners]

    def apply(self, logits: Tensor, x: Tensor, slots: Tensor) -> None:
        target = self._target
        for slot, pieces in self._in_step.items():
            is_own = (slots == slot)[:, None]
            for piece, part in zip(pieces, logits.split([len(each) for each in pieces], 1), strict=True):
                own = target.kernels.linear(x, piece.to(target.device, non_blocking=True), target.exact)
                torch.where(is_own, own, part, out=part)

    def _keep_on_device(
        self, adapter: SavedMatrices, pieces: list[Tensor], in_step: Mapping[int, SavedMatrices]
    ) -> list[Tensor]:
        is_there = adapter in self._owners
        spare = [number for number, owner in enumerate(self._owners) if owner not in in_step.values()]
        if not (is_there or spare):
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "An adapter's saved head is copied to the GPU at every step, which is slow. To keep it "
                    "there, raise max_lora_heads (now %d).",
                    len(self._buffers),
                )
            return pieces
        number = self._owners.index(adapter) if is_there else min(spare, key=lambda n: bool(self._owners[n]))
        on_device = list(self._buffers[number].split([len(piece) for piece in pieces]))
        if not is_there:
            self._owners[number] = adapter
            for place, piece in zip(on_device, pieces, strict=True):
                place.copy_(piece, non_blocking=True)
        return on_device

    @staticmethod
    def _shape(layout: Layout, count: int) -> tuple[int, int, int]:
        return (
            0 if layout.target.device.type == "cpu" else count,
            len(layout.head_rows),
            layout.hidden_size,
        )
