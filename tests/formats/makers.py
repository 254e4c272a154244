"""The formats' own packers and unpackers, without the rest of their packages.

`make test` installs them without their dependencies, which conflict with each other and with ours.
"""

import importlib
import importlib.util
import sys
import types
import warnings
from functools import cache, partial

import pytest
import regex
import torch

from engine.testing import Packed

_INSTALL = "pip install --no-deps -r tests/formats/makers.txt"


def _stub(name, **attributes):
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(attributes)
    return module


def _hollow(package, **attributes):
    """Makes a package's modules importable without running its `__init__`."""
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"needs {package}: {_INSTALL}")
    _stub(package, __path__=spec.submodule_search_locations, __spec__=spec, **attributes)


@cache
def _aqlm():
    _hollow("aqlm")
    return importlib.import_module("aqlm.utils")


@cache
def _autoawq():
    _hollow("awq")
    _hollow("awq.modules.linear")
    # It would pack on a GPU if there is one.
    _stub("awq.utils.utils", get_best_device=lambda: "cpu")
    names = "modules.linear.gemm", "modules.linear.gemv", "utils.packing_utils"
    return [importlib.import_module(f"awq.{name}") for name in names]


@cache
def _auto_gptq():
    _hollow("auto_gptq")
    return importlib.import_module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear


@cache
def _gptqmodel():
    _hollow("gptqmodel", DEBUG_ON=False, DEVICE_THREAD_POOL=None)
    _hollow("gptqmodel.models")
    # Its own regular expressions would have to be built from C.
    flags = types.SimpleNamespace(CASELESS=regex.I, MULTILINE=regex.M, DOTALL=regex.S)
    _stub("pcre", **{name: getattr(regex, name) for name in regex.__all__}, Flag=flags)
    linear = importlib.import_module("gptqmodel.nn_modules.qlinear.torch").TorchLinear
    return linear, importlib.import_module("gptqmodel.utils.model").convert_gptq_v2_to_v1_format_module


@cache
def _auto_round():
    """The classes that pack, by `packing_format`."""
    _hollow("auto_round")
    _hollow("auto_round.utils", get_packing_device=lambda device: "cpu")
    _hollow("auto_round.export")
    _hollow("auto_round.export.export_to_awq")
    exact, less_one = (
        importlib.import_module(f"auto_round_extension.torch.qlinear_torch{suffix}").QuantLinear
        for suffix in ("", "_zp")
    )
    return {
        "auto_round": exact,
        "auto_round:gptqmodel": partial(exact, g_idx=True),
        "auto_round:auto_gptq": less_one,
        "auto_round:auto_awq": importlib.import_module("auto_round.export.export_to_awq.utils"),
    }


def compressed_tensors(module):
    pytest.importorskip("compressed_tensors", reason=f"needs compressed-tensors: {_INSTALL}")
    return importlib.import_module(f"compressed_tensors.{module}")


def round_to_grid(matrix, bits, groups, symmetric=False):
    """A layer that packers can represent, since they do not clamp, and its scales and zeros."""
    top = 2**bits - 1
    parts = [matrix[:, groups == group] for group in range(groups.max() + 1)]
    low = torch.stack([part.amin(1) for part in parts], 1).clamp(max=0)
    high = torch.stack([part.amax(1) for part in parts], 1).clamp(min=1e-4)
    if symmetric:
        high = high.maximum(-low)
        low = -high
    scales = ((high - low) / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, top)
    return _layer(matrix, scales, zeros, groups, top), scales, zeros


def _layer(matrix, scales, zeros, groups, top):
    codes = (matrix / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    layer = torch.nn.Linear(matrix.shape[1], len(matrix), bias=False, device="meta")
    layer.weight = torch.nn.Parameter((codes - zeros[:, groups]) * scales[:, groups], requires_grad=False)
    return layer


def column_groups(columns, group_size, shuffled=False):
    order = torch.randperm(columns, generator=torch.Generator().manual_seed(columns))
    return (order if shuffled else torch.arange(columns)) // (group_size if group_size > 0 else columns)


def pack_awq(matrix, group_size, version="gemm"):
    gemm, gemv, packing = _autoawq()
    size = group_size if group_size > 0 else matrix.shape[1]
    layer, scales, zeros = round_to_grid(matrix, 4, column_groups(matrix.shape[1], size))
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, size, scales=scales.T, zeros=zeros.T)
    # Only gemm has an unpacker that runs on a CPU. The weights are the same in both layouts.
    restored = packing.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, size).T
    if version == "gemv":
        packed = gemv.WQLinear_GEMV.from_linear(layer, 4, size, scales=scales, zeros=zeros)
    return Packed(packed.state_dict(), restored)


