"""AQLM's tensors in a checkpoint."""

import torch

from engine.plugin import Checkpoint, Module, Shard, Target, UnsupportedError, Weight, WeightSpec
from engine_aqlm.config import AQLM, AqlmConfig
from engine_aqlm.layout import Layout, Scheme
from engine_aqlm.weight import AqlmWeight


class AqlmSpec(WeightSpec):
    format = AQLM

    def __init__(self, module: Module, checkpoint: Checkpoint, config: AqlmConfig) -> None:
        name, count, bits, size = (
            module.name,
            config.num_codebooks,
            config.nbits_per_codebook,
            config.in_group_size,
        )
        if module.columns % size:
            raise UnsupportedError(
                f"AQLM's groups of {size} do not divide the {module.columns} inputs of {name}. "
                "Check that config and weights belong together."
            )
        self.granularity = 1, size
        self._checkpoint = checkpoint
        self._scheme = Scheme(num_codebooks=count, code_bits=bits, group_size=size)
        code_type = torch.int8 if bits <= 8 else torch.int16
        self._codes = checkpoint.expect(
            f"{name}.codes", (module.rows, module.columns // size, count), code_type
        )
        self._codebooks = checkpoint.expect(f"{name}.codebooks", (count, 2**bits, 1, size))
        self._scales = checkpoint.expect(
            f"{name}.scales", (module.rows, 1, 1, 1), dummy=lambda noise: noise + count**-0.5
        )

    def nbytes(self, shard: Shard, target: Target) -> int:
        num_codes = len(self._groups(shard)) * self._scheme.num_codebooks
        row_bytes = num_codes * self._codes.dtype.itemsize + torch.float32.itemsize
        num_values = self._codebooks.nbytes // self._codebooks.dtype.itemsize
        return len(shard.rows) * row_bytes + num_values * self._codebook_type(target).itemsize

    def load(self, shard: Shard, target: Target) -> Weight:
        read, bits = self._checkpoint.read, self._scheme.code_bits
        codes = read(self._codes.name, target.device, shard.rows, self._groups(shard))
        # Half the codes are stored as negative numbers, which also fills any bits to spare.
        if bits % 8:
            codes &= 2**bits - 1
        tensors = {
            "codes": codes.view(torch.uint8) if bits <= 8 else codes,
            "codebooks": read(self._codebooks.name, target.device)[None, :, :, 0].to(
                self._codebook_type(target)
            ),
            "scales": read(self._scales.name, target.device, shard.rows).flatten().float(),
        }
        stored = {name: target.kernels.store_weight(tensor) for name, tensor in tensors.items()}
        return AqlmWeight(stored, target, Layout(self._scheme, (len(shard.rows),), len(shard.columns)))

    def _groups(self, shard: Shard) -> range:
        size = self._scheme.group_size
        return range(shard.columns.start // size, shard.columns.stop // size)

    def _codebook_type(self, target: Target) -> torch.dtype:
        return min(target.compute_dtype, self._codebooks.dtype, key=lambda dtype: dtype.itemsize)
