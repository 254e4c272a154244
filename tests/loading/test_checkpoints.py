"""Checkpoints as people really have them: they load, or one message says why not."""

import codecs
import json
import shutil
import weakref

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file

from engine import LLM, CheckpointError, OptionError, RequestError, UnsupportedError
from engine.loading import checkpoints
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine.plugin.weight_files import SafetensorsFile
from tests.support.reference import assert_matches
from tests.support.tensors import WEIGHTS, change_tensors, read_tensors
from tests.support.tiny import TinyModel, generate, open_engine, random_prompts, scored, tokens_of

INDEX = "model.safetensors.index.json"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny.path, tmp_path / "my model")


def test_deleting_any_one_tensor_names_it(tmp_path):
    TinyModel(tmp_path, attention_bias=True, num_hidden_layers=1)
    tensors = read_tensors(tmp_path)
    for name in tensors:
        save_file({other: tensors[other] for other in tensors if other != name}, tmp_path / WEIGHTS)
        with pytest.raises(CheckpointError, match=f"has no tensor {name}"):
            open_engine(tmp_path)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (
            {"model.layers.0.mlp.up_proj.bias": torch.ones(136)},
            "does not account for: model.layers.0.mlp.up_proj.bias",
        ),
        ({"model.norm.weight": torch.ones(95)}, r"model.norm.weight .* is \[95\] .* calls for \[96\]"),
        ({"lm_head.weight": torch.ones(331, 96, dtype=torch.int8)}, "lm_head.weight .* torch.int8"),
    ],
)
def test_tensors_that_do_not_fit_the_config(extra, message, folder):
    change_tensors(folder, lambda tensors: tensors | extra)
    with pytest.raises(CheckpointError, match=message):
        open_engine(folder)


def test_old_rotary_buffers_and_a_head_stored_despite_tying(folder, tiny):
    change_tensors(
        folder, lambda tensors: tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    )
    with open_engine(folder, hf_overrides={"tie_word_embeddings": True}) as llm:
        assert_matches(tiny.model, generate(llm, "the dog", scored()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:20]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text(LFS_POINTER), "git lfs pull"),
        (lambda path: path.unlink(), "has no"),
    ],
)
def test_a_damaged_shard_is_named(damage, message, tmp_path):
    TinyModel(tmp_path, max_shard_size="200KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    damage(shard)
    with pytest.raises(CheckpointError, match=message) as error:
        open_engine(tmp_path)
    assert shard.name in str(error.value)


def test_the_index_decides_which_files_count_and_cannot_leave_the_folder(tmp_path):
    tiny = TinyModel(tmp_path, max_shard_size="200KB")
    save_file({"other": torch.ones(1)}, tmp_path / "consolidated.safetensors")
    with open_engine(tmp_path) as llm:
        assert_matches(tiny.model, generate(llm, "the dog", scored()))
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"x": "../elsewhere.safetensors"}}))
    with pytest.raises(CheckpointError, match="inside the model's folder"):
        open_engine(tmp_path)


def test_one_file_wins_over_an_index_that_was_left_behind(folder, tiny):
    (folder / INDEX).write_text(json.dumps({"weight_map": {"x": "model-00001-of-00002.safetensors"}}))
    tensors = draw_up(create_host(), {"model": folder, "device": "cpu"}).checkpoint.tensors
    assert tensors.keys() == read_tensors(tiny.path).keys()


def test_a_snapshot_that_was_copied_without_its_blobs(folder):
    (folder / WEIGHTS).unlink()
    (folder / WEIGHTS).symlink_to("../../blobs/0123")
    with pytest.raises(CheckpointError, match=f"{WEIGHTS} is a link to ../../blobs/0123.*cp -L"):
        open_engine(folder)


