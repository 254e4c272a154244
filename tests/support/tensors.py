"""Changes the tensors in a tiny model's file."""

import torch
from safetensors.torch import load_file, save_file

WEIGHTS = "model.safetensors"


def read_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}


def change_tensors(folder, change):
    save_file(change(read_tensors(folder)), folder / WEIGHTS, metadata={"format": "pt"})


def store_as_int8(tiny, is_chosen):
    """Store some matrices in the int8 test format, and round the reference's in the same way."""
    rounded, stored = read_tensors(tiny.path), read_tensors(tiny.path)
    for name, matrix in rounded.items():
        if matrix.dim() == 2 and is_chosen(name):
            scales = matrix.abs().amax(1, keepdim=True) / 127
            codes = (stored.pop(name) / scales).round().to(torch.int8)
            stored |= {name.replace(".weight", ".codes"): codes, name.replace(".weight", ".scales"): scales}
            rounded[name] = codes * scales
    change_tensors(tiny.path, lambda _: rounded)
    tiny.model.load_state_dict(type(tiny.model).from_pretrained(tiny.path).state_dict())
    (tiny.path / WEIGHTS).unlink()
    save_file(stored, tiny.path / "quantized.safetensors")
