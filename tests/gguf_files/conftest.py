import copy

import pytest

from engine.testing import Sample
from tests.gguf_files.writing import draft_sample


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    return draft_sample(tmp_path_factory.mktemp("gguf"), ("Q8_0", "Q4_0"))


@pytest.fixture
def draft(original):
    """A tiny Llama, to alter."""
    return copy.deepcopy(original[0])


@pytest.fixture
def sample(original, tmp_path):
    """The same, saved."""
    return Sample(original[0].save(tmp_path / "model.gguf"), original[1])
