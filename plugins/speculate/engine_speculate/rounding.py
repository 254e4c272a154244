"""Rounds a site's weights, of any format, to the toolkit's grouped integers. It takes no calibration data."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from engine.kernels import IntLayout
from engine.kernels.integers import WORD_BITS, pad_columns
from engine.kernels.packing import pack_codes
from engine.plugin import Apply, Batch, ExpertStack, Segment, Site, SiteOutline, Target, Weight
from engine.plugin.integers import IntWeight

_GROUP_SIZE, _SCALES = 64, torch.bfloat16
# Codes of a width that has no kernels are cut in two, from the lowest bits up, and multiplied apart.
_PARTS = {3: (3,), 4: (4,), 5: (2, 3), 6: (2, 4), 7: (3, 4), 8: (8,)}
# On a CPU a piece stays in the cache, and on a GPU each takes dozens of launches.
_PIECE_VALUES = {"cpu": 1 << 18, "cuda": 1 << 23}
_SAMPLED_ROWS, _LARGEST_GAIN = 2048, 4


@dataclass(frozen=True)
class RoundedSite:
    gains: Tensor
    """Of the inputs. The columns were divided by them, so that a few large ones do not coarsen all others."""
    products: list[Apply]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        x = x * self.gains
        out, *others = [product(x, batch) for product in self.products]
        return out.add_(*others) if others else out


def rounded_bytes(site: SiteOutline, bits: int, target: Target) -> int:
    rows = [_describe_row(layout).values() for layout in _lay_out(site.rows, site.columns, bits)]
    row_bytes = sum(width * dtype.itemsize for row in rows for width, dtype in row)
    return site.num_experts * site.rows * row_bytes + site.columns * target.compute_dtype.itemsize


def round_site(site: Site, bits: int) -> RoundedSite:
    target, last, gains = site.target, site.segments[-1], _measure_columns(site)
    layouts = _lay_out(last.offset + len(last.shard.rows), len(last.shard.columns), bits)
    shape = (last.module.expert or 0) + 1, layouts[0].rows
    stacks = [
        {
            name: target.allocate((*shape, width), dtype)
            for name, (width, dtype) in _describe_row(each).items()
        }
        for each in layouts
    ]
    for segment in site.segments:
        end = segment.offset
        for rows in _read(site, segment):
            place = segment.module.expert or 0, slice(end, end := end + len(rows))
            for stack, part in zip(stacks, _round(rows.div_(gains), layouts), strict=True):
                for name, piece in part.items():
                    stack[name][place] = piece
    weights = (_as_weight(site, stack, layout) for stack, layout in zip(stacks, layouts, strict=True))
    return RoundedSite(gains, [site.product([weight]) for weight in weights])


def _lay_out(rows: int, columns: int, bits: int) -> list[IntLayout]:
    stored = max(pad_columns(columns + -columns % _GROUP_SIZE, width) for width in _PARTS[bits])
    return [
        IntLayout(
            bits=width,
            rows=rows,
            columns=columns,
            stored_columns=stored,
            group_size=_GROUP_SIZE,
            num_groups=stored // _GROUP_SIZE,
            is_reordered=False,
        )
        for width in _PARTS[bits]
    ]


def _describe_row(layout: IntLayout) -> dict[str, tuple[int, torch.dtype]]:
    """Its width and dtype in each of the tensors."""
    return {
        "codes": (layout.stored_columns * layout.bits // WORD_BITS, torch.int16),
        "scales": (layout.num_groups, _SCALES),
        "zeros": (layout.num_groups, torch.uint8),
    }


def _read(site: Site, segment: Segment, stride: int = 1) -> Iterator[Tensor]:
    """Its rows in float32, a few at a time."""
    return map(Tensor.float, site.read_rows(segment, _PIECE_VALUES[site.target.device.type], stride))


def _measure_columns(site: Site) -> Tensor:
    """Their sizes, in rows that are scaled alike. Training leaves those of large inputs small."""
    stride = math.ceil(sum(len(segment.shard.rows) for segment in site.segments) / _SAMPLED_ROWS)
    pieces = (rows for segment in site.segments for rows in _read(site, segment, stride))
    sizes = torch.stack([functional.normalize(rows).square_().sum(0) for rows in pieces]).sum(0).sqrt_()
    gains = (sizes / sizes.mean()).nan_to_num_(1).clamp_(1 / _LARGEST_GAIN, _LARGEST_GAIN)
    return gains.to(site.target.compute_dtype)


def _round(rows: Tensor, layouts: list[IntLayout]) -> Iterator[dict[str, Tensor]]:
    """To the nearest of even steps across each group's range."""
    top, padding = 2 ** sum(each.bits for each in layouts) - 1, layouts[0].stored_columns - rows.shape[1]
    groups = functional.pad(rows, (0, padding)).unflatten(1, (-1, _GROUP_SIZE))
    low, high = groups.amin(2).clamp_(max=0), groups.amax(2).clamp_(min=0)
    # Rounded up, so that the steps reach across.
    scales = ((high - low) * ((1 + torch.finfo(_SCALES).eps) / top)).clamp_(min=1e-30).to(_SCALES)
    zeros = (-low / scales).round_()
    codes = (groups / scales[..., None]).round_().add_(zeros[..., None]).clamp_(0, top).flatten(1)
    codes, zeros = codes.to(torch.uint8), zeros.to(torch.uint8)
    for layout in layouts:
        mask = 2**layout.bits - 1
        yield {"codes": pack_codes(codes & mask, layout.bits), "scales": scales, "zeros": zeros & mask}
        codes, zeros, scales = codes >> layout.bits, zeros >> layout.bits, scales * 2**layout.bits


def _as_weight(site: Site, stack: Mapping[str, Tensor], layout: IntLayout) -> Weight:
    first = IntWeight({name: tensor[0] for name, tensor in stack.items()}, site.target, layout)
    if site.kind != "grouped":
        return first
    like = first.with_tensors({name: tensor.to("meta") for name, tensor in first.tensors.items()})
    return ExpertStack(stack, site.target, like, slots=None, offset=0)
