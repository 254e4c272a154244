"""Adapters that peft makes and saves, strong enough that no part of one can be left out unnoticed."""

import copy
import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
import torch
from transformers import PreTrainedModel

from engine.plugin.discovery import is_importable


def write_adapter(
    folder: Path,
    model: PreTrainedModel,
    seed: int = 0,
    save_embedding_layers: bool = False,
    **config: Any,
) -> torch.nn.Module:
    """Save a random adapter with these `LoraConfig` entries. Returns a copy of the model that has read it."""
    entries = {"r": 5, "lora_alpha": 7, "target_modules": "all-linear"} | config
    with _peft() as peft, torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        trained = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**entries))
        for name, parameter in trained.named_parameters():
            if "magnitude" in name:
                parameter.mul_(torch.empty_like(parameter).uniform_(0.6, 1.4))
            elif "lora_embedding_A" in name or name.endswith("lora_B.default.bias"):
                parameter.normal_(0, 0.2)
            elif parameter.requires_grad:
                parameter.normal_(0, 0.7 / parameter.shape[-1] ** 0.5)
        trained.save_pretrained(str(folder), save_embedding_layers=save_embedding_layers)
        return read_adapter(folder, model)


def read_adapter(folder: Path, model: PreTrainedModel) -> torch.nn.Module:
    with _peft() as peft, torch.random.fork_rng(devices=[]):
        tuned: torch.nn.Module = peft.PeftModel.from_pretrained(
            copy.deepcopy(model), folder, torch_device="cpu"
        )
    return tuned


@contextmanager
def _peft() -> Iterator[ModuleType]:
    """It warns of much that is tested on purpose, and fails on formats' packages that are half installed."""
    if not is_importable("peft"):
        raise ModuleNotFoundError("The checks of LoRA need peft: pip install 'engine[testing]'", name="peft")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        for package in ("aqlm", "gptqmodel"):
            patch.setitem(sys.modules, package, None)
        yield importlib.import_module("peft")
