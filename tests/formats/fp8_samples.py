"""Tiny FP8 checkpoints, packed by transformers and by compressed-tensors."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from engine.testing import Packed, Sample, write_sample
from tests.formats.samples import is_projection
from tests.support.configs import rewrite_config
from tests.support.tensors import change_tensors, read_tensors


def pack_blocks(matrix, block=(32, 64), scale_type=torch.float32, **extras):
    """By transformers, which is given whole blocks. No `block` means one scale."""
    rows, columns = matrix.shape
    height, width = block or matrix.shape
    # Random blocks would all get much the same scale.
    gains = torch.rand(-(-rows // height), -(-columns // width), generator=_generator(matrix)) + 0.3
    padded = functional.pad(matrix, (0, -columns % width, 0, -rows % height))
    padded = padded * gains.repeat_interleave(height, 0).repeat_interleave(width, 1)

    is_exponent = scale_type.itemsize == 1
    config = SimpleNamespace(weight_block_size=block, scale_fmt="ue8m0" if is_exponent else "float")
    packed = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({"it.weight": padded})
    values, scales = packed["it.weight"], packed["it.weight_scale_inv"]
    scales = scales.view(scale_type) if is_exponent else scales.to(scale_type)
    dense = Fp8Dequantize(None)._dequantize_one(values, scales, torch.float32)
    tensors = {"weight": values[:rows, :columns], "weight_scale_inv": scales if block else scales.reshape(())}
    return Packed(tensors | {name: each.clone() for name, each in extras.items()}, dense[:rows, :columns])


def pack_channels(matrix):
    """By compressed-tensors."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
    from compressed_tensors.quantization.utils import calculate_qparams

    arguments = QuantizationArgs(num_bits=8, type="float", strategy="channel")
    scales, _ = calculate_qparams(*matrix.aminmax(dim=1, keepdim=True), arguments)
    values = quantize(matrix, scales, None, arguments, torch.float8_e4m3fn)
    return Packed({"weight": values, "weight_scale": scales}, dequantize(values, scales, None, arguments))


def _generator(matrix):
    return torch.Generator().manual_seed(int(matrix.view(torch.int32)[0, 0]))


def sample_of(folder, pack, config, model=None, is_chosen=is_projection):
    return write_sample(folder, lambda name, matrix: pack(matrix) if is_chosen(name) else None, config, model)


def fp8_sample(folder, model=None, block=(32, 64), scale_type=torch.float32, is_chosen=is_projection):
    config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "weight_block_size": block,
    }
    return sample_of(folder, lambda matrix: pack_blocks(matrix, block, scale_type), config, model, is_chosen)


def merged_fp8_sample(folder, model, block):
    """Only the experts are packed, in two tensors for each layer, as transformers holds them."""
    sample = Sample(folder / "model", folder / "reference")
    for path in sample.model, sample.reference:
        model.save_pretrained(path, save_original_format=False)
    stored, dense = {}, {}
    for name, tensor in read_tensors(sample.model).items():
        if ".experts." in name:
            experts = [pack_blocks(expert, block) for expert in tensor]
            packed, matrices = [each.tensors for each in experts], [each.matrix for each in experts]
            dense[name], stored[f"{name}_activation_scale"] = torch.stack(matrices), torch.ones(len(tensor))
            for part in packed[0]:
                stored[name + part.removeprefix("weight")] = torch.stack([each[part] for each in packed])
    change_tensors(sample.model, lambda tensors: tensors | stored)
    change_tensors(sample.reference, lambda tensors: tensors | dense)
    entries = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": block}
    rewrite_config(sample.model, lambda config: config.update(quantization_config=entries))
    return sample


def dense_sample_for_fp8(folder, model=None):
    """A dense checkpoint, to be quantized as it loads."""
    sample = sample_of(
        folder, lambda matrix: Packed({"weight": matrix}, pack_channels(matrix).matrix), None, model
    )
    return replace(sample, options={"quantization": "fp8"})
