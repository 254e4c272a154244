"""Rules out the tokens that a grammar does not allow."""

import torch
from torch import Tensor

from engine.runtime.messages import Masks, mask_table_shape
from engine.runtime.transfer import upload


class MaskTable:
    def __init__(self, max_num_seqs: int, vocab_size: int, device: torch.device) -> None:
        self._table = torch.empty(
            mask_table_shape(max_num_seqs, vocab_size), dtype=torch.int32, device=device
        )
        self._bit_values = torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8, device=device)

    def apply(self, logits: Tensor, masks: Masks) -> None:
        (slot_of,) = upload(logits.device, masks.slot_of)
        if len(masks.new_slots):
            self._table.index_copy_(0, *upload(logits.device, masks.new_slots, masks.new_bits))
        bits = self._table.index_select(0, slot_of).view(torch.uint8)[:, :, None] & self._bit_values
        logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)
