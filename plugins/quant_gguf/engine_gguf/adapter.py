"""LoRA adapters, as llama.cpp's `convert_lora_to_gguf.py` writes them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import gguf
import torch
from torch import Tensor

from engine.plugin import Adapter, CheckpointError, LowRankUpdate, Module, Outline, UnsupportedError, abridge
from engine_gguf.block_types import BLOCK_TYPES
from engine_gguf.container.header import Header, StoredTensor
from engine_gguf.names import Names
from engine_gguf.views import whole_view

_FACTOR = re.compile(r"(?P<stem>.+)\.weight\.lora_(?P<side>[ab])")
_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_5": "qwen35",
    "qwen3_5_moe": "qwen35moe",
    "qwen3_moe": "qwen3moe",
}
_NOTES = {"adapter.type", "adapter.lora.alpha", "adapter.lora.task_name", "adapter.lora.prompt_prefix"}


def read_adapter(header: Header, outline: Outline) -> Adapter:
    alpha, names = _read_alpha(header.metadata), _names_for(header.metadata, outline)
    factors: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
    strays = []
    for stored in header.tensors:
        match = _FACTOR.fullmatch(stored.name)
        pieces = names.pieces(match["stem"]) if match else []
        if pieces and all(outline.never_uses(f"{piece.module}.") for piece in pieces):
            continue
        if match and pieces and all(outline.find(piece.module) for piece in pieces):
            factors[match["stem"]][match["side"]] = stored
        else:
            strays.append(stored.name)
    if strays:
        raise UnsupportedError(
            f"These of its tensors are no low-rank factors of the model's matrices: {abridge(strays)}. Check "
            "that it was trained on this model."
        )
    for file in header.files:
        file.fetch()
    return Adapter(
        dict(update for stem in factors for update in _updates(stem, factors[stem], names, alpha, outline))
    )


def _read_alpha(metadata: Mapping[str, Any]) -> float:
    if (metadata.get("general.type"), metadata.get("adapter.type")) != ("adapter", "lora"):
        raise UnsupportedError("It is no LoRA adapter. Give a file that convert_lora_to_gguf.py wrote.")
    if unknown := [key for key in metadata if key.startswith("adapter.") and key not in _NOTES]:
        raise UnsupportedError(
            f"It has {abridge(unknown)}, which is not supported. Use a plain LoRA adapter."
        )
    alpha = metadata.get("adapter.lora.alpha", 0)
    if not (isinstance(alpha, int | float) and math.isfinite(alpha)):
        raise CheckpointError(f"Its adapter.lora.alpha is {alpha!r:.40}, not a number. Convert it again.")
    return alpha


def _names_for(metadata: Mapping[str, Any], outline: Outline) -> Names:
    """The file tells nothing of the model's sizes."""
    model_type, config = outline.architecture.name, outline.config.get_text_config()
    architecture, expected = metadata.get("general.architecture"), _ARCHITECTURES.get(model_type, model_type)
    # Some Qwen2 models are published as Llamas.
    if architecture != expected and (architecture, expected) != ("llama", "qwen2"):
        raise UnsupportedError(
            f"It is for the architecture {architecture!r:.60}, but the model's is {expected!r}. "
            "Use an adapter for this model."
        )
    return Names(str(architecture), config.to_dict())


def _updates(
    stem: str, factors: Mapping[str, StoredTensor], names: Names, alpha: float, outline: Outline
) -> Iterator[tuple[Module, LowRankUpdate]]:
    if len(factors) < 2:
        raise CheckpointError(f"It has only one of lora_a and lora_b for {stem}. Convert it again.")
    pieces, (downs, ups) = names.pieces(stem), (_read(factors[side]) for side in "ab")
    leading = () if pieces[0].expert is None else (len({piece.expert for piece in pieces}),)
    if not all(each.dim() >= 2 and each.shape[:-2] == leading and each.numel() for each in (downs, ups)):
        raise _misfit(stem, downs, ups)
    # Pieces of one matrix get the same object for their `down`.
    by_expert = list(zip(downs, ups, strict=True)) if leading else [(downs, ups)]
    for piece in pieces:
        module, (down, up) = outline.find(piece.module), by_expert[piece.expert or 0]
        assert module
        unit, rest = divmod(len(up), piece.whole)
        up = up[unit * piece.start : unit * piece.stop]
        if rest or not piece.fits(len(up), down.shape[1]):
            raise _misfit(stem, downs, ups)
        up = piece.row_order.undo(up, 0) if piece.row_order else up
        down = piece.column_order.undo(down, 1) if piece.column_order else down
        scale = alpha / up.shape[1] if alpha else 1.0
        yield module, LowRankUpdate(down.T if module.kind == "embedding" else down, up, scale)


def _read(stored: StoredTensor) -> Tensor:
    tensor = whole_view(stored).read(())
    if stored.type_name not in BLOCK_TYPES:
        return tensor
    return torch.from_numpy(gguf.dequantize(tensor.numpy(), gguf.GGMLQuantizationType[stored.type_name]))


def _misfit(stem: str, down: Tensor, up: Tensor) -> CheckpointError:
    return CheckpointError(
        f"Its lora_a and lora_b for {stem}, {list(down.shape)} and {list(up.shape)}, do not fit the model. "
        "Check that it was trained on this one."
    )
