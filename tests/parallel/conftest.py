import pytest

from tests.support.tiny import TinyModel


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """Five layers, tied embeddings, and no head in its files."""
    return TinyModel(tmp_path_factory.mktemp("deep"), num_hidden_layers=5, tie_word_embeddings=True)
