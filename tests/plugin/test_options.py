from pathlib import Path

import numpy as np
import pytest
import torch

from engine import OptionError
from engine.plugin import Settings
from tests.support.plugins.steer import SteerOptions


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("model", Path("a/b"), "a/b"),
        ("dtype", "half", "float16"),
        ("dtype", "Float", "float32"),
        ("dtype", torch.bfloat16, "bfloat16"),
        ("device", torch.device("cuda", 1), "cuda:1"),
        ("max_model_len", "8k", 8000),
        ("max_model_len", "8K", 8192),
        ("max_model_len", -1, None),
        ("max_num_seqs", np.int64(4), 4),
        ("kv_cache_memory_bytes", "1.5GiB", 3 * 2**29),
        ("hf_overrides", '{"a": 1}', {"a": 1}),
        ("enable_prefix_caching", None, True),
        ("seed", None, None),
    ],
)
def test_spellings(name, given, expected):
    settings = Settings({"model": "m", name: given})
    assert getattr(settings.core, name) == expected
    assert Settings(settings.as_values()).core == settings.core


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"max_len": 9}, "Did you mean 'max_model_len'"),
        ({"torch_dtype": "half"}, "Did you mean 'dtype'"),
        ({"max_model_length": 9}, "Unknown option 'max_model_length'. Did you mean 'max_model_len'"),
        ({"steer_bye": 9}, "Did you mean 'steer_by'"),
        ({"steer_by": "much"}, r"steer_by: should be a valid number.*\(got 'much'\)"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization: should be less than or equal to 1"),
        ({"gpu_memory_utilization": float("nan")}, "gpu_memory_utilization"),
        ({"dtype": "int8"}, "dtype: should be 'auto', 'bfloat16'"),
        ({"device": "tpu"}, "device: should be"),
        ({"block_size": 2.5, "max_num_seqs": 0}, "block_size.*; max_num_seqs"),
        ({"hf_overrides": "{"}, "hf_overrides"),
        ({"kv_cache_memory_bytes": "lots"}, "such as 512MiB"),
        ({"kv_cache_dtype": "int4"}, "kv_cache_dtype"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size: should be greater than 0"),
        ({"tensor_parallel_size": 10**9}, "There can be 1024 ranks"),
        ({"tensor_parallel_size": 3, "device": "cuda:0,1"}, "device lists 2 ranks' GPUs, but -tp 3 makes 3"),
        ({"data_parallel_size": 2, "distributed_executor_backend": "uni"}, "'uni' runs one rank"),
        ({"pipeline_layers": "3,4"}, "pipeline_layers has 2 stages"),
        (
            {"pipeline_layers": "3,x", "pipeline_parallel_size": 2},
            "pipeline_layers: should be a valid integer",
        ),
        ({"task": "embed"}, "only 'generate' is supported"),
    ],
)
def test_refusals(values, message):
    with pytest.raises(OptionError, match=message):
        Settings({"model": "m", **values}, [SteerOptions])


def test_harmless_options_are_accepted_with_one_line(caplog):
    Settings({"model": "m", "swap_space": 0, "task": "generate", "limit_mm_per_prompt": {"image": 0}})
    assert caplog.messages == ["Accepted, but without effect here: swap_space, task, limit_mm_per_prompt."]
