"""Makes a CPU as strict as a GPU about host memory, and as late about copies.

On a CPU a kernel can read any pointer, and a copy is done as soon as it is asked for. So a weight that was
never brought over, or is used before it arrives or after its slot is given up, would still seem right.
"""

from collections import deque
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from engine_offload import ring, store
from engine_offload.cpu import processor
from engine_offload.link import Link
from tests.support.plugins.inline import plugin

_COPIES = {"copy_", "copy_rows", "to", "_to_copy"}
_GATHERS = {"index", "index_select"}


class HostBytesRead(BaseException):
    """No `except Exception` can hide it."""


def poison(tensor):
    """NaN in every kind of float, and -1 in integers."""
    tensor.view(-1).view(torch.uint8).fill_(255)


class LateLink(Link):
    """A copy spoils its destination when it is sent, and lands only when it is waited for."""

    def __init__(self):
        self.on_the_way = deque()

    def send(self, copies):
        for destination, _ in copies:
            poison(destination)
        return super().send(copies)

    def run(self, launch):
        self.on_the_way.append(launch)
        return lambda: self._land_up_to(launch)

    def _land_up_to(self, launch):
        while any(each is launch for each in self.on_the_way):
            self.on_the_way.popleft()()


class LateHandover:
    """A job spoils its output when it is started, and runs only when it is waited for."""

    def __init__(self):
        self.started = deque()

    def start(self, job):
        assert not self.started, "a job starts while another uses the arena"
        self.started.append(job)
        poison(job.output)
        return self.join

    def join(self):
        while self.started:
            self.started.popleft().run()

    def close(self):
        pass


class _HostBytes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sites = {}

    def watch(self, site):
        for tensor in (
            each for weight in site.weights for each in weight.tensors.values() if site.is_on_host
        ):
            self.sites[tensor.untyped_storage().data_ptr()] = site

    def site_of(self, value):
        return self.sites.get(value.untyped_storage().data_ptr()) if torch.is_tensor(value) else None

    def __torch_dispatch__(self, operation, classes, args=(), kwargs=None):
        result, name = operation(*args, **(kwargs or {})), operation.overloadpacket.__name__
        given = [each for each in tree_leaves((args, kwargs)) if self.site_of(each)]
        if given:
            site, made = self.site_of(given[0]), tree_leaves(args[0] if result is None else result)
            is_view = all(map(self.site_of, made)) and not operation._schema.is_mutable
            is_copy = name in _COPIES and made[0].dtype == given[0].dtype and not self.site_of(made[0])
            # An embedding's rows are meant to be picked where it lies.
            if not (is_view or is_copy or name == "set_" or (site.kind == "embedding" and name in _GATHERS)):
                raise HostBytesRead(f"{operation} reads {site.segments[0].module.name} on the host")
        return result

    def forbid(self, method):
        def checked(tensor, *arguments, **keywords):
            if site := self.site_of(tensor):
                raise HostBytesRead(f"{method.__name__}() exposes {site.segments[0].module.name} on the host")
            return method(tensor, *arguments, **keywords)

        return checked


@contextmanager
def guarded(device="cpu"):
    """Gives the plugins to open an engine with. A GPU needs no help, so there it does nothing."""
    if device != "cpu":
        yield []
        return
    host_bytes, link, handover, release = _HostBytes(), LateLink(), LateHandover(), ring.Ring.release

    def poison_and_release(self, load):
        for destination, _ in load.copies:
            poison(destination)
        release(self, load)

    with pytest.MonkeyPatch.context() as patch, host_bytes:
        patch.setattr(store, "link_to", lambda device: link)
        patch.setattr(processor, "handover_through", lambda *given: handover)
        patch.setattr(ring.Ring, "release", poison_and_release)
        # Numba's kernels are given addresses.
        for name in ("data_ptr", "numpy", "tolist"):
            patch.setattr(torch.Tensor, name, host_bytes.forbid(getattr(torch.Tensor, name)))
        yield [plugin("Guard", engine_wrap_site=lambda site: host_bytes.watch(site))]
    assert not link.on_the_way, "a forward has ended with copies on their way"
    assert not handover.started, "a forward has ended before one of its jobs"
