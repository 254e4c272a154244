"""The Triton kernel set. Kernels run on the current CUDA device, or on CPU tensors in Triton's interpreter.

Launch shapes depend on tensor shapes alone, so every operation can be captured in a CUDA graph. What gets
compiled depends on the model, and on the batch only through the few thresholds in `matmul`.
"""

from engine.kernels.gpu.filters import cutoffs
from engine.kernels.gpu.gumbel import draw
from engine.kernels.gpu.matmul import linear
from engine.kernels.gpu.paged_attention import attention
from engine.kernels.gpu.rope import rope_and_cache
from engine.kernels.gpu.rowwise import add_rms_norm, gated_activation, rms_norm
from engine.kernels.reference import store_weight

__all__ = [
    "add_rms_norm",
    "attention",
    "cutoffs",
    "draw",
    "gated_activation",
    "linear",
    "rms_norm",
    "rope_and_cache",
    "store_weight",
]
