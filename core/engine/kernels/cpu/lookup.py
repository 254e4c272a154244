"""The rows of an embedding, over the weights of any format."""

import torch
from torch import Tensor

from engine.kernels.cpu.decoders import Decoder
from engine.kernels.cpu.launch import Kernel
from engine.kernels.cpu.panels import CHUNK, decode_row
from engine.kernels.cpu.pointers import Floats, Ints, pointer_to
from engine.kernels.cpu.tensors import FLOAT, INT, address
from engine.kernels.cpu.workers import Worker, claim, count_workers, reject

_WEIGHTS_PER_WORKER = 1 << 15


def decoded_lookup(
    token_ids: Tensor, decoder: Decoder, shape: tuple[int, int], stored: torch.dtype
) -> Tensor:
    """These rows of a matrix, in float32. Ids are int32 or int64, and the rest is as in `decoded_linear`."""
    tokens, (rows, columns), is_long = len(token_ids), shape, token_ids.dtype is torch.int64
    ids = address(token_ids, torch.int64 if is_long else INT, (tokens,))
    out = token_ids.new_empty(tokens, columns, dtype=FLOAT)
    workers = count_workers((tokens - 1) * columns, _WEIGHTS_PER_WORKER)
    call = out.data_ptr(), ids, is_long, tokens, rows, columns
    _look_up(workers, *call, decoder=decoder, stored=stored, scratch=CHUNK)
    return out


@Kernel
def _look_up(
    worker: Worker,
    out: Floats,
    ids: Ints,
    is_long: int,
    tokens: int,
    rows: int,
    columns: int,
    decoder: Decoder,
) -> None:
    for token in claim(worker, tokens):
        row = pointer_to("int64", ids)[token] if is_long else ids[token]
        if not 0 <= row < rows:
            reject(worker)
            return
        decode_row(decoder, out + token * columns, row, columns, worker.scratch)
