"""Compiles, without a GPU, exactly what the wrappers would launch on each kind of card."""

import re
from types import SimpleNamespace

import pytest
import torch

from engine import UnsupportedError
from engine.kernels import HeadNorms, PagedCache, Rotation, TokenLayout, load_kernels
from engine_lora import kernels as lora
from engine_lora.kernels.operands import FIELDS, Bank, Rows
from engine_offload import kernels as offload
from tests.kernels.batches import Heads, split_heads, tf32_allowed
from tests.kernels.packed import random_integers
from tests.kernels.test_triton_decoded import sum_linear
from tests.kernels.test_triton_experts import multiply_nibbles

triton = pytest.importorskip("triton")

SHARED_MEMORY = {80: 163 << 10, 86: 99 << 10, 89: 99 << 10, 90: 227 << 10, 120: 99 << 10}
# The last two take too long for every run.
CAPABILITIES = [86, 89, 90, *(pytest.param(each, marks=pytest.mark.gpu) for each in (80, 120))]


class AbsentCard:
    """As much of Triton's driver as compiling needs. `launched` collects the compiled kernels."""

    def __init__(self, capability):
        self.capability, self.launched = capability, []
        properties = {"multiprocessor_count": 128, "max_shared_mem": SHARED_MEMORY[capability]}
        self.utils = SimpleNamespace(get_device_properties=lambda index: properties)

    def get_current_device(self):
        return f"absent sm_{self.capability}"

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return triton.backends.compiler.GPUTarget("cuda", self.capability, 32)


@pytest.fixture(params=CAPABILITIES, ids="sm_{}".format)
def card(request, monkeypatch):
    from engine.kernels.gpu.launch import card_of

    card, run = AbsentCard(request.param), triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **kwargs):
        card.launched.append(run(kernel, *args, warmup=True, **kwargs))
        if (shared := card.launched[-1].metadata.shared) > SHARED_MEMORY[card.capability]:
            raise triton.OutOfResources(shared, SHARED_MEMORY[card.capability], "shared memory")

    monkeypatch.setattr(triton.runtime.driver, "_active", card)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    card_of.cache_clear()
    yield card
    card_of.cache_clear()


def empty(*shape, dtype=torch.int32):
    return torch.empty(shape, dtype=dtype, device="meta")


def empty_layout(tokens):
    return TokenLayout(empty(tokens), empty(tokens), empty(tokens, 4), empty(tokens, 4), empty(tokens))


