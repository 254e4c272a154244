"""The adapters' products in every kernel set, against each row worked out by itself in float64."""

import itertools
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from engine.kernels import load_kernels
from engine_lora import kernels as lora
from engine_lora.assignment import Assignment
from engine_lora.kernels.operands import BIAS, DOWN, FIELDS, GAIN, RANK, UP, Bank, Rows
from tests.kernels.batches import copy_to, make_layout, randn
from tests.kernels.test_triton_layers import assert_close

FIRST_ENTRY = 3


@dataclass(frozen=True)
class Case:
    kind: str
    tokens: int
    inputs: int = 72
    widths: tuple = (40, 9, 24)
    ranks: tuple = (5, 16, 1)
    """Each slot's highest."""
    experts: int = 1
    top_k: int = 1
    row_per_pair: bool = False

    def __str__(self):
        return f"{self.kind}-{self.tokens}x{self.inputs}-ranks{max(self.ranks)}-experts{self.experts}"


CASES = [
    Case("linear", 1, 1100, (300, 7), (35,)),
    Case("linear", 1, 8, (5,), (2,)),
    Case("linear", 7),
    Case("linear", 9),
    Case("linear", 53, 1030, (530, 33)),
    Case("linear", 19, ranks=(256, 17)),
    Case("linear", 530, 264, (136,)),
    Case("embedding", 1, 331, (96,), (20,)),
    Case("embedding", 37, 331, (70,)),
    Case("head", 1, widths=(331,), ranks=(7,)),
    Case("head", 21, widths=(331,)),
    Case("grouped", 1, widths=(40, 40), ranks=(33,), experts=5, top_k=2),
    Case("grouped", 4, widths=(50,), experts=7, top_k=3, row_per_pair=True),
    Case("grouped", 30, widths=(24, 24), experts=3, top_k=2),
    Case("grouped", 150, widths=(50,), experts=2, top_k=2, row_per_pair=True),
]
LARGE_CASES = [
    Case("linear", tokens, inputs, widths, (64, 16, 8))
    for tokens in (1, 64, 2100)
    for inputs, widths in ((4096, (4096, 1024, 1024)), (14336, (4096,)))
]


def random_bank(case, dtype):
    """What no entry points to is NaN. Also returns each module's parts, by slot, expert and segment."""
    rng, seeds, modules, pieces = random.Random(0), itertools.count(), {}, [[] for _ in case.ranks]
    table = torch.full((len(case.ranks), FIRST_ENTRY + case.experts * len(case.widths) + 1, FIELDS), -1)
    for slot, highest in enumerate(case.ranks):
        for index, (expert, segment) in enumerate(np.ndindex(case.experts, len(case.widths))):
            entry, width = table[slot, FIRST_ENTRY + index], case.widths[segment]
            entry[RANK] = rank = rng.choice([0, highest, highest // 2 + 1]) if index else highest
            shapes = {DOWN: (rank, case.inputs), UP: (rank, width)}
            shapes |= {field: (1, width) for field in (BIAS, GAIN) if rng.random() < 0.4}
            for field, shape in shapes.items() if rank else ():
                spread = {DOWN: case.inputs, UP: rank}.get(field, 16) ** -0.5
                values = (spread * randn(*shape, seed=next(seeds))).to(dtype)
                modules.setdefault((slot, expert, segment), {})[field] = values.double()
                entry[field] = sum(map(len, pieces[slot]))
                pieces[slot] += [values.flatten(), values.new_full([-values.numel() % 64], torch.nan)]
    values = torch.nn.utils.rnn.pad_sequence(list(map(torch.cat, pieces)), True, torch.nan)
    return (values, table), modules


def run(kernel_set, case, values, table, slots, x, out, logits):
    kernels, device, routing = lora.load_kernels(kernel_set), x.device, None
    bank = Bank(values, table, FIRST_ENTRY, case.inputs, case.widths, max(case.ranks))
    assignment = Assignment(case.tokens, len(case.ranks), device)
    rows = assignment.fill(slots, kernels.tile_rows(case.tokens))
    if case.kind == "grouped":
        # The last of several rows is padding.
        layout = make_layout([(0, max(case.tokens - 1, 1))], min(case.tokens - 1, 1))
        routing = load_kernels(kernel_set).route(logits, case.top_k, True, copy_to(device, layout))
    if case.kind in ("head", "grouped"):
        rows = Rows(rows.slots, routing=routing)
    out = kernels.adapt(lambda: out, x, bank, rows)
    return out, routing.experts.flatten() if routing else torch.zeros_like(rows.slots)


def check(call, kernel_set, case, stored, computed):
    bank, modules = random_bank(case, stored)
    slots = np.random.default_rng(0).integers(-1, len(case.ranks), case.tokens, np.int32)
    slots[0], num_rows = 0, case.tokens * case.top_k
    x = randn(num_rows if case.row_per_pair else case.tokens, case.inputs, seed=1, dtype=computed)
    x.view(case.tokens, -1)[torch.from_numpy(slots < 0)] = torch.nan
    if case.kind == "embedding":
        x = torch.arange(case.inputs - 1, 0, -7, dtype=torch.int32)[: case.tokens]
    base, logits = randn(num_rows, sum(case.widths), seed=2, dtype=computed), randn(case.tokens, case.experts)

    found, experts = call(run, kernel_set, case, *bank, slots, x, base.clone(), logits.to(computed))

    expected = base.to(torch.float64, copy=True)
    inputs = x.double() if x.dim() == 2 else torch.eye(case.inputs, dtype=torch.float64)[x]
    for row, expert in enumerate(experts.tolist()):
        for segment, part in enumerate(expected[row].split(case.widths)):
            if module := modules.get((slots[row // case.top_k], expert, segment)):
                part += (module[DOWN] @ inputs[row * len(x) // num_rows]) @ module[UP]
                part += module[BIAS][0] if BIAS in module else 0
                part *= 1 + module[GAIN][0] if GAIN in module else 1
    assert (expected - base).abs().max() > 0.1
    assert_close(found, expected, computed)
    untouched = expected == base
    assert found[untouched].equal(base[untouched])


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("stored", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kernel_set", ["torch", "numba"])
def test_on_a_cpu(kernel_set, stored, case):
    check(lambda function, *arguments: function(*arguments), kernel_set, case, stored, torch.float32)


@pytest.mark.parametrize("case", [*CASES, *LARGE_CASES[:4]], ids=str)
def test_on_several_threads(case):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        test_on_a_cpu("numba", torch.float32, case)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_in_triton(triton_kernels, case):
    check(triton_kernels.call, "triton", case, triton_kernels.dtype, triton_kernels.dtype)


@pytest.mark.parametrize("case", LARGE_CASES, ids=str)
def test_at_real_sizes(triton_on_card, case):
    test_in_triton(triton_on_card, case)
