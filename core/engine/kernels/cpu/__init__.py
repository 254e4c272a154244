"""The CPU kernel set: Numba over portable LLVM vectors, run on torch's threads.

A format's plugin writes a `Decoder`, whose contract is in `decoders.py`, and passes it to `decoded_linear`,
`decoded_grouped_linear` and `decoded_lookup`. What it is written with is exported too.
"""

from engine.kernels.cpu.attend import attention
from engine.kernels.cpu.codegen import inlined, routine
from engine.kernels.cpu.decoders import Constant
from engine.kernels.cpu.delta_rule import delta_rule
from engine.kernels.cpu.dense import grouped_linear, linear
from engine.kernels.cpu.grouped_matmul import decoded_grouped_linear
from engine.kernels.cpu.integer_products import gather, look_up_bytes, negate_bytes
from engine.kernels.cpu.integers import int_grouped_linear, int_linear
from engine.kernels.cpu.interleaved_panels import multiply_coarse
from engine.kernels.cpu.lookup import decoded_lookup
from engine.kernels.cpu.matmul import decoded_linear
from engine.kernels.cpu.panels import CHUNK, PANEL_ROWS, ROWS_AHEAD, Panel, multiply_decoded
from engine.kernels.cpu.pointers import (
    Bytes,
    Floats,
    Ints,
    Longs,
    Stored,
    Words,
    local_floats,
    pointer_to,
    prefetch,
)
from engine.kernels.cpu.products import ROW_PADDING, Matrix, corner, multiply, prefetch_range
from engine.kernels.cpu.rope import rope_and_cache
from engine.kernels.cpu.rounded_panels import multiply_rounded
from engine.kernels.cpu.rounding import UNIT, ColumnOrder, round_activations
from engine.kernels.cpu.routing import mix_experts, route
from engine.kernels.cpu.rowwise import add_rms_norm, gated_activation, rms_norm, rms_norm_onto, sigmoid_gate
from engine.kernels.cpu.sampling import cutoffs, draw, mask_logits
from engine.kernels.cpu.storage import store_weight
from engine.kernels.cpu.tensors import address
from engine.kernels.cpu.vectors import (
    Vector,
    fma,
    join,
    lane,
    lane_numbers,
    load,
    look_up_floats,
    pick_lanes,
    reinterpret,
    splat,
    store,
    to_floats,
    to_integers,
)

__all__ = [
    "CHUNK",
    "PANEL_ROWS",
    "ROWS_AHEAD",
    "ROW_PADDING",
    "UNIT",
    "Bytes",
    "ColumnOrder",
    "Constant",
    "Floats",
    "Ints",
    "Longs",
    "Matrix",
    "Panel",
    "Stored",
    "Vector",
    "Words",
    "add_rms_norm",
    "address",
    "attention",
    "corner",
    "cutoffs",
    "decoded_grouped_linear",
    "decoded_linear",
    "decoded_lookup",
    "delta_rule",
    "draw",
    "fma",
    "gated_activation",
    "gather",
    "grouped_linear",
    "inlined",
    "int_grouped_linear",
    "int_linear",
    "join",
    "lane",
    "lane_numbers",
    "linear",
    "load",
    "local_floats",
    "look_up_bytes",
    "look_up_floats",
    "mask_logits",
    "mix_experts",
    "multiply",
    "multiply_coarse",
    "multiply_decoded",
    "multiply_rounded",
    "negate_bytes",
    "pick_lanes",
    "pointer_to",
    "prefetch",
    "prefetch_range",
    "reinterpret",
    "rms_norm",
    "rms_norm_onto",
    "rope_and_cache",
    "round_activations",
    "route",
    "routine",
    "sigmoid_gate",
    "splat",
    "store",
    "store_weight",
    "to_floats",
    "to_integers",
]
