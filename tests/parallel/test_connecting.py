"""How ranks connect, and what is said when they cannot."""

import os
import shutil
from types import SimpleNamespace

import pytest

from engine import WorkerError
from engine.parallel import crew
from engine.parallel.library_settings import choose_settings
from tests.parallel import severed
from tests.support.processes import layout, workers_of
from tests.support.tiny import open_engine


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"pp": 2}, "did not connect in 3 s"),
        ({"tp": 2}, "arrived changed"),
        ({"tp": 3}, "No space left in /dev/shm"),
    ],
    ids=["spins", "corrupts", "fails"],
)
def test_a_broken_link_ends_the_start_with_its_cause(sizes, cause, tiny, device, monkeypatch):
    monkeypatch.setattr(crew, "_LEAST_CONNECTING_SECONDS", 3 if sizes == {"pp": 2} else 60)
    with pytest.raises(WorkerError, match=cause) as raised:
        open_engine(tiny.path, **layout(device, **sizes), plugins=[severed.__name__], worker_timeout=1)
    assert ("NCCL_P2P_DISABLE=1" in str(raised.value)) == (device != "cpu")
    assert not workers_of(os.getpid())


def test_only_a_cluster_may_choose_its_network():
    given = {"NCCL_SOCKET_IFNAME": "ib0", "NCCL_NET": "IB", "NCCL_RAS_ENABLE": "1"}
    cluster, machine = (given | choose_settings(given, host) for host in ("127.0.0.1", None))
    assert given.items() <= cluster.items()
    assert (machine["NCCL_NET"], machine["NCCL_RAS_ENABLE"]) == ("Socket", "1")
    assert machine["NCCL_SOCKET_IFNAME"] == f"={machine['GLOO_SOCKET_IFNAME']}"


@pytest.mark.parametrize(("free_mib", "setting"), [(64, None), (8192, "0")])
def test_cards_without_peer_access_share_files_where_there_is_room(free_mib, setting, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_mib * 2**20))
    assert choose_settings({}, None).get("NCCL_CUMEM_HOST_ENABLE") == setting
