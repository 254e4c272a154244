"""Shields the engine from the process's torch settings, and leaves them as it found them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from engine.plugin import Target


@contextmanager
def isolated(target: Target) -> Iterator[None]:
    """The default device and dtype need no shield: every tensor is created with both spelled out."""
    device_type = target.device.type
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode())
        if torch.is_autocast_enabled(device_type):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        if device_type == "cuda":
            stack.enter_context(torch.cuda.device(target.device))
            # A step spans several calls, which must stay in order whatever stream each caller is on.
            stack.enter_context(torch.cuda.stream(torch.cuda.default_stream(target.device)))
        if target.exact:
            matmul = getattr(torch.backends, "cuda" if device_type == "cuda" else "mkldnn").matmul
            if (precision := matmul.fp32_precision) not in ("none", "ieee"):
                stack.callback(_restore_precision, matmul, precision)
                matmul.fp32_precision = "ieee"
        elif target.dtype == torch.float16 and torch.backends.cuda.matmul.allow_fp16_accumulation:
            stack.callback(setattr, torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
            torch.backends.cuda.matmul.allow_fp16_accumulation = False
        yield


def _restore_precision(matmul: Any, precision: str) -> None:
    """What was read may have come from a wider setting, which an equal one here would override for good."""
    matmul.fp32_precision = "none"
    if matmul.fp32_precision != precision:
        matmul.fp32_precision = precision
