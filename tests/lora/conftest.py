import pytest

from tests.lora.helpers import EVERYTHING, tuned


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """All have the same name and id. Each leaves something in its slot that the next must not see."""
    configs = [
        {"target_modules": EVERYTHING, "r": 16},
        {"target_modules": ["v_proj"], "r": 2, "lora_alpha": 3},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"use_dora": True},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"], "target_modules": ["o_proj"]},
    ]
    return [
        tuned(tmp_path_factory.mktemp("adapter"), tiny.model, seed, **config)
        for seed, config in enumerate(configs)
    ]
