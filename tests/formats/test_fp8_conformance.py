"""FP8 under the conformance kit."""

import pytest

from engine.testing import FormatSuite
from tests.formats.fp8_samples import dense_sample_for_fp8, fp8_sample


class TestFp8Blocks(FormatSuite):
    format_name = "fp8"

    @classmethod
    def make_sample(cls, folder):
        return fp8_sample(folder, block=(64, 64))


@pytest.mark.slow
class TestFp8OnLoad(FormatSuite):
    format_name = "fp8"

    @classmethod
    def make_sample(cls, folder):
        return dense_sample_for_fp8(folder)
