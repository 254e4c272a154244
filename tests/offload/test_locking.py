"""Locked memory, and doing without it."""

import logging
import sys

import pytest
import torch

from engine.testing.samples import load_reference
from engine_offload import host_memory, locking, store
from tests.formats.helpers import PROMPTS
from tests.gguf_files.writing import gguf_sample
from tests.offload.helpers import ALL, SMALL
from tests.support.reference import assert_matches
from tests.support.tiny import GRAPHS, generate, open_engine, scored


class Limited:
    """Locks so many regions. On a GPU they are really locked, and it is the driver that refuses the next."""

    def __init__(self, device, limit):
        self.real, self.limit, self.locked, self.asked = locking.locker_for(device), limit, set(), 0

    def lock(self, region):
        self.asked += 1
        if self.real:
            self.real.lock(region)
        if self.asked > self.limit:
            self._refuse(region)
        self.locked.add(region.data_ptr())

    def unlock(self, region):
        if region.data_ptr() not in self.locked:
            raise locking.LockError("not locked")
        self.locked.remove(region.data_ptr())
        if self.real:
            self.real.unlock(region)

    def map(self, region):
        assert region.data_ptr() in self.locked
        return self.real.map(region) if self.real else region

    def _refuse(self, region):
        if not self.real:
            raise locking.LockError("over the limit")
        try:
            self.real.lock(region)
        finally:
            self.real.unlock(region)


@pytest.mark.parametrize(("limit", "eager"), [(0, False), (0, True), (9, False), (99, False)])
def test_when_locking_fails_there_is_one_warning_and_the_same_output(
    limit, eager, moe, device, caplog, monkeypatch
):
    lockers = []
    monkeypatch.setattr(store, "locker_for", lambda on: lockers.append(Limited(on, limit)) or lockers[-1])
    monkeypatch.setattr(host_memory, "_SPARED_BYTES", 1)
    with open_engine(moe.path, device=device, cpu_offload_gb=ALL, enforce_eager=eager, **SMALL) as llm:
        assert_matches(moe.model, generate(llm, PROMPTS, scored(5)))
        (locker,), has_failed = lockers, limit < 99
        assert len(locker.locked) == (max(limit - 1, 0) if has_failed else locker.asked)
    assert not locker.locked
    warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert ["could not be locked" in each for each in warnings] == [True] * has_failed
    assert (GRAPHS[device] in llm.plan.features) != has_failed
    assert locker.asked == limit + 1 or not has_failed


def test_a_packed_embedding_is_looked_up_on_the_host_when_the_device_cannot(device, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "locker_for", lambda on: Limited(on, 0))
    sample = gguf_sample(tmp_path, ("Q4_0", "Q8_0"))
    with open_engine(sample.model, device=device, cpu_offload_gb=ALL, **SMALL) as llm:
        assert_matches(load_reference(sample.reference), generate(llm, PROMPTS, scored(5)))
    assert "embedding" in llm.plan.host_weights.host_bytes


@pytest.mark.parametrize("is_locked", [False, True])
def test_ctrl_c_while_locking_leaves_nothing_locked(is_locked, moe, device, monkeypatch):
    class Interrupted(Limited):
        def lock(self, region):
            is_struck = self.asked == 3
            if is_locked or not is_struck:
                super().lock(region)
            if is_struck:
                raise KeyboardInterrupt

    lockers = []
    monkeypatch.setattr(store, "locker_for", lambda on: lockers.append(Interrupted(on, 99)) or lockers[-1])
    with pytest.raises(KeyboardInterrupt):
        open_engine(moe.path, device=device, cpu_offload_gb=ALL, **SMALL)
    assert not lockers[0].locked


def test_a_cpu_never_asks_for_it(deep, caplog, monkeypatch):
    monkeypatch.setattr(locking, "CudaLocker", lambda device: pytest.fail("locking was tried"))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: pytest.fail("locking was tried"))
    with open_engine(deep.path, cpu_offload_gb=ALL, **SMALL) as llm:
        generate(llm, PROMPTS, scored(2))
    assert not llm.plan.fallbacks and "lock" not in caplog.text


def test_without_the_bindings_the_reason_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    memory = host_memory.HostMemory(locking.CudaLocker(torch.device("cuda", 0)))
    memory.allocate({"weight": torch.empty(5)})
    assert "pip install cuda-bindings" in memory.setback.reason
