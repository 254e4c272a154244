import shutil
from pathlib import Path

import pytest
import torch
from numba.core import event
from torch.testing import assert_close

import engine
import engine_aqlm
from engine_aqlm import cpu
from tests.kernels.batches import randn
from tests.kernels.packed import random_aqlm, stack_of
from tests.kernels.test_cpu_experts import DTYPES, make_logits, route_in_both
from tests.kernels.test_cpu_integers import (
    all_fenced,
    assert_is_product,
    assert_replay_follows,
    by_pair,
    fenced,
    threads,
)
from tests.kernels.test_cpu_runtime import run_python
from tests.support.paths import python_path_with

EXACTNESS = pytest.mark.parametrize("exact", [True, False], ids=["exact", "inexact"])
# Codebooks, bits and group size. The last two have the largest codebooks for tables, and larger ones.
SCHEMES = [(1, 16, 8), (1, 15, 8), (1, 16, 16), (2, 9, 4), (1, 1, 8), (1, 8, 8), (2, 8, 8), (3, 8, 4)]
SCHEMES += [(8, 8, 32), (16, 8, 32)]
COUNT_COMPILATIONS = """
import torch
from numba.core import event
from engine_aqlm import cpu
from tests.kernels.packed import random_aqlm

with event.install_recorder("numba:run_pass") as passes:
    cpu.linear(torch.ones(1, 8), *random_aqlm([1], 8, code_bits=1)[:2], True)
print(len(passes.buffer))
"""


def check_linear(layout, tensors, matrix, exact):
    """Tables serve up to two tokens."""
    x, tensors = randn(70, layout.columns), all_fenced(tensors)
    for tokens in 0, 1, 2, 3, 8, 70:
        assert_is_product(cpu.linear(fenced(x[:tokens]), layout, tensors, exact), x[:tokens], matrix)


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
@pytest.mark.parametrize(
    ("part_rows", "groups"), [([1], 1), ([5, 1, 2], 3), ([251], 64), ([256], 1), ([301, 1, 230], 299)]
)
def test_linear_matches_float64(scheme, part_rows, groups):
    check_linear(*random_aqlm(part_rows, groups * scheme[2], *scheme), False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_codebooks_of_any_dtype(dtype):
    check_linear(*random_aqlm([300, 7], 296, 2, 8, dtype=dtype), False)


@EXACTNESS
@pytest.mark.parametrize("count", [1, 3, 7])
def test_any_number_of_threads_will_do(exact, count):
    with threads(count):
        check_linear(*random_aqlm([8300, 101], 136, 2, 8), exact)


@pytest.mark.parametrize("scheme", [(1, 16, 8), (2, 8, 8)], ids=str)
def test_an_exact_token_does_not_depend_on_its_batch(scheme):
    layout, tensors, _ = random_aqlm([600, 9], 2600, *scheme)
    x = randn(150, 2600)
    whole = cpu.linear(x, layout, tensors, True)
    for tokens in slice(0, 1), slice(149, 150), slice(7, 9), slice(3, 19), slice(50, 121):
        assert torch.equal(cpu.linear(x[tokens], layout, tensors, True), whole[tokens])


@EXACTNESS
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_token_alone(exact, value):
    layout, tensors, matrix = random_aqlm([300], 64, 2, 8)
    x = randn(2, 64)
    x[0, 63] = value
    out = cpu.linear(x, layout, tensors, exact)
    assert not out[0].isfinite().any()
    assert_is_product(out[1:], x[1:], matrix)


@pytest.mark.parametrize(("scheme", "exact"), [((1, 12, 8), True), ((2, 8, 8), False)], ids=str)
@pytest.mark.parametrize(("tokens", "padding", "skew"), [(1, 0, 0), (5, 1, 0), (23, 2, 1), (130, 0, 99)])
@pytest.mark.parametrize(
    ("part_rows", "columns", "count"), [([3], 8, 1), ([515, 515], 296, 1), ([900], 1096, 3)]
)
@pytest.mark.parametrize("slots", [None, [2, -1, 0, 4, 2]])
def test_grouped_linear_matches_float64(
    scheme, exact, tokens, padding, skew, part_rows, columns, count, slots
):
    layout, tensors, matrices = stack_of(random_aqlm, 5, part_rows, columns, *scheme)
    routing, _ = route_in_both(make_logits(tokens, 5, skew), 2, padding=padding)
    tensors, slots = all_fenced(tensors), slots and torch.tensor(slots).int()
    wide = tensors | {"matrix": matrices.double()}
    for x in randn(tokens, columns), randn(2 * tokens, columns):
        expected = by_pair(
            x, routing, slots, wide, layout.rows, lambda x, own: (x.double() @ own["matrix"].T).float()
        )
        with threads(count):
            out = cpu.grouped_linear(fenced(x), layout, tensors, slots, routing, exact)
        assert_close(out, expected, atol=3e-6, rtol=1e-6)


@pytest.mark.parametrize("name", ["x", "codes", "codebooks", "scales"])
def test_a_tensor_that_does_not_fit_the_layout_raises(name):
    layout, tensors, _ = random_aqlm([4, 3], 64, 2, 8)
    tensors["x"] = randn(2, 64)
    tensors[name] = tensors[name][..., :-1].contiguous()
    with pytest.raises(ValueError, match="shape"):
        cpu.linear(tensors["x"], layout, tensors, False)


@pytest.mark.parametrize("tokens", [1, 9])
def test_a_replay_follows_new_inputs_routing_and_slots(tokens):
    plain = random_aqlm([200, 96], 120, 2, 8)[:2]
    experts = stack_of(random_aqlm, 5, [300, 300], 296, 2, 8)[:2]
    assert_replay_follows(tokens, cpu.linear, plain, cpu.grouped_linear, experts, False)


def test_the_first_call_compiles_for_every_batch_and_size():
    cpu.linear(randn(1, 64), *random_aqlm([3], 64, 2, 8)[:2], False)
    layout, tensors, _ = random_aqlm([300, 5], 256, 2, 8)
    with event.install_recorder("numba:compiler_lock") as compilations:
        for tokens in 1, 5, 300:
            cpu.linear(randn(tokens, 256), layout, tensors, False)
    assert not compilations.buffer


@pytest.mark.slow
def test_the_disk_cache_serves_until_the_plugin_or_the_toolkit_changes(tmp_path):
    for package in engine, engine_aqlm:
        source = Path(package.__file__).parent
        shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("__pycache__"))

    def compiles():
        path = python_path_with(tmp_path)
        return int(run_python("-c", COUNT_COMPILATIONS, PYTHONPATH=path, NUMBA_CACHE_DIR="")) > 0

    assert compiles()
    assert not compiles()
    for name in "engine_aqlm/cpu/decoder.py", "engine/kernels/cpu/products.py":
        with (tmp_path / name).open("a") as source:
            source.write("\n")
        assert compiles()
