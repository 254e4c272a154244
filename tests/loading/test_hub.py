"""Models on the hub, which is a mock: they load, or one message names the cause and the fix."""

import errno
import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants, file_download, snapshot_download
from safetensors.torch import save_file

from engine import CheckpointError
from engine.loading.core_plugin import create_host
from engine.loading.planner import draw_up
from engine.plugin.files import locate
from tests.support.hub import CUT_OFF, FAULTS, mock_hub
from tests.support.reference import assert_matches
from tests.support.tensors import WEIGHTS
from tests.support.tiny import TinyModel, generate, open_engine, scored

NAME = "me/tiny"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("sharded"), max_shard_size="400KB")


@pytest.fixture
def hub(sharded, tmp_path):
    with mock_hub(NAME, tmp_path) as server:
        shutil.copytree(sharded.path, server.folder, dirs_exist_ok=True)
        server.shards = sorted(path.name for path in server.folder.glob("*.safetensors"))
        yield server


def plan(name=NAME, **values):
    return draw_up(create_host(), {"model": name, "device": "cpu", **values}).checkpoint


def start(**values):
    """All that an engine asks of the hub."""
    checkpoint = plan(**values)
    assert checkpoint.load_tokenizer().chat_template
    checkpoint.read_json("generation_config.json")
    checkpoint.fetch()
    return checkpoint


def downloads(hub):
    wholes = [path for method, path, part in hub.requests if method == "GET" and not part]
    return sorted(path.rpartition("/")[2] for path in wholes if "/resolve/" in path)


def in_turn(ending, *faults):
    """For the first GET requests of a file."""
    left = list(faults)
    return lambda method, path: left.pop(0) if left and method == "GET" and path.endswith(ending) else None


def test_only_what_is_needed_is_downloaded_once_and_to_the_download_dir(hub, sharded, tmp_path):
    needed = sorted(path.name for path in hub.folder.iterdir())
    for name in ("consolidated.safetensors", "pytorch_model.bin", "README.md"):
        (hub.folder / name).write_text("needless")
    plan(download_dir=tmp_path / "mine")
    assert downloads(hub) == ["config.json", "model.safetensors.index.json"]
    with open_engine(NAME, download_dir=tmp_path / "mine") as llm:
        assert_matches(sharded.model, generate(llm, "the dog", scored()))
    assert downloads(hub) == needed
    assert not (tmp_path / "cache").exists()


def test_a_worker_given_the_commit_asks_the_hub_nothing(hub):
    commit, hub.commit = start().commit, "b" * 40
    hub.requests.clear()
    plan(revision=commit).read("model.norm.weight", torch.device("cpu"))
    assert not hub.requests


def test_a_new_commit_with_the_same_weights_downloads_nothing(hub):
    start()
    hub.commit, hub.requests = "b" * 40, []
    assert start().commit == hub.commit
    assert not downloads(hub)


@pytest.mark.parametrize(("fault", "message"), FAULTS)
def test_with_an_empty_cache_a_failing_hub_is_explained(fault, message, hub):
    hub.fault = lambda *_: fault
    with pytest.raises(CheckpointError, match=message):
        plan()


@pytest.mark.parametrize(("fault", "message"), FAULTS)
def test_a_failing_hub_is_soon_given_up_and_matters_only_for_what_is_not_cached(fault, message, hub):
    # Like `hf download`, this leaves no record of the files that a repository lacks.
    snapshot = snapshot_download(NAME)
    hub.fault, hub.requests = lambda *_: fault, []
    start()
    is_busy = fault[0] in (429, 503)
    assert (len(hub.requests), hub.waits) == ((2, [1]) if is_busy else (1, []))
    Path(snapshot, hub.shards[1]).unlink()
    with pytest.raises(CheckpointError, match=f"{hub.shards[1]} of {NAME} is not in the cache.*{message}"):
        plan()


def test_one_busy_answer_does_not_end_a_start_after_planning(hub):
    plan()
    faults = [(503, {})]
    hub.fault = lambda *_: faults.pop() if faults else None
    start()
    assert set(hub.shards) <= set(downloads(hub))


def test_offline_nothing_is_asked(hub, monkeypatch, caplog):
    start()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    caplog.clear()
    start()
    for values in ({"name": "me/other"}, {"revision": "v2"}):
        with pytest.raises(CheckpointError, match=r"not in the cache.*Unset HF_HUB_OFFLINE"):
            plan(**values)
    assert not hub.requests
    assert not caplog.text


