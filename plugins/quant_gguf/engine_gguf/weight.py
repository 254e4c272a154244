"""A matrix in memory. Joined projections may differ in type, so it has *parts*, each a range of its rows."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from engine.kernels import Routing, Tensors
from engine.kernels.reference import piecewise_linear, slotwise_linear
from engine.plugin import ExpertStack, Target, Weight
from engine_gguf.block_types import BlockType

_KERNEL_MODULES = {"triton": "gpu", "numba": "cpu"}


@dataclass(frozen=True)
class Part:
    """Each method is given the part's own tensors."""

    block_type: BlockType
    rows: int
    columns: int

    @cached_property
    def _layout(self) -> Any:
        return self.block_type.layout(self.rows, self.columns)

    def dequantize(self, tensors: Tensors, rows: slice | Tensor = slice(None)) -> Tensor:
        chosen = {name: tensor[rows] for name, tensor in tensors.items()}
        return cast(Tensor, self.block_type.module("reference").dequantize(self._layout, chosen))

    def lookup(self, tensors: Tensors, token_ids: Tensor, target: Target) -> Tensor:
        if kernel := self._kernel("lookup", target):
            return kernel(token_ids, self._layout, tensors, target.compute_dtype)
        return self.dequantize(tensors, token_ids).to(target.compute_dtype)

    def apply(self, tensors: Tensors, x: Tensor, target: Target) -> Tensor:
        if kernel := self._kernel("linear", target):
            return kernel(x, self._layout, tensors, target.exact)
        return piecewise_linear(x, self.rows, lambda rows: self.dequantize(tensors, rows))

    def apply_stack(
        self, tensors: Tensors, slots: Tensor | None, x: Tensor, routing: Routing, target: Target
    ) -> Tensor:
        if kernel := self._kernel("grouped_linear", target):
            return kernel(x, self._layout, tensors, slots, routing, target.exact)
        return slotwise_linear(
            x, self.rows, tensors, slots, routing, lambda x, own: self.apply(own, x, target)
        )

    def _kernel(self, name: str, target: Target) -> Callable[..., Tensor] | None:
        module = _KERNEL_MODULES.get(target.kernel_set)
        return getattr(self.block_type.module(module), name) if module else None


@dataclass(frozen=True, eq=False)
class BlockWeight(Weight):
    """A tensor's name starts with the number of its part, as in `0.codes`."""

    parts: tuple[Part, ...]

    @classmethod
    def of(cls, pieces: Sequence[tuple[Part, Tensors]], target: Target) -> "BlockWeight":
        """The pieces, one below the other. Neighbours of one type become one part."""
        parts: list[Part] = []
        tensors: dict[str, Tensor] = {}
        for _, neighbours in itertools.groupby(pieces, lambda piece: piece[0].block_type):
            alike, held = zip(*neighbours, strict=True)
            for name in held[0]:
                tensors[f"{len(parts)}.{name}"] = target.kernels.store_weight(*(each[name] for each in held))
            parts.append(replace(alike[0], rows=sum(part.rows for part in alike)))
        return cls(tensors, target, tuple(parts))

    def dequantize(self) -> Tensor:
        matrices = [part.dequantize(own) for part, own in self._split(self.tensors)]
        return _concatenate(matrices, 0).to(self.target.compute_dtype)

    def lookup(self, token_ids: Tensor) -> Tensor:
        # Only projections are joined.
        ((part, own),) = self._split(self.tensors)
        return part.lookup(own, token_ids, self.target)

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
        return self.of([piece for weight in weights for piece in weight._split(weight.tensors)], self.target)

    def _split(self, tensors: Tensors) -> Iterator[tuple[Part, Tensors]]:
        for number, part in enumerate(self.parts):
            prefix = f"{number}."
            yield (
                part,
                {
                    name.removeprefix(prefix): each
                    for name, each in tensors.items()
                    if name.startswith(prefix)
                },
            )


def _concatenate(tensors: list[Tensor], axis: int) -> Tensor:
    return torch.cat(tensors, axis) if len(tensors) > 1 else tensors[0]
