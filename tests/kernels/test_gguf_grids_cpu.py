import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from engine_gguf.grids import cpu, reference
from engine_gguf.grids.cpu import binding
from engine_gguf.grids.layout import SCHEMES, Layout
from tests.kernels.batches import randn
from tests.kernels.packed import random_grids, stack_of
from tests.kernels.test_cpu_experts import make_logits, route_in_both
from tests.kernels.test_cpu_integers import (
    EXACTNESS,
    all_fenced,
    assert_is_product,
    assert_replay_follows,
    by_pair,
    fenced,
    threads,
)
from tests.kernels.test_gguf_cpu import TOKENS, rounded_by_span

EVERY_TYPE = pytest.mark.parametrize("name", SCHEMES)
WIDTHS = 256, 768, 2304


def as_seen(x, layout, exact):
    return x if exact else rounded_by_span(x, layout.scheme.factors.columns)


@EVERY_TYPE
@EXACTNESS
@pytest.mark.parametrize("rows", [1, 7, 43])
def test_linear_matches_float64(name, exact, rows):
    for columns in WIDTHS:
        layout, tensors, matrix = random_grids(name, rows, columns)
        x, tensors = randn(max(TOKENS), columns), all_fenced(tensors)
        seen = as_seen(x, layout, exact)
        for tokens in TOKENS:
            assert_is_product(cpu.linear(fenced(x[:tokens]), layout, tensors, exact), seen[:tokens], matrix)


@EVERY_TYPE
def test_lookup_gives_the_oracles_bits(name):
    for columns in WIDTHS:
        layout, tensors, matrix = random_grids(name, 200, columns)
        ids = fenced(torch.arange(200, dtype=torch.int32).flip(0))
        assert torch.equal(cpu.lookup(ids, layout, all_fenced(tensors), torch.float32), matrix[ids])


def sign_bits(scheme):
    """A block in which only they are set."""
    signs, items = scheme.signs, np.arange(32)[:, None]
    bits = np.zeros(8 * scheme.block_bytes, bool)
    bits[signs.first_bits(items) + np.arange(signs.width)] = True
    return torch.from_numpy(np.packbits(bits, bitorder="little"))


@EVERY_TYPE
def test_the_largest_products_do_not_saturate(name):
    layout, tensors, _ = random_grids(name, 512, 256)
    # Blocks of one repeated byte, which repeat an entry: all positive, then all negative.
    repeated, signs = torch.arange(256, dtype=torch.uint8)[:, None, None], sign_bits(layout.scheme)
    tensors["fields"] = torch.cat([repeated & ~signs, repeated | signs])
    if name == "TQ1_0":  # its indices stop at 3**8
        tensors["fields"][..., 32:] = 0
    x, matrix = torch.tensor([[1.0], [-1.0]]).repeat(3, 256), reference.dequantize(layout, tensors)
    for tokens in slice(0, 1), slice(1, 2), slice(2), slice(6):
        expected = x[tokens] @ matrix.T
        assert_close(cpu.linear(x[tokens], layout, tensors, False), expected, atol=1e-5, rtol=1.5 / 32766)


@EXACTNESS
@pytest.mark.parametrize(("tokens", "padding", "skew"), [(1, 0, 0), (23, 2, 1), (203, 0, 99)])
@pytest.mark.parametrize("slots", [None, [2, -1, 0, 4, 2]])
def test_grouped_linear_matches_float64(exact, tokens, padding, skew, slots):
    layout, tensors, matrices = stack_of(random_grids, 5, "IQ2_XS", 603, 512)
    routing, _ = route_in_both(make_logits(tokens, 5, skew), 2, padding=padding)
    tensors, slots = all_fenced(tensors), slots and fenced(torch.tensor(slots).int())
    x, wide = randn(tokens, 512), tensors | {"matrix": matrices.double()}
    seen = as_seen(x, layout, exact).double()
    expected = by_pair(seen, routing, slots, wide, 603, lambda x, own: (x @ own["matrix"].T).float())
    with threads(3):
        out = cpu.grouped_linear(fenced(x), layout, tensors, slots, routing, exact)
    assert_close(out, expected, atol=3e-6, rtol=1e-6)


@EXACTNESS
def test_a_replay_follows_new_inputs_routing_and_slots(exact):
    plain, experts = random_grids("IQ1_M", 256, 256)[:2], stack_of(random_grids, 5, "IQ2_S", 33, 256)[:2]
    assert_replay_follows(1, cpu.linear, plain, cpu.grouped_linear, experts, exact)


@EXACTNESS
@pytest.mark.parametrize("key", ["x", "fields", "scales"])
def test_a_tensor_that_does_not_fit_the_layout_raises(exact, key):
    layout, tensors, _ = random_grids("IQ3_S", 4, 512)
    tensors["x"] = randn(2, 512)
    tensors[key] = tensors[key].chunk(2, 1)[0].contiguous()
    with pytest.raises(ValueError, match="shape"):
        cpu.linear(tensors["x"], layout, tensors, exact)


def test_a_part_of_a_block_raises():
    layout, tensors, _ = random_grids("IQ3_S", 4, 256)
    with pytest.raises(ValueError, match="whole blocks"):
        cpu.linear(randn(1, 320), Layout(layout.scheme, 4, 320), tensors, True)


def test_threads_that_meet_a_type_together_get_the_same_tables(monkeypatch):
    """Or one of them reads tables that the other's have replaced and freed."""
    together, make_pickers = threading.Barrier(2, timeout=60), binding.make_pickers
    monkeypatch.setattr(binding, "make_pickers", lambda scheme: (together.wait(), make_pickers(scheme))[1])
    unmet = replace(SCHEMES["IQ1_S"], divisor=3)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(binding._describe, [unmet, unmet])
    assert first == second
