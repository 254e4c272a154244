"""An adapter as the worker holds it in host memory, ready to be copied into a slot."""

import logging
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.plugin import Module
from engine_lora.base_weights import BaseWeights
from engine_lora.cutting import cut
from engine_lora.kernels.operands import DOWN, GAIN, RANK, UP
from engine_lora.layout import Layout
from engine_lora.messages import PackedAdapter
from engine_lora.packing import typed

logger = logging.getLogger(__name__)
# A power of two, to which torch rounds locked memory up.
_PIECE_BYTES = 1 << 26


@dataclass(frozen=True, eq=False)
class SavedMatrices:
    """What of an adapter stays on the host even while it has a slot."""

    embeddings: dict[Module, Tensor]
    head: list[Tensor] | None


@dataclass(frozen=True)
class HeldAdapter:
    table: NDArray[np.int64]
    values: list[Tensor]
    """In pieces, as is the head."""
    saved: SavedMatrices


def hold(adapter: PackedAdapter, layout: Layout, base: BaseWeights) -> HeldAdapter:
    adapter = adapter if layout.is_whole else cut(adapter, layout)
    modules, dtype, device = list(layout.entries), layout.target.dtype, layout.target.device
    replacements: dict[Module, Tensor] = {}
    for entry, raw in adapter.replacements.items():
        module = modules[entry]
        # PEFT also saves an embedding or a head that it has only adapted.
        if not base.equal(module, matrix := typed(raw, dtype).view(-1, module.columns)):
            replacements[module] = matrix

    values = typed(adapter.values, dtype)
    for entry, magnitudes in adapter.magnitudes.items():
        module, (outputs, inputs) = modules[entry], layout.parts[modules[entry]].shape
        rank, down, up, gain = adapter.table[entry, [RANK, DOWN, UP, GAIN]].tolist()
        factors = values[down:][: rank * inputs].view(rank, -1), values[up:][: rank * outputs].view(rank, -1)
        lengths = base.updated_lengths(module, replacements.get(module), *factors)
        values[gain:][:outputs] = (torch.from_numpy(magnitudes) / lengths).where(lengths > 0, 1) - 1

    embeddings = {module: matrix for module, matrix in replacements.items() if module.kind == "embedding"}
    heads = (
        _locked_pieces(matrix, device) for module, matrix in replacements.items() if module.kind == "head"
    )
    saved = SavedMatrices(embeddings, next(heads, None))
    return HeldAdapter(adapter.table, _locked_pieces(values, device), saved)


def _locked_pieces(tensor: Tensor, device: torch.device) -> list[Tensor]:
    """A GPU reads locked memory several times as fast, but the system may have none to give."""
    if device.type == "cpu" or not len(tensor):
        return [tensor]
    pieces = tensor.split(max(_PIECE_BYTES // tensor[0].nbytes, 1))
    try:
        return [piece.pin_memory() for piece in pieces]
    except RuntimeError:
        _warn_once_of_unlocked_memory()
        return list(pieces)


@cache
def _warn_once_of_unlocked_memory() -> None:
    logger.warning("Host memory could not be page-locked, so adapters reach the GPU more slowly.")
