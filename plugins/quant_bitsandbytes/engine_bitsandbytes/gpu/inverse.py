"""The card's own reciprocal, which bitsandbytes' CUDA library takes. Its last bit may differ from torch's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = tl.constexpr(1024)


def invert(values: Tensor) -> Tensor:
    """Of contiguous float32."""
    out = torch.empty_like(values)
    _invert_kernel[(triton.cdiv(len(values), _BLOCK.value),)](values, out, len(values))
    return out


@triton.jit(do_not_specialize=["count"])
def _invert_kernel(values: tl.tensor, out: tl.tensor, count: tl.tensor) -> None:
    places = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    given = tl.load(values + places, places < count)
    inverses = tl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=f,f", [given], tl.float32, is_pure=True, pack=1
    )
    tl.store(out + places, inverses, places < count)