def test_a_file_is_closed_every_so_many_bytes_and_at_the_end(tiny, monkeypatch):
    opened, initialize = [], SafetensorsFile.__init__

    def note(file, path):
        assert not any(earlier() for earlier in opened)
        opened.append(weakref.ref(file))
        initialize(file, path)

    monkeypatch.setattr(SafetensorsFile, "__init__", note)
    monkeypatch.setattr(checkpoints, "_BYTES_PER_OPENING", (tiny.path / WEIGHTS).stat().st_size // 4)
    with open_engine(tiny.path):
        assert not opened[-1]()
    # One to list it, one to check the download.
    assert len(opened) == 2 + 4


def test_files_saved_on_windows_in_a_home_folder(folder, tiny, monkeypatch):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    monkeypatch.setenv("HOME", str(folder.parent))
    with open_engine("~/my model/") as llm:
        outputs = llm.chat([{"role": "user", "content": "the dog"}], scored(), use_tqdm=False)
    assert outputs[0].prompt == "<s>user: the dog<|end|>assistant:"
    assert_matches(tiny.model, outputs)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        (
            {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
            UnsupportedError,
            "GPT2LMHeadModel.*LlamaFor",
        ),
        (
            {"model_type": "novel", "architectures": None},
            UnsupportedError,
            "model type 'novel' is not supported",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, UnsupportedError, "SequenceClassification"),
        (
            {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
            UnsupportedError,
            "'dynamic' is not supported",
        ),
        ({"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor"),
        ({"rope_theta": "1e4"}, CheckpointError, "rope_theta='1e4'"),
        ({"rope_scaling": {"factor": 2.0}}, CheckpointError, "no rope_type"),
        ({"rope_scalling": None}, OptionError, "Did you mean 'rope_scaling'"),
        ({"architectures": "Other"}, UnsupportedError, "Architecture Other of"),
        ({"hidden_act": "relu"}, UnsupportedError, "hidden_act 'relu'"),
        ({"hidden_size": "wide"}, CheckpointError, "hidden_size"),
        ({"num_key_value_heads": 0}, CheckpointError, "num_key_value_heads"),
        ({"num_hidden_layers": 1}, CheckpointError, "does not account for: model.layers.1.* and 4 more"),
    ],
)
def test_configs_that_are_refused_by_name(overrides, error, message, tiny):
    with pytest.raises(error, match=message):
        open_engine(tiny.path, hf_overrides=overrides)


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("config.json", None, "no config.json"),
        ("config.json", "{", "config.json is not readable JSON"),
        ("config.json", "[]", "should hold a JSON object"),
        (WEIGHTS, None, "no model.safetensors or pytorch_model.bin"),
        ("tokenizer.json", None, "tokenizer=.*skip_tokenizer_init"),
        ("tokenizer.json", LFS_POINTER, "tokenizer.json is a Git LFS pointer"),
        ("config.json", LFS_POINTER, "config.json is a Git LFS pointer"),
        ("generation_config.json", '{"top_p": 7}', "top_p.*generation_config='vllm'"),
    ],
)
def test_missing_and_broken_files(filename, content, message, folder):
    (folder / filename).write_text(content) if content else (folder / filename).unlink()
    with pytest.raises(CheckpointError, match=message):
        open_engine(folder)


def test_references_that_are_no_model(tiny):
    for reference, message in (
        (tiny.path / "absent", "There is no folder"),
        (tiny.path / WEIGHTS, "Give the folder"),
        ("~nobody-here/model", "is not a folder"),
        ("not a/valid/name", "is not a folder, nor a name"),
    ):
        with pytest.raises(CheckpointError, match=message):
            LLM(reference)


def test_a_tokenizer_from_elsewhere_or_none(folder, tiny):
    (folder / "tokenizer.json").unlink()
    with open_engine(folder, tokenizer=tiny.path) as llm:
        (with_text,) = generate(llm, "the dog", scored())
    with open_engine(folder, skip_tokenizer_init=True) as llm:
        (without,) = generate(llm, with_text.prompt_token_ids, scored())
        with pytest.raises(RequestError, match="skip_tokenizer_init"):
            generate(llm, "the dog", scored())
    assert (without.outputs[0].text, tokens_of([without])) == ("", tokens_of([with_text]))


def test_dummy_weights_need_only_a_config_and_are_the_same_each_time(folder, device):
    (folder / WEIGHTS).unlink()
    runs = []
    for _ in range(2):
        with open_engine(folder, load_format="dummy", device=device) as llm:
            runs.append(generate(llm, random_prompts(5), scored())[0].outputs[0])
    assert runs[0] == runs[1]
    assert runs[0].finish_reason == "length"


@pytest.mark.hub
def test_planning_a_model_on_the_hub_downloads_no_weights(tmp_path):
    values = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "download_dir": tmp_path}
    assert draw_up(create_host(), values).plan.weight_bytes > 2**28
    assert sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 2**20
    with pytest.raises(CheckpointError, match=r"no config\.json was found for it at revision 'absent'"):
        draw_up(create_host(), values | {"revision": "absent"})


def test_offline_a_cached_model_runs_and_what_is_not_cached_is_named(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, commit = tmp_path / "models--me--tiny", "a" * 40
    snapshot = shutil.copytree(tiny.path, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    (snapshot / "generation_config.json").unlink()
    with open_engine("me/tiny", download_dir=tmp_path) as llm:
        assert_matches(tiny.model, generate(llm, "the dog", scored()))
    assert caplog.text.count("generation_config.json is not cached") == 1
    (snapshot / WEIGHTS).unlink()
    with pytest.raises(CheckpointError, match=f"{WEIGHTS} of me/tiny is not in the cache.*HF_HUB_OFFLINE"):
        open_engine("me/tiny", download_dir=tmp_path)


def test_shards_win_over_the_whole_file_that_an_earlier_save_left(tiny, tmp_path, caplog):
    newer = TinyModel(tmp_path, max_shard_size="400KB", num_hidden_layers=1)
    shutil.copy(tiny.path / WEIGHTS, newer.path)
    with open_engine(newer.path) as llm:
        assert_matches(newer.model, generate(llm, "the dog", scored()))
    assert f"its {WEIGHTS} is not read" in caplog.text