def pack_gptq(matrix, bits=4, group_size=32, desc_act=False, sym=False, version=1, groups=None):
    """By GPTQModel."""
    linear, to_version_1 = _gptqmodel()
    rows, columns = matrix.shape
    groups = column_groups(columns, group_size, desc_act) if groups is None else groups
    layer, scales, zeros = round_to_grid(matrix, bits, groups, sym)
    packed = linear(bits, group_size, sym, desc_act, columns, rows)
    packed.pack_original(layer, scales, zeros, groups.int())
    stored_scales, packed.scales = packed.scales, packed.scales.float()
    packed.optimized = True  # or it would spend seconds in torch.compile
    packed.post_init()
    restored = packed.dequantize_weight().T
    if version == 1:
        to_version_1(packed, types.SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    tensors = {name: getattr(packed, name) for name in ("qweight", "qzeros", "g_idx")}
    return Packed(tensors | {"scales": stored_scales}, restored)


def pack_auto_gptq(matrix, bits=4, group_size=32, desc_act=False, sym=True):
    """By AutoGPTQ, which cannot store a zero of 0."""
    rows, columns = matrix.shape
    groups = column_groups(columns, group_size, desc_act)
    _, scales, zeros = round_to_grid(matrix, bits, groups, sym)
    zeros = zeros.clamp(min=1)
    packed = _auto_gptq()(bits, group_size, columns, rows, False, weight_dtype=torch.float32)
    packed.pack(_layer(matrix, scales, zeros, groups, 2**bits - 1), scales, zeros, groups.int())
    return Packed(packed.state_dict() | {"scales": packed.scales.half()}, packed(torch.eye(columns)).T)


def pack_auto_round(matrix, packing="auto_round:auto_gptq", bits=4, group_size=32, sym=True):
    packer, (rows, columns) = _auto_round()[packing], matrix.shape
    groups = column_groups(columns, group_size)
    _, scales, zeros = round_to_grid(matrix, bits, groups, sym)
    if sym:
        # It gives the spare code to a group's largest weight, by the sign of the scale.
        scales[::2] *= -1
    elif packing == "auto_round:auto_gptq":
        zeros = zeros.clamp(min=1)
    layer = _layer(matrix, scales, zeros, groups, 2**bits - 1)
    if packing == "auto_round:auto_awq":
        packed = packer.WQLinear_GEMM.from_linear(layer, bits, group_size, scales=scales.T, zeros=zeros.T)
        restored = packer.dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), bits, packed.group_size
        )
        return Packed(packed.state_dict(), restored.T)
    packed = packer(bits, group_size, columns, rows, False)
    packed.device = "cpu"
    with warnings.catch_warnings(action="ignore"):
        packed.pack(layer, scales, 2 ** (bits - 1) if sym else zeros)
    return Packed(packed.state_dict(), packed.float()(torch.eye(columns)).T)


def pack_compressed(matrix, storage="pack-quantized", **weights):
    """By compressed-tensors, with these entries of a group's `weights`."""
    quantization, (rows, columns) = compressed_tensors("quantization"), matrix.shape
    if weights.get("actorder") == "group":
        # It no longer writes these. Their groups were made of columns in another order.
        order = column_groups(columns, weights["group_size"], shuffled=True).argsort()
        in_order = pack_compressed(matrix[:, order], **weights | {"actorder": None})
        tensors, restored = in_order.tensors, in_order.matrix
        helpers, bits = compressed_tensors("compressors.pack_quantized.helpers"), weights["num_bits"]
        codes, back = helpers.unpack_from_int32(tensors["weight_packed"], bits, matrix.shape), order.argsort()
        index = (back // weights["group_size"]).int()
        shuffled = {"weight_packed": helpers.pack_to_int32(codes[:, back], bits), "weight_g_idx": index}
        return Packed(tensors | shuffled, restored[:, back])

    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    grid = scheme.weights
    height, width = grid.block_structure or (1, max(grid.group_size or 0, 0) or columns)
    padded = torch.nn.functional.pad(matrix, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if grid.strategy == "tensor":
        low, high = low.min(), high.max()
    scales, zeros = compressed_tensors("quantization.utils").calculate_qparams(low, high, grid)
    scales = scales.bfloat16()
    compressor = compressed_tensors("compressors").BaseCompressor.get_value_from_registry(storage)
    tensors = compressor.compress(
        {"weight": matrix, "weight_scale": scales, "weight_zero_point": zeros}, scheme
    )
    return Packed(
        tensors, compressor.decompress(tensors | {"weight_scale": scales.float()}, scheme)["weight"]
    )


def pack_aqlm(matrix, num_codebooks, bits, group_size):
    """Random codes and codebooks, of the matrix's spread: finding good ones would take training."""
    utils, (rows, columns) = _aqlm(), matrix.shape
    generator = torch.Generator().manual_seed(int(matrix.abs().sum() * 1000))
    codebooks = torch.randn(num_codebooks, 2**bits, 1, group_size, generator=generator).half()
    scales = (matrix.std(1) / num_codebooks**0.5).view(rows, 1, 1, 1).half()
    codes = torch.randint(2**bits, (rows, columns // group_size, num_codebooks), generator=generator)
    codes = utils.pack_int_data(codes, bits).clone()
    restored = utils._dequantize_weight(
        utils.unpack_int_data(codes, bits).clone(), codebooks.float(), scales.float()
    )
    return Packed({"codes": codes, "codebooks": codebooks, "scales": scales}, restored)
