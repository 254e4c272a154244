"""How the CPU kernels live in a process: threads, torch's settings, misuse, compilation and its cache."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from numba.core import event
from torch.testing import assert_close

import engine
from engine.kernels import HeadNorms, Rotation, cpu, load_kernels, reference
from engine.kernels.cpu.target import HAS_VNNI
from tests.kernels.batches import split_heads
from tests.kernels.test_cpu_attention import make_step
from tests.support.paths import python_path_with

ROOT = Path(__file__).parents[2]
COUNT_COMPILATIONS = """
import torch
from numba.core import event
from engine.kernels import cpu

with event.install_recorder("numba:run_pass") as passes:
    assert cpu.gated_activation(torch.tensor([[0.0, 1.0]]), "silu").item() == 0
print(len(passes.buffer))
"""


def make_layer(runs, window=None, soft_cap=None, activation="silu", extras=True, eps=1e-5):
    """A function that runs every kernel on fixed inputs, with or without their optional arguments."""
    torch.manual_seed(0)
    cache, layout = make_step(runs, 2, 32, 16, torch.bfloat16)
    rows = len(layout.positions)
    x, weight, ones = torch.randn(rows, 96), torch.randn(256, 96).bfloat16() / 10, torch.ones(rows)
    gains, frequencies, keys = torch.ones(96), torch.rand(16), torch.ones(rows, 2, dtype=torch.int32)
    settings = ones / 100, *((9 * ones.int(), ones / 2) if extras else (None, None))
    norms = HeadNorms(*torch.rand(3, 32), eps) if extras else None
    rotation = Rotation(frequencies, 1, frequencies / 2 if extras else None, 50)
    router, experts = torch.randn(rows, 5), torch.randn(5, 70, 128).bfloat16() / 10
    slots = torch.randperm(5, dtype=torch.int32) if extras else None

    def run():
        hidden, _ = cpu.add_rms_norm(cpu.rms_norm(x, gains, eps), x, gains, eps)
        qkv = cpu.linear(hidden, cpu.store_weight(weight), True)
        q = cpu.rope_and_cache(*split_heads(qkv, cache), norms, rotation, cache, layout)
        attended = cpu.attention(q, cache, layout, 0.2, window, soft_cap)
        attended = cpu.sigmoid_gate(attended, *((q, None) if extras else (x[:, :1], attended)))
        routing = cpu.route(router, 2, extras, layout)
        mixed = cpu.mix_experts(cpu.grouped_linear(attended, experts, slots, routing, True), routing)
        logits = cpu.gated_activation(mixed, activation)
        return logits, cpu.draw(logits, ones, cpu.cutoffs(logits, ones, *settings), keys)

    return run


def run_python(*arguments, **environment):
    command, variables = [sys.executable, *arguments], os.environ | environment
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_set_is_called_numba():
    assert load_kernels("numba") is cpu


def test_nothing_compiles_after_a_warm_up():
    make_layer([(0, 1)])()
    make_layer([(0, 70)])()
    with event.install_recorder("numba:compiler_lock") as compilations:
        make_layer([(500, 1), (0, 300), (9, 3)], 40, 30, "gelu_tanh", extras=False, eps=1)()
        make_layer([(900, 7)])()
    assert not compilations.buffer


def test_two_threads_run_at_once():
    layers = [make_layer([(0, 90), (20, 1)]), make_layer([(400, 2)], window=300)]
    expected = [layer() for layer in layers]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda layer: [layer() for _ in range(20)], layers))
    for repeats, each in zip(results, expected, strict=True):
        assert_close(repeats, [each] * 20, atol=0, rtol=0)


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize("runs", [[(0, 90), (20, 1)], [(700, 3)]])
def test_any_number_of_threads_will_do(threads, runs):
    layer, before = make_layer(runs), torch.get_num_threads()
    expected = layer()
    torch.set_num_threads(threads)
    try:
        assert_close(layer(), expected)
        assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)


def test_results_ignore_the_defaults_of_torch():
    layer = make_layer([(0, 20), (20, 1)])
    expected = layer()

    def run_on_meta():
        with torch.device("meta"), torch.inference_mode():
            return layer()

    torch.set_default_dtype(torch.float64)
    try:
        with ThreadPoolExecutor(1) as fresh_thread:
            results = fresh_thread.submit(run_on_meta).result()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(results, expected, atol=0, rtol=0)


X = torch.ones(4, 8)
CACHE, LAYOUT = make_step([(0, 4)], 2, 2, 4, torch.float32)
EXPERTS, HEADS = torch.ones(8, 3, 8), torch.ones(4, 2, 2)


def rotate(heads=HEADS, norms=None, frequencies=X[0, :1], long_frequencies=None):
    rotation = Rotation(frequencies, long_frequencies=long_frequencies)
    return cpu.rope_and_cache(HEADS, HEADS, heads, norms, rotation, CACHE, LAYOUT)


def route(kernels=cpu):
    return kernels.route(X, 2, True, LAYOUT)


MISUSES = {
    "depth": lambda: cpu.linear(X, torch.ones(3, 9), True),
    "activation dtype": lambda: cpu.linear(X.bfloat16(), X, True),
    "weight dtype": lambda: cpu.linear(X, X.to(torch.int8), True),
    "strides": lambda: cpu.linear(X, torch.ones(8, 3).T, True),
    "device": lambda: cpu.linear(X, X.to("meta"), True),
    "norm weight": lambda: cpu.rms_norm(X, torch.ones(7), 1e-5),
    "residual": lambda: cpu.add_rms_norm(X, X[:2], X[0], 1e-5),
    "odd halves": lambda: cpu.gated_activation(torch.ones(2, 7), "silu"),
    "frequencies": lambda: rotate(frequencies=torch.ones(2)),
    "long frequencies": lambda: rotate(long_frequencies=torch.ones(0)),
    "query norm": lambda: rotate(norms=HeadNorms(torch.ones(1), torch.ones(2), None, 1e-5)),
    "key norm": lambda: rotate(norms=HeadNorms(torch.ones(2), torch.ones(2).half(), None, 1e-5)),
    "rows": lambda: rotate(torch.ones(5, 2, 2)),
    "KV heads": lambda: rotate(torch.ones(4, 1, 2)),
    "features apart": lambda: rotate(HEADS.mT),
    "gates": lambda: cpu.sigmoid_gate(X, HEADS, None),
    "gates of a token": lambda: cpu.sigmoid_gate(X, X, None),
    "base": lambda: cpu.sigmoid_gate(X, X[:, :1], X[:2]),
    "no experts": lambda: cpu.route(X, 0, True, LAYOUT),
    "too many experts": lambda: cpu.route(X, 9, True, LAYOUT),
    "routed rows": lambda: cpu.route(X[:3], 2, True, LAYOUT),
    "foreign routing": lambda: cpu.grouped_linear(X, EXPERTS, None, route(reference), True),
    "grouped rows": lambda: cpu.grouped_linear(X[:2], EXPERTS, None, route(), True),
    "grouped depth": lambda: cpu.grouped_linear(X, torch.ones(8, 3, 9), None, route(), True),
    "slots": lambda: cpu.grouped_linear(X, EXPERTS, torch.zeros(7, dtype=torch.int32), route(), True),
    "mixed rows": lambda: cpu.mix_experts(X, route()),
    "heads": lambda: cpu.attention(torch.ones(4, 3, 2), CACHE, LAYOUT, 1.0, None, None),
    "window": lambda: cpu.attention(torch.ones(4, 2, 2), CACHE, LAYOUT, 1.0, -1, None),
    "temperatures": lambda: cpu.cutoffs(X, torch.ones(3), torch.ones(4), None, None),
    "noise keys": lambda: cpu.draw(X, torch.ones(4), torch.ones(4), torch.ones(4, dtype=torch.int32)),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse_raises(misuse):
    with pytest.raises(ValueError):
        MISUSES[misuse]()


@pytest.mark.slow
def test_the_disk_cache_serves_a_second_process_until_any_source_changes(tmp_path):
    package = tmp_path / "engine"
    shutil.copytree(Path(engine.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # A file in its place makes the usual folder unusable, as in a read-only install, even for root.
    (package / "kernels/cpu/__pycache__").touch()

    def compiles(cache_home):
        places = {"PYTHONPATH": python_path_with(tmp_path), "XDG_CACHE_HOME": cache_home, "HOME": cache_home}
        variables = {name: str(path) for name, path in places.items()}
        return int(run_python("-c", COUNT_COMPILATIONS, NUMBA_CACHE_DIR="", **variables)) > 0

    assert compiles(tmp_path / "home")
    assert not compiles(tmp_path / "home")
    with (package / "kernels/cpu/vector_math.py").open("a") as helper:
        helper.write("\n")
    assert compiles(tmp_path / "home")
    assert compiles(package / "__init__.py" / "unwritable")


@pytest.mark.slow
def test_a_generic_processor_gives_the_same_results():
    """On x86 that means four lanes, and no instructions for fused multiply-add, float16 or byte products."""
    parts = (
        "cpu_dense",
        "cpu_attention",
        "cpu_sampling",
        "cpu_experts",
        "cpu_integers",
        "aqlm_cpu",
        "gguf_cpu",
        "gguf_grids_cpu",
    )
    files = [f"tests/kernels/test_{part}.py" for part in parts]
    selection = "(float16 and not bfloat16) or test_norms or overflow or test_gated or (sampling and plain)"
    selection += " or (saturate and (IQ4_NL or IQ2_XXS)) or (oracles_bits and (int32 or grids))"
    run_python(
        "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", selection, *files, NUMBA_CPU_NAME="generic"
    )


@pytest.mark.skipif(not HAS_VNNI, reason="the other tests already do without VNNI")
@pytest.mark.slow
def test_a_processor_without_vnni_gives_the_same_results():
    selection = "(saturate or (test_linear and 43 and rounded)) and (Q4_K or Q6_K or Q8_0 or IQ3_S)"
    files = "tests/kernels/test_gguf_cpu.py", "tests/kernels/test_gguf_grids_cpu.py"
    arguments = "-q", "-p", "no:cacheprovider", "-k", selection, *files
    run_python(
        "-m", "pytest", *arguments, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES="+avx,+avx2,+f16c,+fma"
    )
