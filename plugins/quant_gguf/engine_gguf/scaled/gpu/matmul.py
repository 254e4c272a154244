"""What `matmul.cu` is compiled from."""

from functools import cache
from pathlib import Path

from engine.kernels.gpu.nvrtc import CudaKernel
from engine.kernels.gpu.ring_matmul import HEADERS
from engine.kernels.gpu.ring_plan import Block, Packing
from engine_gguf.scaled.gpu.constants import constants_of
from engine_gguf.scaled.layout import Layout, Scheme

KERNEL = CudaKernel(Path(__file__).with_suffix(".cu"), "scaled_matmul", HEADERS)


@cache
def packing_of(layout: Layout) -> Packing:
    scheme = layout.scheme
    scale_bytes = 1 if scheme.scale_type == "e8m0" else 4 if scheme.has_offsets else 2
    factor_bytes = _factor_bytes(scheme)
    constants = {name.upper(): value for name, value in constants_of(scheme)._asdict().items()}
    planes = (
        (2 * scheme.low_bits, 16),
        (4 * (scheme.bits - scheme.low_bits), 32),
        (scale_bytes, max(scheme.block, 32)),
        (factor_bytes, 32),
    )

    def weight_bytes(block: Block) -> int:
        return sum(block.plane_bytes(size, sharers, layout.columns) for size, sharers in planes)

    constants |= {"SCALE_BYTES": scale_bytes, "FACTOR_BYTES": factor_bytes}
    return Packing(layout.rows, layout.columns, constants, weight_bytes, decodes_in_full=True)


def _factor_bytes(scheme: Scheme) -> int:
    """For 32 columns."""
    if not scheme.has_factors:
        return 0
    return 32 // scheme.span * (2 if scheme.has_offsets and scheme.bits > 2 else 1)
