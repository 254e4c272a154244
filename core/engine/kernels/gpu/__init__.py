"""The Triton kernel set. Kernels run on the current CUDA device, or on CPU tensors in Triton's interpreter.

Launch shapes depend on tensor shapes alone, so every operation can be captured in a CUDA graph. What gets
compiled depends on the model, and on the batch only through thresholds at powers of two of tokens.
"""

from engine.kernels.gpu.decoded import decoded_linear, decoded_lookup
from engine.kernels.gpu.delta_rule import delta_rule
from engine.kernels.gpu.filters import cutoffs
from engine.kernels.gpu.grouped import decoded_grouped_linear, grouped_linear
from engine.kernels.gpu.gumbel import draw
from engine.kernels.gpu.integers import int_grouped_linear, int_linear
from engine.kernels.gpu.masks import mask_logits
from engine.kernels.gpu.matmul import linear
from engine.kernels.gpu.paged_attention import attention
from engine.kernels.gpu.rope import rope_and_cache
from engine.kernels.gpu.routing import mix_experts, route
from engine.kernels.gpu.rowwise import add_rms_norm, gated_activation, rms_norm, rms_norm_onto, sigmoid_gate
from engine.kernels.gpu.tile_decoder import TileDecoder
from engine.kernels.reference import store_weight

__all__ = [
    "TileDecoder",
    "add_rms_norm",
    "attention",
    "cutoffs",
    "decoded_grouped_linear",
    "decoded_linear",
    "decoded_lookup",
    "delta_rule",
    "draw",
    "gated_activation",
    "grouped_linear",
    "int_grouped_linear",
    "int_linear",
    "linear",
    "mask_logits",
    "mix_experts",
    "rms_norm",
    "rms_norm_onto",
    "rope_and_cache",
    "route",
    "sigmoid_gate",
    "store_weight",
]
