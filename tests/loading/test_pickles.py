"""Checkpoints in torch's own format, of which only weights are loaded."""

import json
import shutil
import zipfile

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from engine import CheckpointError
from tests.support.families import tiny_family
from tests.support.reference import assert_matches
from tests.support.tensors import WEIGHTS, read_tensors
from tests.support.tiny import TinyModel, generate, open_engine, random_prompts, scored

PICKLE = "pytorch_model.bin"
PROMPTS = random_prompts(3, 30)


def as_pickle(tiny, **options):
    torch.save(tiny.model.state_dict(), tiny.path / PICKLE, **options)
    (tiny.path / WEIGHTS).unlink()
    return tiny


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])
@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_one_file_with_a_tied_head_or_merged_experts(family, zipped, device, tmp_path):
    tiny = tiny_family(tmp_path, family)
    with open_engine(tmp_path, device=device) as llm:
        weight_bytes = llm.plan.weight_bytes
    as_pickle(tiny, _use_new_zipfile_serialization=zipped)
    save_file({"other": torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    with open_engine(tmp_path, device=device) as llm:
        assert llm.plan.weight_bytes == weight_bytes
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))


def test_shards_of_transposed_parameters(tmp_path):
    tiny = TinyModel(tmp_path)
    tensors = {name: torch.nn.Parameter(t.t().contiguous().t()) for name, t in read_tensors(tmp_path).items()}
    (tmp_path / WEIGHTS).unlink()
    weight_map = {name: f"pytorch_model-{index % 3}.bin" for index, name in enumerate(tensors)}
    for filename in set(weight_map.values()):
        torch.save(
            {name: t for name, t in tensors.items() if weight_map[name] == filename}, tmp_path / filename
        )
    (tmp_path / f"{PICKLE}.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with open_engine(tmp_path) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))
    (tmp_path / "pytorch_model-1.bin").unlink()
    with pytest.raises(CheckpointError, match=r"has no pytorch_model-1\.bin"):
        open_engine(tmp_path)


def test_an_archive_that_was_compressed_afterwards(tmp_path):
    tiny = as_pickle(TinyModel(tmp_path))
    with zipfile.ZipFile(tmp_path / PICKLE) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(tmp_path / PICKLE, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    with open_engine(tmp_path) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))


def test_safetensors_come_first_unless_load_format_says_otherwise(tmp_path):
    tiny = TinyModel(tmp_path)
    (tmp_path / PICKLE).write_bytes(b"not weights")
    with open_engine(tmp_path) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))
    with pytest.raises(CheckpointError, match=f"{PICKLE} is truncated or damaged"):
        open_engine(tmp_path, load_format="pt")
    as_pickle(tiny)
    with pytest.raises(CheckpointError, match=f"no {WEIGHTS}, and"):
        open_engine(tmp_path, load_format="safetensors")


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda path: torch.save({"x": Touch(path.with_name("ran"))}, path),
            "other Python objects",
        ),
        (
            lambda path: torch.save({"model": {"x": torch.ones(1)}, "epoch": 3}, path),
            "not a plain state dict",
        ),
        (lambda path: path.write_bytes(path.read_bytes()[:-90]), "truncated"),
        (lambda path: torch.save({"x": torch.ones(1)}, path, pickle_protocol=5), "newer pickle protocol"),
        (lambda path: torch.save({"x": torch.ones(1, device="meta")}, path), "dense tensors with data"),
        (lambda path: torch.save({"x": torch.eye(2).to_sparse()}, path), "dense tensors with data"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    ],
)
def test_a_file_that_is_not_just_weights_is_named_and_runs_nothing(damage, message, tmp_path):
    as_pickle(TinyModel(tmp_path))
    damage(tmp_path / PICKLE)
    with pytest.raises(CheckpointError, match=f"{PICKLE} .*{message}"):
        open_engine(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_offline_a_cached_pickle_will_do(tmp_path, monkeypatch):
    tiny = as_pickle(TinyModel(tmp_path / "source"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    shutil.copytree(tiny.path, tmp_path / "models--me--tiny" / "snapshots" / ("a" * 40))
    with open_engine("me/tiny", revision="a" * 40, download_dir=tmp_path) as llm:
        assert_matches(tiny.model, generate(llm, PROMPTS, scored()))