def attend(heads, dtype, tokens=1, window=None, soft_cap=None, stored=None):
    kernels = load_kernels("triton")
    pool = empty(9, heads.kv, 16, heads.size, dtype=stored or dtype)
    cache, layout = PagedCache(pool, pool, empty(9), empty(tokens)), empty_layout(tokens)
    qkv = empty(tokens, (heads.queries + 2 * heads.kv) * heads.size, dtype=dtype)
    gain, frequencies = (empty(size, dtype=torch.float32) for size in (heads.size, heads.size // 2))
    rotation = Rotation(frequencies, 1.0, frequencies, 4096)
    q = kernels.rope_and_cache(
        *split_heads(qkv, cache), HeadNorms(gain, gain, gain, 1e-6), rotation, cache, layout
    )
    kernels.attention(q, cache, layout, 0.1, window, soft_cap)


def run_all_but_attention(tokens):
    kernels = load_kernels("triton")
    x, gain = empty(tokens, 4096, dtype=torch.bfloat16), empty(4096, dtype=torch.float32)
    kernels.rms_norm(x, gain, 1e-5)
    kernels.add_rms_norm(x, x, gain, 1e-5)
    kernels.gated_activation(x, "gelu_tanh")
    kernels.sigmoid_gate(x, x[:, :1], x)
    for outputs in 4096, 128_256:
        kernels.linear(x, empty(outputs, 4096, dtype=x.dtype), False)
    logits, column = empty(tokens, 128_256, dtype=torch.float32), empty(tokens, dtype=torch.float32)
    kernels.mask_logits(logits, empty(512, 4008), empty(tokens))
    kernels.draw(
        logits, column, kernels.cutoffs(logits, column, column, empty(tokens), column), empty(tokens, 2)
    )


def run_experts(tokens, dtype=torch.bfloat16):
    kernels = load_kernels("triton")
    routing = kernels.route(empty(tokens, 60, dtype=dtype), 3, True, empty_layout(tokens))
    x, weights = empty(tokens, 2048, dtype=dtype), empty(9, 768, 2048, dtype=dtype)
    kernels.mix_experts(kernels.grouped_linear(x, weights, empty(60), routing, False), routing)


def assert_fits(card):
    assert card.launched
    for kernel in card.launched:
        assert kernel.metadata.shared <= SHARED_MEMORY[card.capability], kernel.name
        assert ".tf32" not in kernel.asm["ptx"], kernel.name
        assert "sin.approx" not in kernel.asm["ptx"], kernel.name
        assert bool(kernel.metadata.launch_pdl) == ("griddepcontrol.wait" in kernel.asm["ptx"]), kernel.name
        # A pipelined loop starts its loads before it is entered, and so before a wait within it.
        before, wait, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
        assert not (wait and "cp.async" in before), kernel.name


@pytest.mark.parametrize(
    ("heads", "dtype", "soft_cap"),
    [
        (Heads(16, 1, 64), torch.float16, None),
        (Heads(16, 1, 128), torch.bfloat16, None),
        (Heads(16, 1, 256), torch.bfloat16, 50.0),
        (Heads(16, 1, 256), torch.float32, None),
    ],
    ids=str,
)
def test_attention_fits(card, heads, dtype, soft_cap):
    attend(heads, dtype, soft_cap=soft_cap)
    assert_fits(card)


@pytest.mark.parametrize(
    ("card", "stored"), [(86, torch.bfloat16), (86, torch.float8_e4m3fn)], indirect=["card"], ids=str
)
def test_the_largest_heads_fit_a_card_without_fp8(card, stored):
    attend(Heads(16, 1, 512), torch.bfloat16, stored=stored)
    assert_fits(card)


@pytest.mark.parametrize(
    ("compiler", "cause"), [(None, "find C compiler"), ("/usr/bin/false", "did not compile")]
)
def test_a_machine_that_cannot_build_tritons_driver_is_told_what_to_install(
    compiler, cause, tmp_path, monkeypatch
):
    from triton.backends.nvidia import driver

    from engine.kernels.gpu.launch import card_of

    monkeypatch.setattr(driver, "library_dirs", list)
    monkeypatch.setattr(driver.CudaDriver, "is_active", staticmethod(lambda: True))
    for name in "_active", "_default":
        monkeypatch.setattr(triton.runtime.driver, name, None)
    for name in "PATH", "TRITON_CACHE_DIR":
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if compiler:
        monkeypatch.setenv("CC", compiler)
    with pytest.raises(UnsupportedError, match=f"{cause}.*gcc python3-dev"):
        card_of.__wrapped__(torch.device("cuda", 0))


def test_the_other_kernels_fit(card):
    for tokens in 1, 2, 16, 32, 64:
        run_all_but_attention(tokens)
    assert_fits(card)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_experts_fit(card, dtype):
    for power in range(16):
        run_experts(2**power, dtype)
    assert_fits(card)


def test_a_packed_format_fits(card):
    codes, scales = empty(4, 768, 1024, dtype=torch.uint8), empty(4, 768, 16, dtype=torch.float32)
    for tokens in 1, 2, 64, 8192:
        x = empty(tokens, 2048, dtype=torch.bfloat16)
        routing = load_kernels("triton").route(empty(tokens, 4, dtype=x.dtype), 2, True, empty_layout(tokens))
        multiply_nibbles(x, codes, scales, None, routing)
    assert_fits(card)


@pytest.mark.parametrize("card", [86], indirect=True)
def test_a_decoder_that_loads_too_much_is_not_pipelined(card):
    sum_linear(empty(16, 512, dtype=torch.float16), empty(4, 256, 512, dtype=torch.float32))
    pipelined, plain = card.launched
    assert plain.metadata.shared <= SHARED_MEMORY[card.capability] < pipelined.metadata.shared


def run_integers(tokens, *scheme):
    layout, tensors, _ = random_integers(128, 2048, *scheme)
    tensors = {name: tensor.to("meta") for name, tensor in tensors.items()}
    load_kernels("triton").int_linear(empty(tokens, 2048, dtype=torch.float16), layout, tensors, False)


def test_the_largest_tiles_of_integers_fit(card):
    run_integers(128, 3, 32)
    layout, tensors, _ = random_integers(8, 40_000, 8, 32, True)
    stack = {name: tensor.to("meta")[None] for name, tensor in tensors.items()}
    kernels, x = load_kernels("triton"), empty(512, 40_000, dtype=torch.bfloat16)
    routing = kernels.route(empty(512, 4, dtype=x.dtype), 2, True, empty_layout(512))
    kernels.int_grouped_linear(x, layout, stack, None, routing, False)
    assert_fits(card)


@pytest.mark.parametrize("card", [90], indirect=True)
def test_no_product_is_in_flight_while_a_tile_is_decoded(card):
    run_integers(64)
    assert set(re.findall(r"wgmma.wait_group.sync.aligned (\d+)", card.launched[0].asm["ptx"])) == {"0"}


@pytest.mark.parametrize("card", [90], indirect=True)
def test_the_next_power_of_two_reaches_the_same_variants_of_integers(card):
    def variants(tokens):
        card.launched.clear()
        run_integers(tokens)
        return {kernel.hash for kernel in card.launched}

    for power in range(1, 12):
        assert variants(2 ** (power - 1) + 1) == variants(2**power)


@pytest.mark.parametrize(
    ("card", "dtype"), [(86, torch.float32), (89, torch.float16), (90, torch.bfloat16)], indirect=["card"]
)
def test_adapters_fit(card, dtype):
    kernels = lora.load_kernels("triton")
    values, table = empty(2, 1 << 20, dtype=dtype), empty(2, 99, FIELDS, dtype=torch.int64)
    for tokens, inputs in (1, 14336), (64, 4096), (64, 14336), (2048, 14336):
        bank = Bank(values, table, 0, inputs, (4096, 1024), 64)
        x = empty(tokens, bank.inputs, dtype=dtype)
        routing = load_kernels("triton").route(empty(tokens, 8, dtype=dtype), 2, True, empty_layout(tokens))
        tiled = Rows(empty(tokens), empty(9), empty(9, kernels.tile_rows(tokens)))
        for rows in tiled, Rows(empty(tokens), routing=routing):
            kernels.adapt(empty(rows.num_rows, sum(bank.widths), dtype=dtype).clone, x, bank, rows)
    assert_fits(card)


def test_float32_stays_exact_when_torch_allows_tf32(card):
    x = empty(100, 4096, dtype=torch.float32)
    with tf32_allowed():
        load_kernels("triton").linear(x, x, True)
    assert_fits(card)


def test_powers_of_two_reach_every_variant(card):
    def variants(batches, window):
        card.launched.clear()
        for tokens in batches:
            attend(Heads(16, 1, 128), torch.bfloat16, tokens, window)
            run_all_but_attention(tokens)
        return {kernel.hash for kernel in card.launched}

    warmed = variants([2**n for n in range(8)], None)
    assert variants([*range(1, 70), 1000, 4096], 4095) <= warmed


def test_the_next_power_of_two_reaches_the_same_variants_of_experts(card):
    def variants(tokens):
        card.launched.clear()
        run_experts(tokens)
        return {kernel.hash for kernel in card.launched}

    for power in range(1, 16):
        assert variants(2 ** (power - 1) + 1) == variants(2**power)


def test_the_cache_of_experts_reads_the_link_in_wide_loads(card):
    kernels, directory = offload.load_kernels("triton"), offload.Directory.empty(3000, 128, "meta")
    kernels.admit(empty(9, 8), offload.Listing(empty(128), empty(128), 0), directory)
    leave = offload.Leave(empty(129), empty(128))
    kernels.admit(empty(9, 8), offload.Listing(empty(128), empty(128), 0), directory, leave)
    tensors = [empty(128, 196608), empty(128, 6144), empty(128, 3, dtype=torch.uint8)]
    kernels.copy_rows(tensors, tensors, directory.misses)
    assert "ld.global.v4.b32" in card.launched[-1].asm["ptx"]
