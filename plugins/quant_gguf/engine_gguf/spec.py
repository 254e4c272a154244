"""A module's blocks in a checkpoint."""

import math

import torch
from torch import Tensor

from engine.plugin import Checkpoint, Module, Shard, Target, UnsupportedError, WeightSpec
from engine_gguf.block_types import BLOCK_TYPES
from engine_gguf.declarations import BLOCKS_PREFIX, GGUF, GgufFiles
from engine_gguf.dummy import set_scales, spread_of
from engine_gguf.orders import Swap
from engine_gguf.part import GAINS, Part
from engine_gguf.weight import BlockWeight, TiledWeight

# Of a piece. On a CPU its temporaries stay in the cache, and on a GPU each takes dozens of launches.
_REPACKED_BYTES = {"cpu": 1 << 20, "cuda": 16 << 20}


class BlockSpec(WeightSpec):
    format = GGUF

    def __init__(self, module: Module, checkpoint: Checkpoint, type_name: str) -> None:
        self._checkpoint, self._type = checkpoint, BLOCK_TYPES[type_name]
        self.granularity = 1, self._type.columns
        if module.columns % self._type.columns:
            raise UnsupportedError(
                f"{type_name}'s blocks of {self._type.columns} do not divide the {module.columns} inputs of "
                f"{module.name}. Check that config and weights belong together."
            )
        self._stored = checkpoint.expect(
            f"{module.name}.{BLOCKS_PREFIX}{type_name}",
            (module.rows, len(self._bytes_of(module.whole))),
            torch.uint8,
            dummy=lambda noise: set_scales(self._type, noise, spread_of(module.name, checkpoint.config)),
        )
        # A file's NVFP4 tensors all have a scale or all have none, so a lost one is noticed.
        gain = f"{module.name}.scale"
        has_gain = gain in checkpoint.tensors or (type_name == "NVFP4" and "scale" in checkpoint.last_names)
        self._gain = checkpoint.expect(gain, (1,)) if has_gain else None

    def nbytes(self, shard: Shard, target: Target) -> int:
        row_bytes = len(shard.columns) // self._type.columns * self._type.repacked_bytes
        return len(shard.rows) * (row_bytes + (torch.float32.itemsize if self._gain else 0))

    def load(self, shard: Shard, target: Target) -> BlockWeight:
        stored = self._read(shard, target.device)
        rows, step = len(stored), max(_REPACKED_BYTES[target.device.type] // stored.shape[1], 1)
        tensors: dict[str, Tensor] = {}
        for first in range(0, rows, step):
            for name, piece in self._type.repack(stored[first : first + step]).items():
                if not first:
                    # Room for all rows. Pieces that were kept until the end would fragment the host's heap.
                    tensors[name] = target.kernels.store_weight(piece[:1].expand(rows, *piece.shape[1:]))
                tensors[name][first : first + step] = piece
        if self._gain:
            tensors[GAINS] = self._checkpoint.read(self._gain.name, target.device).float().repeat(rows)
        return BlockWeight.of([(Part(self._type, rows, len(shard.columns)), tensors)], target)

    def _read(self, shard: Shard, device: torch.device) -> Tensor:
        return self._checkpoint.read(self._stored.name, device, shard.rows, self._bytes_of(shard))

    def _bytes_of(self, shard: Shard) -> range:
        start, stop = (end // self._type.columns for end in (shard.columns.start, shard.columns.stop))
        return range(start * self._type.stored_bytes, stop * self._type.stored_bytes)


class TiledSpec(BlockSpec):
    """Its columns are heads in llama.cpp's tiled order, and a block holds parts of several groups."""

    def __init__(self, module: Module, checkpoint: Checkpoint, type_name: str, order: Swap) -> None:
        super().__init__(module, checkpoint, type_name)
        _, self._num_tiles, num_groups, _ = order.shape
        self._tile_size = module.columns // self._num_tiles
        self._head_size = self._tile_size // num_groups
        # A shard has the same groups of every tile.
        can_be_cut = self._tile_size % self._type.columns == 0
        least = self._num_tiles * math.lcm(self._head_size, self._type.columns)
        self.granularity = 1, least if can_be_cut else module.columns

    def load(self, shard: Shard, target: Target) -> BlockWeight:
        plain = super().load(shard, target)
        return TiledWeight(plain.tensors, target, plain.parts, self._num_tiles, self._head_size)

    def _read(self, shard: Shard, device: torch.device) -> Tensor:
        if len(shard.columns) == self._num_tiles * self._tile_size:
            return super()._read(shard, device)
        read, size = super()._read, len(shard.columns) // self._num_tiles
        starts = (
            tile * self._tile_size + shard.columns.start // self._num_tiles for tile in range(self._num_tiles)
        )
        return torch.cat([read(Shard(shard.rows, range(start, start + size)), device) for start in starts], 1)


def make_spec(module: Module, checkpoint: Checkpoint, type_name: str) -> BlockSpec:
    name = f"{module.name}.{BLOCKS_PREFIX}{type_name}"
    order = checkpoint.column_order(name) if isinstance(checkpoint, GgufFiles) else None
    return (
        TiledSpec(module, checkpoint, type_name, order) if order else BlockSpec(module, checkpoint, type_name)
    )
