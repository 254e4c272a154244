import ctypes
import mmap
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from numba.core import event
from torch.testing import assert_close

from engine.kernels import cpu
from engine.kernels.cpu.recording import Recording
from engine.kernels.packing import pack_codes
from tests.kernels.batches import make_layout, randn
from tests.kernels.packed import random_integers, stack_of
from tests.kernels.test_cpu_experts import DTYPES, make_logits, route_in_both

EXACTNESS = pytest.mark.parametrize("exact", [True, False], ids=["exact", "rounded"])
# Each shape of tile, alone and after the others, and more than one block.
TOKENS = 0, 1, 2, 3, 4, 7, 17, 70


def fenced(tensor):
    """A copy that ends where a forbidden page begins, so that reading past it kills the process."""
    if not tensor.numel():
        return tensor
    size = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    fence = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def all_fenced(tensors):
    return {name: fenced(tensor) for name, tensor in tensors.items()}


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def assert_is_product(out, x, matrix):
    assert_close(out, (x.double() @ matrix.double().T).float(), atol=3e-6, rtol=1e-6)


def by_pair(x, routing, slots, tensors, rows, linear):
    """What a grouped linear should give, from a plain one for each slot."""
    experts = routing.experts.flatten()
    chosen = experts if slots is None else slots[experts].where(experts >= 0, -1)
    x, out = x.repeat_interleave(len(experts) // len(x), 0), torch.zeros(len(experts), rows)
    for slot in range(len(tensors["scales"])):
        out[chosen == slot] = linear(x[chosen == slot], {name: each[slot] for name, each in tensors.items()})
    return out


def stored_order(layout, tensors):
    columns = torch.arange(layout.stored_columns)
    return tensors.get("order", columns.where(columns < layout.columns, -1)).long()


def as_rounded(x, layout, tensors):
    """What the kernels make of `x`, read back through an identity matrix of the same layout."""
    identity = stored_order(layout, tensors) == torch.arange(layout.columns)[:, None]
    # The kernels make 8-bit codes signed, and a zero that they must add back would blur the reading.
    by_group, zero = (layout.columns, layout.num_groups), 128 * (layout.bits == 8)
    tensors = tensors | {
        "codes": pack_codes(identity.to(torch.uint8) + zero, layout.bits),
        "scales": torch.ones(by_group, dtype=tensors["scales"].dtype),
        "zeros": torch.full(by_group, zero, dtype=torch.uint8),
    }
    return cpu.int_linear(x, replace(layout, rows=layout.columns), tensors, False)


def check_linear(layout, tensors, matrix, exact, batches=TOKENS):
    x, tensors = randn(max(batches), layout.columns), all_fenced(tensors)
    seen = x if exact else as_rounded(x, layout, tensors)
    for tokens in batches:
        assert_is_product(cpu.int_linear(fenced(x[:tokens]), layout, tensors, exact), seen[:tokens], matrix)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("group_size", [8, 24, 32, 128, 4000, None])
@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 37), (130, 576), (11, 2603)])
def test_exact_linear_matches_float64(bits, group_size, reordered, rows, columns):
    check_linear(*random_integers(rows, columns, bits, group_size, reordered), True)


@pytest.mark.parametrize(
    ("bits", "group_size", "columns"),
    [
        *[(4, size, columns) for size in (32, 64, 96, 128, 256, 8192) for columns in (61, 576, 1152)],
        *[(4, size, 4224) for size in (32, 128)],  # four tokens take two chunks
        (2, 32, 50),
        (2, 32, 1216),
        (3, 128, 100),
        (3, 128, 1152),
        (8, 64, 64),
        (8, 64, 1210),
    ],
)
@pytest.mark.parametrize(("rows", "reordered"), [(1, False), (6, True), (531, False)])
def test_rounded_linear_matches_float64_on_the_rounded_inputs(bits, group_size, columns, rows, reordered):
    check_linear(*random_integers(rows, columns, bits, group_size, reordered), False)


