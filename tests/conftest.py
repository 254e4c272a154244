import gc

import hypothesis
import pytest
import torch

from engine.plugin import Checkpoint

pytest.register_assert_rewrite("tests.support")

from tests.support.processes import shared_nursery  # noqa: E402
from tests.support.tiny import TinyModel, open_engine  # noqa: E402

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# Imports, collecting the tests and Numba make millions of objects, and little garbage.
gc.set_threshold(100_000)


# Parallel runs take whole files in this order. The first compiles kernels that no other needs soon, and
# the last are short, so that all processes end together.
FIRST, LAST = "tests/gguf_files/test_types.py", "tests/kernels/"


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        # The conformance kit cannot use a marker that other projects have not registered.
        if "subject" in getattr(item, "fixturenames", ()) and "[cuda" in item.name:
            item.add_marker("gpu")
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
    yield
    items.sort(key=lambda item: (item.nodeid.startswith(LAST) - item.nodeid.startswith(FIRST), item.path))


@pytest.fixture(autouse=True)
def quick_collections():
    """Each engine collects garbage as it closes. Walking all that earlier tests left takes half a second."""
    gc.collect()
    gc.freeze()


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


@pytest.fixture(scope="session", autouse=True)
def quick_workers():
    """Workers are real processes, but the imports are done once for all engines."""
    with shared_nursery() as nursery, pytest.MonkeyPatch.context() as patch:
        patch.setattr("engine.parallel.launch.Nursery", lambda folder, imports: nursery)
        yield


@pytest.fixture
def no_weights_read(monkeypatch):
    monkeypatch.setattr(Checkpoint, "read", lambda *_: pytest.fail("a weight was read"))
