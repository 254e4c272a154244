"""Every type against the `gguf` package, alone and under the conformance kit."""

import pytest
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from engine.testing import FormatSuite, random_model
from engine_gguf.block_types import BLOCK_TYPES
from engine_gguf.part import Part
from tests.gguf_files.writing import gguf_sample


def can_dequantize(kind):
    try:
        quants.dequantize(torch.zeros(1, GGML_QUANT_SIZES[kind][1], dtype=torch.uint8).numpy(), kind)
    except NotImplementedError:
        return False
    return True


def test_the_types_are_those_that_the_package_dequantizes():
    assert {*BLOCK_TYPES, "F32", "F16", "BF16"} == {
        kind.name for kind in GGML_QUANT_SIZES if can_dequantize(kind)
    }


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", BLOCK_TYPES)
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (331, 3)])
def test_any_bytes_dequantize_to_the_same_bits(name, rows, blocks, device):
    block_type, generator = BLOCK_TYPES[name], torch.Generator().manual_seed(0)
    stored = torch.randint(
        256, (rows, blocks * block_type.stored_bytes), generator=generator, dtype=torch.uint8
    )
    expected = torch.from_numpy(quants.dequantize(stored.numpy(), GGMLQuantizationType[name]))
    tensors = block_type.repack(stored.to(device))
    found = Part(block_type, *expected.shape).dequantize(tensors).cpu()
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert sum(tensor.nbytes for tensor in tensors.values()) <= 1.05 * stored.nbytes


class GgufSuite(FormatSuite):
    """A layer, an embedding and a head have nine matrices."""

    format_name = "gguf"
    sizes = (("hidden_size", 512), ("intermediate_size", 768), ("num_attention_heads", 8))

    @classmethod
    def make_sample(cls, folder):
        return gguf_sample(folder, cls.types, random_model(num_hidden_layers=1, **dict(cls.sizes)), gain=1e-4)

    def test_each_type_is_checked(self, on_host):
        found = {weight.parts[0].block_type.name for _, weight in on_host.examples()}
        assert found == set(self.types)


class TestSmallBlocks(GgufSuite):
    types = "Q8_0", "Q4_0", "Q5_0", "Q4_1", "MXFP4", "Q5_1", "IQ4_NL"
    sizes = ()


class TestLargeBlocks(GgufSuite):
    types = "NVFP4", "Q5_K", "Q6_K", "Q2_K", "IQ4_XS", "Q3_K", "Q4_K", "TQ2_0"


class TestGrids(GgufSuite):
    types = "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0"


def test_the_suites_cover_every_type():
    assert {name for suite in GgufSuite.__subclasses__() for name in suite.types} == set(BLOCK_TYPES)
