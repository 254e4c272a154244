"""What adapters need to know of the base weights, which are read a few rows at a time, in any format."""

from collections.abc import Iterator

from torch import Tensor

from engine.plugin import Module, Segment, Site
from engine_lora.layout import shape_of

_PIECE_VALUES = 1 << 21


class BaseWeights:
    """Matrices and vectors are of this rank's part of a module."""

    def __init__(self) -> None:
        self._sites: dict[Module, tuple[Site, list[Segment]]] = {}

    def add(self, site: Site) -> None:
        for segment in site.segments:
            self._sites.setdefault(segment.module, (site, []))[1].append(segment)

    def equal(self, module: Module, matrix: Tensor) -> bool:
        pieces = self._pieces(module, None)
        return all(piece.to(matrix.dtype).cpu().equal(matrix[rows]) for rows, piece in pieces)

    def updated_lengths(self, module: Module, replacement: Tensor | None, down: Tensor, up: Tensor) -> Tensor:
        """Of each output's weights, once `up.T @ down` has been added. On the host, in float32."""
        site = self._sites[module][0]
        down, up = down.to(site.target.device).float(), up.to(site.target.device).float()
        squares = up.new_zeros(up.shape[1])
        for rows, piece in self._pieces(module, replacement):
            if module.kind == "embedding":
                squares += piece.float().addmm(down[:, rows].T, up).square_().sum(0)
            else:
                squares[rows] = piece.float().addmm(up[:, rows].T, down).square_().sum(1)
        has_all_inputs = down.shape[1] == shape_of(module)[1]
        return (squares if has_all_inputs else site.peers.sum(squares)).sqrt().cpu()

    def _pieces(self, module: Module, replacement: Tensor | None) -> Iterator[tuple[slice, Tensor]]:
        (site, segments), end = self._sites[module], 0
        if replacement is None:
            pieces = (piece for segment in segments for piece in site.read_rows(segment, _PIECE_VALUES))
        else:
            step = max(_PIECE_VALUES // module.columns, 1)
            pieces = (piece.to(site.target.device) for piece in replacement.split(step))
        for piece in pieces:
            yield slice(end, end := end + len(piece)), piece
