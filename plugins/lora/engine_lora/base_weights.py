"""What adapters need to know of the base weights, which are read a few rows at a time, in any format."""

from collections.abc import Iterator

import torch
from torch import Tensor

from engine.plugin import Module, Site

_PIECE_VALUES = 1 << 21


class BaseWeights:
    def __init__(self) -> None:
        self._sites: dict[Module, Site] = {}

    def add(self, site: Site) -> None:
        self._sites |= {segment.module: site for segment in site.segments}

    def equal(self, module: Module, matrix: Tensor) -> bool:
        pieces = self._pieces(module, None)
        return all(piece.to(matrix.dtype).cpu().equal(matrix[rows]) for rows, piece in pieces)

    def updated_lengths(self, module: Module, replacement: Tensor | None, down: Tensor, up: Tensor) -> Tensor:
        """Of each output's weights, once `up.T @ down` has been added. On the host, in float32."""
        device = self._sites[module].target.device
        down, up = down.to(device).float(), up.to(device).float()
        squares = up.new_zeros(up.shape[1])
        for rows, piece in self._pieces(module, replacement):
            if module.kind == "embedding":
                squares += piece.float().addmm(down[:, rows].T, up).square_().sum(0)
            else:
                squares[rows] = piece.float().addmm(up[:, rows].T, down).square_().sum(1)
        return squares.sqrt().cpu()

    def _pieces(self, module: Module, replacement: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        site = self._sites[module]
        weight, first_row = site.materialize(module)
        step, device = max(_PIECE_VALUES // module.columns, 1), site.target.device
        for start in range(0, module.rows, step):
            rows = slice(start, min(start + step, module.rows))
            if replacement is None:
                numbers = torch.arange(rows.start, rows.stop, dtype=torch.int32, device=device)
                yield rows, weight.lookup(numbers + first_row)
            else:
                yield rows, replacement[rows].to(device)
