"""Random packed matrices for the kernels' tests, each with the float32 matrix that it stands for."""

import torch

from engine.kernels.integers import IntLayout, pad_columns
from engine.kernels.packing import pack_codes
from engine_aqlm.layout import Layout, Scheme
from engine_gguf.grids import layout as grids
from engine_gguf.grids.repack import repack as repack_grids
from engine_gguf.scaled import layout as scaled
from engine_gguf.scaled.repack import repack
from tests.support.ggml import random_blocks


def random_integers(rows, columns, bits=4, group_size=128, reordered=False, dtype=torch.float16, seed=0):
    """A `group_size` of None gives ragged groups. `dtype` is that of the scales."""
    generator = torch.Generator().manual_seed(seed)
    is_ragged = group_size is None
    stored = pad_columns(columns + 21 * is_ragged, bits)
    num_groups = 5 if is_ragged else -(-stored // group_size)
    codes = torch.randint(2**bits, (rows, stored), generator=generator, dtype=torch.uint8)
    zeros = torch.randint(2**bits, (rows, num_groups), generator=generator, dtype=torch.uint8)
    scales = ((torch.rand(rows, num_groups, generator=generator) + 0.5) / 2**bits / columns**0.5).to(dtype)
    tensors = {"codes": pack_codes(codes, bits), "scales": scales, "zeros": zeros}

    order, groups = torch.arange(stored), torch.arange(stored) // (group_size or 1)
    if reordered or is_ragged:
        order = torch.randperm(stored, generator=generator)
        tensors["order"] = order.where(order < columns, -1).int()
    if is_ragged:
        tensors["groups"] = torch.randint(num_groups, (stored // 8,), generator=generator).int()
        groups = tensors["groups"].repeat_interleave(8)
    matrix = torch.empty(rows, stored)
    matrix[:, order] = (codes.float() - zeros[:, groups]) * scales[:, groups]
    layout = IntLayout(
        bits=bits,
        rows=rows,
        columns=columns,
        stored_columns=stored,
        group_size=group_size,
        num_groups=num_groups,
        is_reordered="order" in tensors,
    )
    return layout, tensors, matrix[:, :columns]


def random_aqlm(part_rows, columns, num_codebooks=1, code_bits=16, group_size=8, dtype=torch.float16, seed=0):
    """`dtype` is that of the codebooks."""
    generator = torch.Generator().manual_seed(seed)
    rows, shape = sum(part_rows), (len(part_rows), num_codebooks, 2**code_bits, group_size)
    codebooks = torch.randn(shape, generator=generator).to(dtype)
    codes = torch.randint(2**code_bits, (rows, columns // group_size, num_codebooks), generator=generator)
    scales = (torch.rand(rows, generator=generator) + 0.5) / (columns * num_codebooks) ** 0.5
    parts = [
        sum(book[own[:, :, index]] for index, book in enumerate(books.float())).flatten(1)
        for books, own in zip(codebooks, codes.split(list(part_rows)), strict=True)
    ]
    scheme = Scheme(num_codebooks=num_codebooks, code_bits=code_bits, group_size=group_size)
    layout = Layout(scheme, tuple(torch.tensor(part_rows).cumsum(0).tolist()), columns)
    stored = codes.to(torch.uint8 if code_bits <= 8 else torch.int16)
    return (
        layout,
        {"codes": stored, "codebooks": codebooks, "scales": scales},
        torch.cat(parts) * scales[:, None],
    )


def random_scaled(type_name, rows, columns, seed=0):
    """In one of GGUF's types that have a code for each weight."""
    stored, matrix = random_blocks(type_name, rows, columns, seed)
    return scaled.Layout(scaled.SCHEMES[type_name], rows, columns), repack(type_name, stored), matrix


def random_grids(type_name, rows, columns, seed=0):
    """In one of GGUF's types that have an index for several weights."""
    stored, matrix = random_blocks(type_name, rows, columns, seed)
    return grids.Layout(grids.SCHEMES[type_name], rows, columns), repack_grids(type_name, stored), matrix


def stack_of(make, num_slots, *arguments, **options):
    """What `make` gives, with a leading axis of slots."""
    layouts, tensors, matrices = zip(
        *(make(*arguments, **options, seed=s) for s in range(num_slots)), strict=True
    )
    stacked = {name: torch.stack([each[name] for each in tensors]) for name in tensors[0]}
    return layouts[0], stacked, torch.stack(matrices)
