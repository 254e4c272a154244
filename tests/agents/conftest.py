import pytest

from tests.agents.families import FAMILIES
from tests.agents.stage import CONTEXT, staged_family
from tests.support.tiny import TinyModel


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return TinyModel(tmp_path_factory.mktemp("roomy"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def stage(model, tmp_path_factory):
    with staged_family(FAMILIES["own"], model, tmp_path_factory.mktemp("stage")) as stage:
        yield stage
