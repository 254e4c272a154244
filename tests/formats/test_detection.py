"""What holds for all the built-in formats: detection, damaged files, and dummy weights."""

import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest

from engine import CheckpointError, UnsupportedError
from engine.bench.limits import Limits
from engine.cli.main import main
from engine.testing import write_sample
from tests.formats.helpers import assert_logits_match
from tests.formats.makers import pack_gptq
from tests.formats.samples import SAMPLES
from tests.support.configs import plan_of, rewrite_config
from tests.support.tensors import WEIGHTS, change_tensors, read_tensors

SPELLINGS = {
    "awq": ["AWQ", "awq_marlin", "moe_wna16"],
    "gptq": ["gptq", "gptq_marlin", "marlin", "moe_wna16"],
    "aqlm": ["aqlm"],
    "autoround": ["auto-round", "inc"],
    "compressed-tensors": ["compressed-tensors", "compressed_tensors"],
}


@pytest.fixture(params=SAMPLES)
def name(request):
    return request.param


@pytest.fixture
def sample(name, tmp_path):
    return SAMPLES[name](tmp_path)


@pytest.fixture
def method(sample):
    return json.loads((sample.model / "config.json").read_bytes())["quantization_config"]["quant_method"]


def test_quantization_is_checked_against_the_checkpoint(name, method, sample, no_weights_read):
    for spelling in (None, *SPELLINGS[name]):
        assert set(plan_of(sample.model, quantization=spelling).formats) == {name, "dense"}
    for other in SAMPLES.keys() - {name}:
        with pytest.raises(UnsupportedError, match=f"is in the '{method}' format, not in '{other}'"):
            plan_of(sample.model, quantization=other)
    with pytest.raises(UnsupportedError, match=f"No weight .* is in the {name} format; they are dense"):
        plan_of(sample.reference, quantization=name)


def test_without_its_plugin_or_its_config(name, method, sample, no_weights_read, capsys):
    assert main(["plan", str(sample.model), "--plugins", f"no:{name}"]) != 0
    assert f"No installed plugin reads the '{method}' format" in capsys.readouterr().err
    rewrite_config(sample.model, lambda config: config.pop("quantization_config"))
    with pytest.raises(CheckpointError, match=r"In its place it has .*q_proj\.\w*scale.*quantization_config"):
        plan_of(sample.model, quantization=name)


def test_a_dense_export_whose_config_still_names_the_format(name, sample):
    shutil.copy(sample.reference / WEIGHTS, sample.model)
    with pytest.raises(UnsupportedError, match=r"hf_overrides={'quantization_config': None}"):
        plan_of(sample.model)
    assert_logits_match(sample, hf_overrides={"quantization_config": None})


def test_deleting_any_one_tensor_or_truncating_the_file_names_it(sample):
    tensors = read_tensors(sample.model)
    for victim in (each for each in tensors if "layers.1." not in each and "weight_shape" not in each):
        change_tensors(sample.model, lambda _: {key: tensors[key] for key in tensors.keys() - {victim}})  # noqa: B023
        with pytest.raises(CheckpointError, match=f"has no tensor {victim}. Download"):
            plan_of(sample.model)
    (sample.model / WEIGHTS).write_bytes((sample.model / WEIGHTS).read_bytes()[:-9])
    with pytest.raises(CheckpointError, match=f"{WEIGHTS} is truncated"):
        plan_of(sample.model)


def test_a_file_name_of_the_quantizers_own_in_the_hubs_cache(tmp_path, monkeypatch):
    sample, filename = SAMPLES["gptq"](tmp_path), "gptq_model-4bit-32g.safetensors"
    (sample.model / WEIGHTS).rename(sample.model / filename)
    shutil.copytree(sample.model, tmp_path / "models--me--tiny" / "snapshots" / ("a" * 40))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "gptq" in plan_of("me/tiny", revision="a" * 40, download_dir=tmp_path).formats


@pytest.mark.parametrize(
    ("name", "entries", "bits"),
    [
        ("awq", {}, 4),
        ("gptq", {"bits": 3, "group_size": 64, "desc_act": True}, 3),
        ("aqlm", {"num_codebooks": 2, "nbits_per_codebook": 8}, 2),
        ("autoround", {"bits": 2, "group_size": 64}, 2),
        ("compressed-tensors", {}, 4),
    ],
)
def test_bench_makes_random_weights_in_the_format(name, entries, bits, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("engine.bench.measure.measure_limits", lambda target: Limits(1e9, 1e9, 1e9))
    overrides = json.dumps({"quantization_config": entries, "num_hidden_layers": 1, "vocab_size": 64})
    workload = (
        "--batch-sizes 2 --prompt-tokens 3 --output-tokens 9 --prefill-tokens 0 --repeats 1 --device cpu"
    )
    assert main(["bench", "smollm2-135m", "-q", name, "--hf-overrides", overrides, *workload.split()]) == 0
    num_weights = 576 * (2 * 576 + 2 * 192 + 3 * 1536)
    assert bits < json.loads(capsys.readouterr().out)["plan"]["formats"][name] * 8 / num_weights < bits + 0.8


def test_dummy_weights_need_a_name_that_only_one_format_has(tiny):
    with pytest.raises(UnsupportedError, match="set quantization to awq or gptq"):
        plan_of(tiny.path, load_format="dummy", quantization="moe_wna16")


def test_listing_the_plugins_imports_no_torch():
    script = (
        "import sys; from engine.cli.main import main; main(['plugins']); assert 'torch' not in sys.modules"
    )
    listing = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True
    ).stdout
    assert {line.split()[0] for line in listing.splitlines() if " ready " in line} >= {*SAMPLES, "rounded"}


@pytest.mark.parametrize("asked", ["fp8", "bitsandbytes"])
def test_what_another_format_left_dense_is_not_quantized_on_load(asked, tmp_path):
    def pack(name, matrix):
        return pack_gptq(matrix) if name.endswith("q_proj") else None

    sample = write_sample(tmp_path, pack)
    (sample.model / "quantize_config.json").write_text('{"bits": 4, "group_size": 32, "sym": false}')
    assert "gptq" in plan_of(sample.model).formats
    with pytest.raises(UnsupportedError, match="they are dense and gptq"):
        plan_of(sample.model, quantization=asked)
