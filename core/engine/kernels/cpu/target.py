"""What the processor that Numba compiles for can do."""

import os

import torch
from numba.core.registry import cpu_target

__all__ = ["LANES"]

_triple, _, _flags = cpu_target.target_context.codegen().magic_tuple()
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))
IS_ARM, IS_X86 = _triple.startswith(("aarch64", "arm64")), _triple.startswith("x86_64")

LANES = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES else 4  # float32 values in a register
REGISTERS = 32 if IS_ARM or "avx512f" in FEATURES else 16
CONVERTS_FLOAT16 = IS_ARM or "f16c" in FEATURES
HAS_AVX2 = "avx2" in FEATURES
HAS_VNNI = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES  # at the width of a register
MULTIPLIES_BFLOAT16 = bool(FEATURES & {"amx-bf16", "avx512bf16"}) and torch.backends.mkldnn.is_available()
CACHE_LINE = 64

# oneDNN and torch each keep kernels for 1,024 shapes, at almost 1 MB a shape. Each step size is a new one,
# and making its kernel again takes only a millisecond.
if MULTIPLIES_BFLOAT16:
    for _name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(_name, "128")
