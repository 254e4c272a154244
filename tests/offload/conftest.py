import pytest

from tests.support.families import tiny_family


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """With more groups of layers than the ring has slots, and an odd number of them."""
    return tiny_family(tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=5)


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """Three layers of 11 experts, and one without any."""
    return tiny_family(tmp_path_factory.mktemp("moe"), "qwen3_moe", num_hidden_layers=4)
