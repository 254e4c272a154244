"""A matrix in memory. Joined projections may differ in type, so it has *parts*, each a range of its rows."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.plugin import ExpertStack, Target, Weight
from engine_gguf.part import Part


@dataclass(frozen=True, eq=False)
class BlockWeight(Weight):
    """A tensor's name starts with the number of its part, as in `0.codes`."""

    parts: tuple[Part, ...]

    @classmethod
    def of(cls, pieces: Sequence[tuple[Part, Tensors]], target: Target) -> "BlockWeight":
        """The pieces, one below the other."""
        tensors = {f"{number}.{name}": own[name] for number, (_, own) in enumerate(pieces) for name in own}
        return cls(tensors, target, tuple(part for part, _ in pieces))

    def dequantize(self) -> Tensor:
        matrices = [part.dequantize(own) for part, own in self._split(self.tensors)]
        return _concatenate(matrices, 0).to(self.target.compute_dtype)

    def lookup(self, token_ids: Tensor) -> Tensor:
        (first, tensors), *others = self._split(self.tensors)
        start = first.rows
        found = first.lookup(tensors, token_ids.clamp(max=start - 1) if others else token_ids, self.target)
        for part, own in others:
            rows = part.lookup(own, (token_ids - start).clamp(0, part.rows - 1), self.target)
            found, start = rows.where(token_ids[:, None] >= start, found), start + part.rows
        return found

    def apply(self, x: Tensor) -> Tensor:
        return _concatenate([part.apply(own, x, self.target) for part, own in self._split(self.tensors)], 1)

    def apply_stack(self, stack: ExpertStack, x: Tensor, routing: Routing) -> Tensor:
        pieces = self._split(stack.tensors)
        return _concatenate(
            [part.apply_stack(own, stack.slots, x, routing, self.target) for part, own in pieces], 1
        )

    def join(self, others: Sequence[Weight]) -> Weight | None:
        weights = [weight for weight in (self, *others) if isinstance(weight, BlockWeight)]
        if len(weights) <= len(others):
            return None
        pieces = [piece for weight in weights for piece in weight._split(weight.tensors)]
        runs = itertools.groupby(pieces, lambda piece: (piece[0].block_type, piece[1].keys()))
        return self.of([self._merge(*zip(*alike, strict=True)) for _, alike in runs], self.target)

    def _merge(self, parts: Sequence[Part], held: Sequence[Tensors]) -> tuple[Part, Tensors]:
        tensors = {name: self.target.kernels.store_weight(*(own[name] for own in held)) for name in held[0]}
        return replace(parts[0], rows=sum(part.rows for part in parts)), tensors

    def _split(self, tensors: Tensors) -> Iterator[tuple[Part, Tensors]]:
        for number, part in enumerate(self.parts):
            names = (name for name in tensors if name.startswith(f"{number}."))
            yield part, {name.partition(".")[2]: tensors[name] for name in names}


@dataclass(frozen=True, eq=False)
class TiledWeight(BlockWeight):
    """Its blocks keep the order of `orders.tiled`, so the inputs are put in that order too."""

    num_tiles: int
    head_size: int

    def dequantize(self) -> Tensor:
        return self._grouped(super().dequantize())

    def lookup(self, token_ids: Tensor) -> Tensor:
        return self._grouped(super().lookup(token_ids))

    def apply(self, x: Tensor) -> Tensor:
        tiles = x.view(len(x), -1, self.num_tiles, self.head_size).transpose(1, 2)
        return super().apply(tiles.reshape(x.shape))

    def join(self, others: Sequence[Weight]) -> Weight | None:
        return None

    def _grouped(self, rows: Tensor) -> Tensor:
        return rows.view(len(rows), self.num_tiles, -1, self.head_size).transpose(1, 2).reshape(rows.shape)


def _concatenate(tensors: list[Tensor], axis: int) -> Tensor:
    return torch.cat(tensors, axis) if len(tensors) > 1 else tensors[0]
