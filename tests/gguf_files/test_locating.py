"""What `model` may be: a file, a split set, a folder, or a repository on a mock of the hub."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from engine import CheckpointError, PluginError, UnsupportedError
from engine.testing import Sample
from engine_gguf.container import header
from tests.formats.helpers import assert_logits_match
from tests.gguf_files.helpers import plan
from tests.support import llama_cpp
from tests.support.hub import CUT_OFF, FAULTS, HANG_UP, mock_hub


def save_split(draft, path):
    draft.save(path, split_max_tensors=8)
    return sorted(path.parent.glob(f"{path.stem}-*"))


def opened(model, **options):
    return plan(model, **options).checkpoint.name


@pytest.mark.parametrize("name", ["Model.GGUF", "sha256-0123", "with space: and colon.gguf"])
def test_a_file_of_any_name(name, sample, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    path = sample.model.rename(tmp_path / name)
    assert opened(path) == opened(f"~/{name}") == str(path)


def test_in_a_worker_process(sample):
    assert_logits_match(sample, distributed_executor_backend="mp")


def test_any_file_of_a_split_set_or_its_folder(draft, sample, tmp_path):
    sample.model.unlink()
    first, _, last = save_split(draft, tmp_path / "m.gguf")
    assert_logits_match(Sample(first, sample.reference))
    assert opened(last) == opened(tmp_path) == str(first)


def test_llama_cpps_own_splits_and_merges(sample, tmp_path):
    llama_cpp.run(
        "llama-gguf-split", "--split-max-tensors", 9, "--no-tensor-first-split", sample.model, tmp_path / "s"
    )
    first = next(tmp_path.glob("s-00001-*"))
    assert_logits_match(Sample(first, sample.reference))
    llama_cpp.run("llama-gguf-split", "--merge", first, tmp_path / "merged.gguf")
    assert plan(tmp_path / "merged.gguf").plan.formats == plan(first).plan.formats


@pytest.mark.parametrize("number", range(3))
def test_a_missing_split_is_named(number, draft, tmp_path):
    (gone := save_split(draft, tmp_path / "m.gguf")[number]).unlink()
    with pytest.raises(CheckpointError, match=f"no {gone.name}, which is file {number + 1} of the model's 3"):
        plan(tmp_path)


def test_splits_under_other_names(draft, tmp_path):
    first, second, third = save_split(draft, tmp_path / "m.gguf")
    with pytest.raises(CheckpointError, match="must keep their names"):
        plan(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(second, third)
    with pytest.raises(CheckpointError, match=f"{third.name} has split.no=1"):
        plan(first)


FILES = [
    *(
        "m-F16.gguf",
        "m-BF16.gguf",
        "m.q4_k_m.gguf",
        "m-Q6_K.gguf",
        "m-Q6_K_L.gguf",
        "m-UD-Q6_K.gguf",
        "Q8_0/m.gguf",
    ),
    *(
        "m-UD-Q2_K_XL.gguf",
        "m.i1-Q5_0.gguf",
        "m.Q5_0.gguf",
        "mmproj-m-F16.gguf",
        "imatrix.gguf",
        "._m-F16.gguf",
        "mtp-m-Q6_K.gguf",
        "MTP/m-Q6_K-MTP.gguf",
        "m-fp32.gguf",
        "m-eagle3-F16.gguf",
        "m-IQ4_XS-imatrix.gguf",
        "m-Q3_K_M.gguf",
        "m-Q3_K_M-00001-of-00002.gguf",
    ),
]


@pytest.fixture
def crowded(sample, tmp_path):
    for name in FILES:
        (path := tmp_path / "crowded" / name).parent.mkdir(exist_ok=True, parents=True)
        path.symlink_to(sample.model)
    return tmp_path / "crowded"


@pytest.mark.parametrize(
    ("tag", "name"),
    [
        ("", "m.q4_k_m.gguf"),
        (":Q4_K_M", "m.q4_k_m.gguf"),
        (":f16", "m-F16.gguf"),
        (":Q6_K", "m-Q6_K.gguf"),
        (":UD-Q6_K", "m-UD-Q6_K.gguf"),
        (":Q2_K_XL", "m-UD-Q2_K_XL.gguf"),
        (":F32", "m-fp32.gguf"),
        (":Q3_K_M", "m-Q3_K_M.gguf"),
        (":IQ4_XS", "m-IQ4_XS-imatrix.gguf"),
        (":Q8_0", "Q8_0/m.gguf"),
        (":m.Q5_0.gguf", "m.Q5_0.gguf"),
    ],
)
def test_a_tag_chooses(tag, name, crowded):
    assert opened(f"{crowded}{tag}") == str(crowded / name)


@pytest.mark.parametrize(
    ("tag", "message"),
    [("Q5_0", "several .* 'm.Q5_0.gguf', 'm.i1-Q5_0.gguf'"), ("Q4_K", "no GGUF file for 'Q4_K'.*m-BF16")],
)
def test_a_tag_that_does_not_choose(tag, message, crowded):
    with pytest.raises(CheckpointError, match=message):
        plan(f"{crowded}:{tag}")


def test_safetensors_in_the_same_folder_come_first(sample, tmp_path):
    folder = Path(shutil.copytree(sample.reference, tmp_path / "both"))
    path = sample.model.rename(folder / "m.gguf")
    assert opened(folder) == str(folder)
    assert opened(folder, load_format="gguf") == opened(folder, quantization="gguf") == str(path)
    (folder / "model.safetensors").unlink()
    assert opened(folder) == str(path)


def test_what_is_not_there(sample, tmp_path):
    with pytest.raises(CheckpointError, match=r"There is no file .*typo\.gguf"):
        plan(tmp_path / "typo.gguf")
    with pytest.raises(CheckpointError, match="has no GGUF model"):
        plan(sample.reference, load_format="gguf")
    with pytest.raises(CheckpointError, match="not in load_format 'pt'"):
        plan(sample.model, load_format="pt")
    with pytest.raises(CheckpointError, match="Join the pieces"):
        plan(tmp_path / "m.gguf.part1of2")
    with pytest.raises(UnsupportedError, match="leave it unset"):
        plan(sample.model, tokenizer=sample.model)


def test_without_the_package_only_gguf_models_are_refused(sample, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("engine_gguf")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert opened(sample.reference) == str(sample.reference)
    with pytest.raises(PluginError, match=re.escape("pip install 'engine[gguf]'")):
        plan(sample.model)


@pytest.fixture
def hub(draft, tmp_path, monkeypatch):
    monkeypatch.setattr(header, "_FIRST_READ_BYTES", 1024)
    with mock_hub("me/m-GGUF", tmp_path) as server:
        (server.folder / "Q8_0").mkdir()
        save_split(draft, server.folder / "Q8_0" / "m-Q8_0.gguf")
        draft.save(server.folder / "m-Q4_K_M.gguf")
        yield server


@pytest.mark.parametrize(
    "model",
    [
        "me/m-GGUF",
        "me/m-GGUF:q4_k_m",
        "me/m-GGUF/m-Q4_K_M.gguf",
        "hf.co/me/m-GGUF:Q4_K_M",
        "https://huggingface.co/me/m-GGUF/blob/main/m-Q4_K_M.gguf",
        "https://huggingface.co/me/m-GGUF/resolve/%6Dain/m%2DQ4_K_M.gguf?download=true",
    ],
)
def test_planning_on_the_hub_reads_only_the_header(model, hub):
    assert opened(model) == "me/m-GGUF/m-Q4_K_M.gguf"
    assert hub.bytes_sent < (hub.folder / "m-Q4_K_M.gguf").stat().st_size / 20


def test_offline_a_file_of_an_earlier_commit_is_found(hub, monkeypatch):
    plan("me/m-GGUF:Q4_K_M").checkpoint.fetch()
    hub.commit = "b" * 40
    plan("me/m-GGUF:Q8_0").checkpoint.fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened("me/m-GGUF").endswith(f"{'a' * 40}/m-Q4_K_M.gguf")
    assert "b" * 40 in opened("me/m-GGUF:Q8_0", revision="main")


def test_offline_a_split_set_is_of_one_commit(hub, monkeypatch):
    """A download broke off after the first file, and so did one of a later commit."""

    def fetch_first_file():
        hf_hub_download("me/m-GGUF", "Q8_0/m-Q8_0-00001-of-00003.gguf")

    def open_offline():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return opened("me/m-GGUF:Q8_0")

    fetch_first_file()
    with pytest.raises(CheckpointError, match=r"file 2 of the model's 3.*HF_HUB_OFFLINE"):
        open_offline()
    plan("me/m-GGUF:Q8_0").checkpoint.fetch()
    hub.commit = "b" * 40
    fetch_first_file()
    assert "a" * 40 in open_offline()


def test_offline_a_file_in_any_folder_is_found(hub, draft, monkeypatch):
    (folder := hub.folder / "old" / "small").mkdir(parents=True)
    draft.save(folder / "m-Q2_K.gguf")
    plan("me/m-GGUF:Q2_K").checkpoint.fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert opened("me/m-GGUF:Q2_K").endswith("old/small/m-Q2_K.gguf")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        *FAULTS,
        ((401, {"X-Error-Code": "GatedRepo"}), "is gated"),
        ((404, {"X-Error-Code": "EntryNotFound"}), "does not have it"),
        ((206, {}), "sent 0 of the 1,024 bytes"),
        (CUT_OFF, "fetching failed"),
    ],
)
def test_a_hub_that_lists_a_file_but_does_not_send_it(fault, message, hub):
    hub.fault = lambda method, path: fault if "/resolve/" in path else None
    with pytest.raises(CheckpointError, match=message):
        plan("me/m-GGUF:Q4_K_M")


def test_offline_a_mistyped_path_is_not_only_blamed_on_the_hub(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match=r"'modles/m\.gguf' is not on this machine, and offline mode"):
        plan("modles/m.gguf")


def test_reading_a_header_outlasts_a_passing_fault(hub):
    faults = [(503, {}), HANG_UP]
    hub.fault = lambda method, path: faults.pop() if faults and "/resolve/" in path else None
    assert opened("me/m-GGUF:Q4_K_M") == "me/m-GGUF/m-Q4_K_M.gguf"


def test_a_download_that_broke_off_is_not_taken_for_the_file(hub, caplog):
    checkpoint = plan("me/m-GGUF:Q4_K_M").checkpoint
    hub.knows_ranges, hub.fault = False, lambda method, path: CUT_OFF if method == "GET" else None
    with pytest.raises(CheckpointError, match=r"Q4_K_M\.gguf is not on this machine, and fetching failed"):
        checkpoint.fetch()
    with pytest.raises(CheckpointError, match="'me/m-GGUF' is not on this machine, and fetching failed"):
        plan("me/m-GGUF:Q4_K_M")
    hub.fault = lambda method, path: None
    checkpoint.fetch()
    hub.fault = lambda method, path: (503, {})
    assert Path(opened("me/m-GGUF:Q4_K_M")).read_bytes() == (hub.folder / "m-Q4_K_M.gguf").read_bytes()
    assert "Only cached files of me/m-GGUF are used" in caplog.text


def test_a_refusal_downloads_nothing(hub, draft, tmp_path):
    draft.architecture = "mamba"
    draft.save(hub.folder / "m-Q2_K.gguf")
    with pytest.raises(UnsupportedError, match="mamba"):
        plan("me/m-GGUF:Q2_K")
    assert not list((tmp_path / "cache").rglob("*.gguf"))


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_split_set_downloads_and_then_runs_offline(knows_ranges, hub, sample, tmp_path, monkeypatch):
    hub.knows_ranges, options = knows_ranges, {"download_dir": tmp_path / "downloads"}
    assert_logits_match(Sample("me/m-GGUF:Q8_0", sample.reference), **options)
    assert [path.parent.name for path in (tmp_path / "downloads").rglob("*.gguf")] == ["Q8_0"] * 3
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_logits_match(Sample("me/m-GGUF:Q8_0", sample.reference), **options)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE"):
        plan("me/m-GGUF:Q4_K_M", **options)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("me/other:Q4_K_M", {}, "'me/other' is not on this machine, nor a repository"),
        ("modles/m.gguf", {}, "'modles/m.gguf' is not on this machine"),
        ("me/m-GGUF:Q4_K_M", {"revision": "v9"}, "at revision 'v9'"),
        ("me/m-GGUF:Q5_K_M", {}, "no GGUF file for 'Q5_K_M'.* 'm-Q4_K_M.gguf'"),
    ],
)
def test_what_the_hub_lacks(model, options, message, hub):
    with pytest.raises(CheckpointError, match=message):
        plan(model, **options)
