import hypothesis
import pytest
import torch

pytest.register_assert_rewrite("tests.support")

from tests.support.tiny import TinyModel, open_engine  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Shared, so do not change its files."""
    return TinyModel(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def llm(tiny, device):
    with open_engine(tiny.path, device=device) as engine:
        yield engine


@pytest.fixture(scope="module")
def cpu_llm(tiny):
    with open_engine(tiny.path) as engine:
        yield engine
