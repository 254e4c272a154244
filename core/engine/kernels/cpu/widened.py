"""Many tokens on a processor that multiplies bfloat16: decode a slab of rows, and hand it to oneDNN."""

from torch import Tensor
from torch.nn import functional

from engine.kernels.cpu.decoders import Decoder
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.panels import CHUNK, PRODUCTS_PER_WORKER, decode_row
from engine.kernels.cpu.pointers import Stored
from engine.kernels.cpu.tensors import FLOAT, address
from engine.kernels.cpu.workers import Worker, claim, count_workers

_SLAB_WEIGHTS = 1 << 22  # which stay in the last-level cache until they are multiplied
_TASK_ROWS = 32


def widened_linear(x: Tensor, decoder: Decoder, shape: tuple[int, int]) -> Tensor:
    """`decoded_linear`, with inputs, weights and results rounded to bfloat16.

    The decoder's `Stored` pointers, if it has any, are to bfloat16 too.
    """
    tokens, (rows, columns) = len(x), shape
    address(x, FLOAT, (tokens, columns))
    inputs, out = x.bfloat16(), x.new_empty(tokens, rows)
    height = -(-_SLAB_WEIGHTS // (columns * _TASK_ROWS)) * _TASK_ROWS
    room = inputs.new_empty(min(height, rows), columns)
    for first in range(0, rows, height):
        slab = room[: rows - first]
        workers = count_workers(slab.numel(), PRODUCTS_PER_WORKER)
        _widen(
            workers, slab.data_ptr(), first, *slab.shape, decoder=decoder, stored=slab.dtype, scratch=CHUNK
        )
        out[:, first : first + height] = functional.linear(inputs, slab)
    return out


@Kernel
def _widen(worker: Worker, out: Stored, first_row: int, rows: int, columns: int, decoder: Decoder) -> None:
    for task in claim(worker, -(-rows // _TASK_ROWS)):
        for row in range(task * _TASK_ROWS, min((task + 1) * _TASK_ROWS, rows)):
            decode_row(decoder, out + row * columns, first_row + row, columns, worker.scratch)
