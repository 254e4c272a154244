"""What adapters need to know of the base weights, which are read a few rows at a time, in any format."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.plugin import ExpertStack, Module, Segment, Site, Weight

_PIECE_VALUES = 1 << 21


class BaseWeights:
    def __init__(self) -> None:
        self._places: dict[Module, tuple[Site, Segment]] = {}

    def add(self, site: Site) -> None:
        self._places |= {segment.module: (site, segment) for segment in site.segments}

    def equal(self, module: Module, matrix: Tensor) -> bool:
        pieces = self._pieces(module, None)
        return all(piece.to(matrix.dtype).cpu().equal(matrix[rows]) for rows, piece in pieces)

    def updated_lengths(self, module: Module, replacement: Tensor | None, down: Tensor, up: Tensor) -> Tensor:
        """Of each output's weights, once `up.T @ down` has been added. On the host, in float32."""
        device = self._places[module][0].target.device
        down, up = down.to(device).float(), up.to(device).float()
        squares = up.new_zeros(up.shape[1])
        for rows, piece in self._pieces(module, replacement):
            if module.kind == "embedding":
                squares += piece.float().addmm(down[:, rows].T, up).square_().sum(0)
            else:
                squares[rows] = piece.float().addmm(up[:, rows].T, down).square_().sum(1)
        return squares.sqrt().cpu()

    def _pieces(self, module: Module, replacement: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        site, segment = self._places[module]
        weight, first_row = _locate(site, segment)
        step, device = max(_PIECE_VALUES // module.columns, 1), site.target.device
        for start in range(0, module.rows, step):
            rows = slice(start, min(start + step, module.rows))
            if replacement is None:
                numbers = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=device)
                yield rows, weight.lookup(numbers + first_row)
            else:
                yield rows, replacement[rows].to(device)


def _locate(site: Site, segment: Segment) -> tuple[Weight, int]:
    """The weight that holds a segment, and its first row there."""
    if (expert := segment.module.expert) is None:
        is_joined = len(site.weights) == 1
        return (
            (site.weights[0], segment.offset)
            if is_joined
            else (site.weights[site.segments.index(segment)], 0)
        )
    stacks = (
        each for each in site.weights if isinstance(each, ExpertStack) and each.offset <= segment.offset
    )
    for stack in sorted(stacks, key=lambda stack: -stack.offset):
        if (slot := expert if stack.slots is None else int(stack.slots[expert])) >= 0:
            own = {name: tensor[slot].clone() for name, tensor in stack.tensors.items()}
            return stack.like.with_tensors(own), segment.offset - stack.offset
    raise AssertionError("every expert is in a stack")
