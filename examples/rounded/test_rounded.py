from dataclasses import replace

import torch

from engine.testing import FormatSuite, Packed, write_sample


def round_rows(name, matrix):
    if not name.endswith("_proj"):
        return None
    scales, zeros = matrix.abs().amax(1) / 127, torch.zeros(len(matrix), dtype=torch.int32)
    return Packed(
        {"weight": matrix}, torch.fake_quantize_per_channel_affine(matrix, scales, zeros, 0, -127, 127)
    )


class TestRounded(FormatSuite):
    format_name = "rounded"

    @classmethod
    def make_sample(cls, folder):
        return replace(write_sample(folder, round_rows), options={"quantization": "rounded"})
