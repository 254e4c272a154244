"""The built-in formats, under the same kit as anyone's."""

from engine.testing import FormatSuite, write_sample
from tests.formats.samples import (
    W4A16,
    aqlm_sample,
    autoround_sample,
    awq_sample,
    compressed_sample,
    gptq_sample,
    model_of,
)


class TestDense(FormatSuite):
    format_name = "dense"

    @classmethod
    def make_sample(cls, folder):
        return write_sample(folder, lambda name, matrix: None)


class TestAwq(FormatSuite):
    format_name = "awq"

    @classmethod
    def make_sample(cls, folder):
        return awq_sample(folder, model_of("qwen2"))


class TestGptqActOrder(FormatSuite):
    format_name = "gptq"

    @classmethod
    def make_sample(cls, folder):
        return gptq_sample(folder, group_size=64, desc_act=True)


class TestAutoRound(FormatSuite):
    format_name = "autoround"

    @classmethod
    def make_sample(cls, folder):
        return autoround_sample(folder)


class TestCompressedTensors(FormatSuite):
    format_name = "compressed-tensors"

    @classmethod
    def make_sample(cls, folder):
        return compressed_sample(folder, weights=W4A16 | {"symmetric": False})


class TestAqlm1x16(FormatSuite):
    format_name = "aqlm"

    @classmethod
    def make_sample(cls, folder):
        return aqlm_sample(folder, num_codebooks=1, bits=16)


class TestAqlm2x8(FormatSuite):
    format_name = "aqlm"

    @classmethod
    def make_sample(cls, folder):
        return aqlm_sample(folder, num_codebooks=2, bits=8)
