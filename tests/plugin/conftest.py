import sys
import textwrap

import pytest

from tests.support.tensors import store_as_int8
from tests.support.tiny import TinyModel


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a module as pip would, with an entry point."""
    site = tmp_path / "site"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    modules = []

    def install(name, source):
        modules.append(module := f"plugin_{name}")
        (site / f"{module}.py").write_text("from engine.plugin import *\n" + textwrap.dedent(source))
        (metadata := site / f"{module}-1.0.dist-info").mkdir()
        (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[engine.plugins]\n{name} = {module}\n")
        monkeypatch.syspath_prepend(site)

    yield install
    for module in modules:
        sys.modules.pop(module, None)


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """The tiny model in the int8 test format. k stays dense, so q, k and v cannot be joined."""
    tiny = TinyModel(tmp_path_factory.mktemp("int8"), tie_word_embeddings=True, attention_bias=True)
    store_as_int8(tiny, lambda name: "k_proj" not in name)
    return tiny
