"""The corners of the safetensors format, in files that are written by hand."""

import json
import os

import psutil
import pytest
import torch
from safetensors.torch import save_file

from engine import CheckpointError
from engine.plugin.weight_files import SafetensorsFile, parse_safetensors_header

MATRIX = torch.arange(6.0).view(2, 3)
DTYPES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float8_e4m3fn float8_e5m2 float8_e8m0fnu bfloat16 float16 float32 float64"
)


def entry(dtype, shape, start, stop):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


def write(folder, header, data):
    """With no padding that would align the data."""
    text, path = json.dumps(header).encode() + b" ", folder / "model.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@pytest.mark.parametrize("is_larger_than_memory", [False, True])
def test_empty_scalar_and_unaligned_tensors(is_larger_than_memory, tmp_path):
    filler = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) * is_larger_than_memory
    header = {
        "__metadata__": None,
        "matrix": entry("F32", [2, 3], 1, 25),
        "scalar": entry("U8", [], 0, 1),
        "empty": entry("BF16", [0, 3], 1, 1),
        "filler": entry("U8", [filler], 25, 25 + filler),
    }
    path = write(tmp_path, header, b"\7" + MATRIX.numpy().tobytes())
    # This takes no room on the disk.
    os.truncate(path, path.stat().st_size + filler)
    try:
        file = SafetensorsFile(path)
        assert file.view("matrix", ()).clone().equal(MATRIX)
        assert file.view("matrix", (1, slice(1, 3))).clone().equal(MATRIX[1, 1:])
        assert file.view("scalar", ()).tolist() == 7
        assert file.view("empty", ()).shape == (0, 3)
    finally:
        path.unlink()


def test_every_dtype_is_listed_alike_here_and_from_afar(tmp_path):
    tensors = {name: MATRIX.to(getattr(torch, name)) for name in DTYPES.split()}
    save_file(tensors, path := tmp_path / "model.safetensors", metadata={"format": "pt"})
    file = SafetensorsFile(path)
    assert set(parse_safetensors_header(lambda nbytes: path.read_bytes()[:nbytes])) == {*file.list_tensors()}
    for info in file.list_tensors():
        assert info.dtype == tensors[info.name].dtype
        assert file.view(info.name, (1,)).view(torch.uint8).equal(tensors[info.name][1].view(torch.uint8))


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry("U8", [1], 0, 1), "after a hole": entry("U8", [2], 2, 4)}, "damaged"),
        ({"a": entry("U8", [4], 0, 4), "overlapping": entry("U8", [2], 2, 4)}, "damaged"),
        ({"before stray bytes": entry("U8", [2], 0, 2)}, "damaged"),
        ({"a": entry("F4", [8], 0, 4)}, "a has the unsupported dtype F4. Use another export"),
    ],
)
def test_headers_that_are_refused(header, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        SafetensorsFile(write(tmp_path, header, bytes(4))).list_tensors()
