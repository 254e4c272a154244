"""Checks an adapter against the model and the limits, and lays it out as the kernels read it."""

import hashlib
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from engine.plugin import Adapter, CheckpointError, LowRankUpdate, Module, UnsupportedError
from engine_lora.kernels.operands import BIAS, DOWN, FIELDS, GAIN, RANK, UP
from engine_lora.layout import Layout, aligned, shape_of
from engine_lora.messages import PackedAdapter, Raw
from engine_lora.options import HIGHEST_RANK

_OTHER_MODEL = "Check that it was trained on this model."


def rank_needed(adapter: Adapter) -> int:
    """The least `max_lora_rank` that serves it. Projections of an expert that share a matrix pool theirs."""
    shares = Counter(
        id(update.down) for module, update in adapter.updates.items() if module.expert is not None
    )
    ranks = (-(-len(update.down) // (shares[id(update.down)] or 1)) for update in adapter.updates.values())
    return max(ranks, default=0)


def pack(adapter: Adapter, layout: Layout) -> PackedAdapter:
    _check(adapter, layout)
    return lay_out(adapter, layout)


def lay_out(adapter: Adapter, layout: Layout) -> PackedAdapter:
    table = np.full((len(layout.entries), FIELDS), -1, np.int64)
    table[:, RANK] = 0
    # By offset. In the order of entries, so that equal adapters have equal digests.
    parts: dict[int, tuple[Module, Tensor, float]] = {}
    offsets: dict[tuple[int, int], int] = {}
    end = 0
    for module, update in sorted(adapter.updates.items(), key=lambda item: layout.entries[item[0]]):
        entry = table[layout.entries[module]]
        entry[RANK] = len(update.down)
        for field, tensor, scale in (
            (DOWN, update.down, 1.0),
            (UP, update.up.T, update.scale),
            (BIAS, update.bias, update.scale),
            (GAIN, update.magnitudes, 0.0),
        ):
            if tensor is not None:
                entry[field] = offsets.setdefault((DOWN, id(tensor)), end) if field == DOWN else end
                if entry[field] == end:
                    parts[end] = module, tensor, scale
                    end += aligned(tensor.numel())

    values = torch.zeros(end, dtype=layout.target.dtype, device="cpu")
    for start, (module, tensor, scale) in parts.items():
        place = values[start : start + tensor.numel()].view(tensor.shape)
        _check_finite(place.copy_(tensor if scale == 1 else tensor.float() * scale), module)
    magnitudes = {
        layout.entries[module]: update.magnitudes.float().numpy().copy()
        for module, update in adapter.updates.items()
        if update.magnitudes is not None
    }
    replacements = {
        layout.entries[module]: _raw(_check_finite(matrix.to(values.dtype, copy=True), module))
        for module, matrix in adapter.replacements.items()
    }
    return PackedAdapter(table, _raw(values), magnitudes, replacements)


def digest_of(adapter: PackedAdapter) -> bytes:
    digest = hashlib.sha256(adapter.table.data)
    digest.update(adapter.values.data)
    for arrays in (adapter.magnitudes, adapter.replacements):
        for entry in sorted(arrays):
            digest.update(f"{entry} {arrays[entry].nbytes}".encode())
            digest.update(arrays[entry].data)
    return digest.digest()


def typed(raw: Raw, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(raw).view(dtype) if len(raw) else torch.empty(0, dtype=dtype, device="cpu")


def _check(adapter: Adapter, layout: Layout) -> None:
    if not (adapter.updates or adapter.replacements):
        raise CheckpointError("It has no weights for this model. Save it again after training.")
    for module, update in adapter.updates.items():
        _check_update(module, update)
    if (rank := rank_needed(adapter)) > layout.max_rank:
        fix = (
            "Raise that" if rank <= HIGHEST_RANK else f"That goes up to {HIGHEST_RANK}, so merge the adapter"
        )
        raise UnsupportedError(f"Its rank is {rank}, which is above max_lora_rank={layout.max_rank}. {fix}.")
    for module, matrix in adapter.replacements.items():
        _check_shape(f"saved weight of {module.name}", matrix, (module.rows, module.columns), module)


def _check_update(module: Module, update: LowRankUpdate) -> None:
    outputs, inputs = shape_of(module)
    rank = max(len(update.down), 1) if update.down.dim() else 1
    _check_shape(f"A of {module.name}", update.down, (rank, inputs), module)
    _check_shape(f"B of {module.name}", update.up, (outputs, rank), module)
    for name, vector in (("bias", update.bias), ("magnitude vector", update.magnitudes)):
        if vector is not None:
            _check_shape(f"{name} of {module.name}", vector, (outputs,), module)
    if update.bias is not None and update.magnitudes is not None:
        raise UnsupportedError(f"It has both lora_bias and DoRA at {module.name}. Train it with one of them.")


def _check_shape(what: str, tensor: Tensor, shape: tuple[int, ...], module: Module) -> None:
    if tensor.shape != shape:
        fix = _OTHER_MODEL
        if module.kind in ("embedding", "head"):
            fix += " A resized vocabulary is not supported: merge such an adapter into the model."
        raise CheckpointError(f"Its {what} is {list(tensor.shape)}, but the model needs {list(shape)}. {fix}")
    if not tensor.dtype.is_floating_point or tensor.dtype.itemsize < 2:
        raise CheckpointError(f"Its {what} holds {tensor.dtype}. Save it in floats of 16 bits or more.")


def _check_finite(tensor: Tensor, module: Module) -> Tensor:
    # Unlike isfinite(), this makes no second tensor.
    if not all(bound.isfinite() for bound in tensor.aminmax()):
        raise CheckpointError(
            f"Its weights for {module.name} are not finite in {tensor.dtype}. Use a checkpoint from before "
            "the training diverged, or a wider dtype."
        )
    return tensor


def _raw(tensor: Tensor) -> Raw:
    return tensor.contiguous().flatten().view(torch.uint8).numpy()
