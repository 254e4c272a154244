"""The tensors that bitsandbytes saves in place of a matrix."""

import json
from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from engine.plugin import Checkpoint, CheckpointError, Module, Shard, Target, Weight
from engine_bitsandbytes.config import STATE, BitsAndBytesConfig
from engine_bitsandbytes.quantizer import BLOCK_SIZE, NESTED_BLOCK_SIZE, expand_scales
from engine_bitsandbytes.spec import TableSpec
from engine_bitsandbytes.tables import TABLES

_BLOCK_SIZES = BLOCK_SIZE, 32, 128, 256, 512, 1024, 2048, 4096
_HOST = torch.device("cpu")


class StoredSpec(TableSpec):
    """Planning tells the variant from names and shapes. Loading holds that against the module's JSON."""

    def __init__(self, module: Module, checkpoint: Checkpoint, config: BitsAndBytesConfig) -> None:
        tensors, expect, name = checkpoint.tensors, checkpoint.expect, f"{module.name}.weight"
        size, absmax = module.rows * module.columns, tensors.get(f"{name}.absmax")
        found = (each for each in TABLES if f"{module.name}.{STATE}{each}" in tensors)
        # Several fit only a matrix of a single block, for which they mean the same.
        self._block_sizes = [each for each in _BLOCK_SIZES if absmax and absmax.shape == (-(-size // each),)]
        block_size = next(iter(self._block_sizes), BLOCK_SIZE)
        super().__init__(module, checkpoint, next(found, config.bnb_4bit_quant_type), block_size)

        # For sharded training, the bytes are saved under the dtype of the other parameters.
        storage = tensors[name].dtype if name in tensors else torch.uint8
        self._codes = expect(name, (size // 2 // storage.itemsize, 1), storage)
        state = f"{module.name}.{STATE}{self.quant_type}"
        self._state = expect(state, tensors[state].shape[:1] if state in tensors else (), torch.uint8)
        self._is_nested, num_blocks = absmax and absmax.dtype == torch.uint8, -(-size // block_size)
        expect(f"{name}.absmax", (num_blocks,), torch.uint8 if self._is_nested else None)
        expect(f"{name}.quant_map", (16,))
        if self._is_nested:
            expect(f"{name}.nested_absmax", (-(-num_blocks // NESTED_BLOCK_SIZE),))
            expect(f"{name}.nested_quant_map", (256,))

    def load(self, shard: Shard, target: Target) -> Weight:
        offset, device = self._check_state(), target.device
        self._check_table()
        codes, row_size = self.allocate_codes(shard, target), self._codes.shape[0] // self.module.rows
        for rows in self.pieces(shard.rows, device):
            entries = range(rows.start * row_size, rows.stop * row_size)
            stored = self.checkpoint.read(self._codes.name, device, entries)
            self.store_codes(codes, shard, rows, stored.flatten().view(torch.uint8))
        scales = self._read("absmax", device)
        if self._is_nested:
            table, nested_scales = self._read("nested_quant_map", device), self._read("nested_absmax", device)
            scales = expand_scales(scales, table.float(), nested_scales.float(), offset)
        return self.assemble(codes, scales, shard, target)

    def _read(self, part: str, device: torch.device) -> Tensor:
        return self.checkpoint.read(f"{self._codes.name}.{part}", device)

    def _check_state(self) -> float:
        """Returns the offset of the scales."""
        try:
            state = json.loads(bytes(self.checkpoint.read(self._state.name, _HOST).tolist()))
        except (ValueError, RecursionError):
            state = None
        if not isinstance(state, dict):
            self._fail(self._state.name, "is not a JSON object")
        allowed: dict[str, Sequence[object]] = {
            "quant_type": [self.quant_type],
            "shape": [[self.module.rows, self.module.columns]],
            "blocksize": self._block_sizes,
            "nested_blocksize": [NESTED_BLOCK_SIZE if self._is_nested else None],
        }
        for key, values in allowed.items():
            if (value := state.get(key)) not in values:
                self._fail(self._state.name, f"gives {key} as {value}, but the rest calls for {values[0]}")
        offset = state.get("nested_offset") if self._is_nested else 0.0
        if not (isinstance(offset, int | float) and abs(offset) <= torch.finfo(torch.float32).max):
            self._fail(self._state.name, "has no finite nested_offset")
        return offset

    def _check_table(self) -> None:
        """Loosely, since a table may have been cast to 16 bits. bitsandbytes also goes by the type's name."""
        stored = self._read("quant_map", _HOST).tolist()
        if not all(abs(a - b) < 2**-8 for a, b in zip(stored, TABLES[self.quant_type], strict=True)):
            self._fail(f"{self._codes.name}.quant_map", f"is not the table of {self.quant_type}")

    def _fail(self, name: str, problem: str) -> NoReturn:
        raise CheckpointError(
            f"Tensor {name} of {self.checkpoint.name} {problem}. Download or export the model again."
        )