def test_one_rounded_token_may_take_several_chunks():
    layout, tensors, matrix = random_integers(9, 16512)
    # Values of one magnitude survive rounding, but for the scale's own error.
    x = randn(3, 16512).sign()
    rounded = as_rounded(x[:, :128].contiguous(), *random_integers(1, 128)[:2])[0, 0].abs()
    assert_is_product(cpu.int_linear(x, layout, tensors, False), x * rounded, matrix)


@pytest.mark.parametrize(("group_size", "columns"), [(8, 128), (48, 192), (None, 128), (32, 96)])
def test_layouts_without_whole_units_are_not_rounded(group_size, columns):
    layout, tensors, matrix = random_integers(9, columns, 4, group_size)
    x = randn(5, columns)
    assert_is_product(cpu.int_linear(x, layout, tensors, False), x, matrix)


@EXACTNESS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scales_of_any_dtype(exact, dtype):
    for group_size in 128, 256:
        check_linear(*random_integers(37, 384, 4, group_size, dtype=dtype), exact)


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("magnitude", [1e-20, 1, 1e20])
def test_rounding_errs_by_half_a_step_of_a_few_neighbours(group_size, magnitude):
    layout, tensors, _ = random_integers(1, 512, 4, group_size)
    x = magnitude * randn(20, 512) * (3 * randn(20, 512, seed=1)).exp()
    # A multiplier serves the same word of one run in each unit of a step.
    by_word = x.abs().view(20, -1, max(group_size // 64, 1), 2, 4, 8)
    peaks = by_word.amax((2, 4), keepdim=True).expand_as(by_word).flatten(1)
    grain = x.abs().amax(1, keepdim=True) / 32766
    errors = (as_rounded(x, layout, tensors) - x).abs()
    assert (errors <= (peaks + 1.5 * grain) / 254 + 2**-21 * peaks).all()
    assert (errors > peaks / 300).any()


@pytest.mark.parametrize(("bits", "group_size"), [(4, 128), (8, 64)])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_overflow(bits, group_size, sign):
    layout, tensors, _ = random_integers(3, 256, bits, group_size)
    tensors["codes"].fill_(-1), tensors["zeros"].zero_(), tensors["scales"].fill_(1)
    out = cpu.int_linear(torch.full((1, 256), 1.0 * sign), layout, tensors, False)
    assert_close(out, torch.full((1, 3), 256.0 * sign * (2**bits - 1)), atol=0, rtol=1.5 / 32766)


@EXACTNESS
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("reordered", [False, True])
def test_a_value_that_is_not_finite_spoils_its_token_alone(exact, value, reordered):
    layout, tensors, _ = random_integers(21, 250, reordered=reordered)
    x = randn(7, 250)
    x[3] = 0
    clean, spoiled = cpu.int_linear(x, layout, tensors, exact), torch.tensor([0, 5, 6])
    x[spoiled, torch.tensor([0, 249, 77])] = value
    out = cpu.int_linear(x, layout, tensors, exact)
    assert not out[spoiled].isfinite().any()
    assert torch.equal(out[1:5], clean[1:5]) and not out[3].any()


@pytest.mark.parametrize(("bits", "group_size"), [(4, 128), (3, None)])
@pytest.mark.parametrize(("rows", "columns"), [(131, 576), (50, 2603)])
def test_an_exact_token_does_not_depend_on_its_batch(bits, group_size, rows, columns):
    layout, tensors, _ = random_integers(rows, columns, bits, group_size)
    x = randn(300, columns)
    whole = cpu.int_linear(x, layout, tensors, True)
    for tokens in slice(0, 1), slice(299, 300), slice(7, 9), slice(3, 19), slice(100, 171):
        assert torch.equal(cpu.int_linear(x[tokens], layout, tensors, True), whole[tokens])


@EXACTNESS
@pytest.mark.parametrize("count", [2, 3, 7])
def test_any_number_of_threads_will_do(exact, count):
    with threads(count):
        check_linear(*random_integers(1103, 1280, reordered=True), exact)


@EXACTNESS
@pytest.mark.parametrize(("group_size", "reordered"), [(128, False), (128, True), (None, True)])
@pytest.mark.parametrize(("tokens", "padding", "skew"), [(1, 0, 0), (23, 2, 1), (203, 0, 99)])
@pytest.mark.parametrize(("rows", "columns", "count"), [(3, 100, 1), (1103, 256, 3), (30, 2688, 2)])
@pytest.mark.parametrize("slots", [None, [2, -1, 0, 4, 2]])
def test_a_pair_gives_the_bits_of_linear(
    exact, group_size, reordered, tokens, padding, skew, rows, columns, count, slots
):
    layout, tensors, _ = stack_of(random_integers, 5, rows, columns, 4, group_size, reordered)
    routing, _ = route_in_both(make_logits(tokens, 5, skew), 2, padding=padding)
    tensors, slots = all_fenced(tensors), slots and fenced(torch.tensor(slots).int())
    for x in randn(tokens, columns), randn(2 * tokens, columns):
        expected = by_pair(
            x, routing, slots, tensors, rows, lambda x, own: cpu.int_linear(x, layout, own, exact)
        )
        with threads(count):
            assert torch.equal(
                cpu.int_grouped_linear(fenced(x), layout, tensors, slots, routing, exact), expected
            )


@EXACTNESS
def test_no_tokens_give_no_pairs(exact):
    layout, tensors, _ = stack_of(random_integers, 3, 9, 128, reordered=True)
    routing, _ = route_in_both(randn(0, 3), 2)
    assert cpu.int_grouped_linear(randn(0, 128), layout, tensors, None, routing, exact).shape == (0, 9)


@pytest.mark.parametrize("slots", [None, [0, 1, 2], [0, 1, -2]])
def test_a_slot_outside_the_stack_raises(slots):
    layout, tensors, _ = stack_of(random_integers, 2, 4, 128, reordered=True)
    routing, _ = route_in_both(torch.tensor([[1.0, 0.0, 2.0]]), 2)
    with pytest.raises(IndexError, match="slot"):
        slots = slots and torch.tensor(slots).int()
        cpu.int_grouped_linear(randn(1, 128), layout, all_fenced(tensors), slots, routing, True)


@pytest.mark.parametrize("name", ["x", "codes", "scales", "zeros", "order", "groups"])
def test_a_tensor_that_does_not_fit_the_layout_raises(name):
    layout, tensors, _ = random_integers(4, 100, group_size=None)
    tensors["x"] = randn(2, 100)
    tensors[name] = tensors[name][..., :-1].contiguous()
    with pytest.raises(ValueError, match="shape"):
        cpu.int_linear(tensors["x"], layout, tensors, True)


@EXACTNESS
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("reordered", [False, True])
def test_a_replay_follows_new_inputs_routing_and_slots(exact, tokens, reordered):
    plain = random_integers(250, 120, reordered=reordered)[:2]
    experts = stack_of(random_integers, 5, 33, 250, reordered=reordered)[:2]
    assert_replay_follows(tokens, cpu.int_linear, plain, cpu.int_grouped_linear, experts, exact)


def assert_replay_follows(tokens, linear, plain, grouped_linear, experts, exact):
    """For a matrix, and five experts that read its outputs."""
    x, logits, slots = torch.zeros(tokens, plain[0].columns), torch.zeros(tokens, 5), torch.arange(5).int()
    step = make_layout([(0, tokens)])

    def run():
        hidden, routing = linear(x, *plain, exact), cpu.route(logits, 2, True, step)
        return grouped_linear(hidden, *experts, slots, routing, exact)

    recording = Recording(run)
    for seed in range(3):
        x.copy_(randn(*x.shape, seed=seed))
        logits.copy_(randn(tokens, 5, seed=seed))
        slots.copy_(slots.roll(1))
        recording.replay()
        assert torch.equal(recording.output, run())


@EXACTNESS
def test_the_first_call_compiles_for_every_batch(exact):
    layout, tensors, _ = random_integers(40, 256, reordered=True)
    cpu.int_linear(randn(1, 256), layout, tensors, exact)
    with event.install_recorder("numba:compiler_lock") as compilations:
        for tokens in 2, 5, 300:
            cpu.int_linear(randn(tokens, 256), layout, tensors, exact)
    assert not compilations.buffer