def test_a_private_repository_needs_its_token(hub, monkeypatch):
    hub.token = "hf_mine"
    with pytest.raises(CheckpointError, match="if it is private, run `hf auth login`"):
        plan()
    monkeypatch.setenv("HF_TOKEN", hub.token)
    start()


def test_what_the_hub_lacks_is_named(hub):
    with pytest.raises(CheckpointError, match=r"no config\.json was found for it on"):
        plan("me/other")
    with pytest.raises(CheckpointError, match=r"at revision 'absent'"):
        plan(revision="absent")
    (hub.folder / hub.shards[1]).unlink()
    with pytest.raises(CheckpointError, match=f"has no {hub.shards[1]}"):
        plan()


def test_a_repository_that_was_tried_before_its_upload_ended(hub):
    config = (hub.folder / "config.json").rename(hub.folder / "later")
    with pytest.raises(CheckpointError, match=r"no config\.json"):
        plan()
    config.rename(hub.folder / "config.json")
    hub.commit = "b" * 40
    assert plan().commit == hub.commit


def test_weights_under_a_name_of_their_own(hub, tiny):
    for path in hub.folder.glob("model*"):
        path.unlink()
    (hub.folder / "other").mkdir()
    for name in ("mine-4bit.safetensors", "adapter_model.safetensors", f"other/{WEIGHTS}"):
        shutil.copy(tiny.path / WEIGHTS, hub.folder / name)
    start()
    assert [name for name in downloads(hub) if name.endswith(".safetensors")] == ["mine-4bit.safetensors"]


def test_passing_faults_are_outlasted_for_headers_and_downloads(hub, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    hub.fault = in_turn(hub.shards[0], (503, {}), (429, {}), None, CUT_OFF)
    start()
    *_, resumed = (part for _, path, part in hub.requests if path.endswith(hub.shards[0]))
    assert int(resumed.removeprefix("bytes=").removesuffix("-")) > 0
    assert len(hub.waits) == 3


def test_after_a_failed_download_the_next_start_gets_only_the_rest(hub):
    checkpoint = plan()
    hub.fault = lambda method, path: CUT_OFF if path.endswith(hub.shards[-1]) else None
    with pytest.raises(CheckpointError, match=f"{hub.shards[-1]} of {NAME} .* Check the connection"):
        checkpoint.fetch()
    hub.fault, hub.requests = lambda *_: None, []
    plan().fetch()
    assert downloads(hub) == hub.shards[-1:]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS, errno.EACCES])
def test_a_cache_that_cannot_be_written(code, hub, tmp_path, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(code, errno.errorcode[code])

    checkpoint = plan()
    monkeypatch.setattr(file_download, "http_get", refuse)
    message = f"{tmp_path}/cache cannot be written .*{errno.errorcode[code]}.* download_dir"
    with pytest.raises(CheckpointError, match=message):
        checkpoint.fetch()


def test_a_download_dir_that_is_a_file(hub):
    with pytest.raises(CheckpointError, match=r"config\.json cannot be written .* download_dir"):
        plan(download_dir=hub.folder / "config.json")


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_long_header_is_read_without_keeping_the_file(knows_ranges, hub):
    hub.knows_ranges = knows_ranges
    save_file({"a": torch.ones(2, 3)}, hub.folder / "long.safetensors", metadata={"note": "x" * 2**20})
    (info,) = locate(NAME, None, None).list_safetensors("long.safetensors")
    assert (info.name, info.shape, info.dtype) == ("a", (2, 3), torch.float32)
    assert downloads(hub) == ["config.json"]


@pytest.mark.parametrize("content", [b"version https://git-lfs.github.com/spec/v1\n", b"\2\0\0\0\0\0\0\0[]"])
def test_a_shard_that_is_damaged_on_the_hub(content, hub):
    (hub.folder / hub.shards[0]).write_bytes(content)
    with pytest.raises(CheckpointError, match=f"{hub.shards[0]} of {NAME} is damaged on the hub.* revision"):
        plan()


def test_transformers_knows_the_model_by_its_name_when_it_chooses_a_tokenizer(hub, sharded):
    """It lists repositories whose tokenizer_class is wrong."""
    hub.repository = "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"
    path = hub.folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    tokenizer = plan(hub.repository).load_tokenizer()
    assert type(tokenizer) is type(sharded.tokenizer)
