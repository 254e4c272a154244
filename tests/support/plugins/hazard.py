"""Makes a worker slow, or brings it down: on orders left in a folder, or at a poisonous prompt.

| File | Effect |
|---|---|
| `hold` | Loading waits while it is there |
| `refuse` | Loading fails |
| `pace` | Each step takes that many seconds more |
| `weigh` | The next step leaves `weight`, the bytes that the worker holds on the GPU |
| `once` | The next step does what it says: `raise`, `hang` or `stray`, an illegal access to memory |
"""

import ctypes
import os
import resource
import time
from pathlib import Path

from engine.plugin import Feature, Options, PluginInfo, StepHandler, hookimpl, traits

POISON = [7, 7, 7, 11, 11, 11, 13, 13, 13]


class HazardOptions(Options):
    orders: str
    """The folder."""
    is_poisonable: bool = False
    """Look at each step's tokens, which waits for a GPU."""
    victim: int | None = None
    """The only rank that is affected. Unset, all are."""


def leave_order(folder, name, text=""):
    (draft := Path(folder, f"{name}.draft")).write_text(str(text))
    draft.rename(Path(folder, name))


def _stray(device):
    if device == "cpu":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.string_at(8)
    from tests.support.plugins.stray import write_far_away

    write_far_away(device)


class Steps(StepHandler):
    feature = "hazard"

    def __init__(self, options, device):
        self._orders, self._is_poisonable, self._device = Path(options.orders), options.is_poisonable, device

    def prepare(self, data, rows):
        waiting = os.listdir(self._orders)  # noqa: PTH208
        if "pace" in waiting:
            time.sleep(float((self._orders / "pace").read_text()))
        if "once" in waiting:
            order = (self._orders / "once").read_text()
            (self._orders / "once").unlink()
            if order == "raise":
                raise ZeroDivisionError("planted in a step")
            time.sleep(10**6) if order == "hang" else _stray(self._device)
        if "weigh" in waiting:
            import torch

            (self._orders / "weigh").unlink()
            leave_order(self._orders, "weight", torch.cuda.memory_reserved())
        if self._is_poisonable and str(POISON)[1:-1] in str(rows.read_token_ids().tolist()):
            _stray(self._device)
        return 0

    def rehearse(self, variant, rows):
        pass


@hookimpl
def engine_plugin_info():
    safe = frozenset({traits.GRAPH_SAFE, traits.REPLAY_SAFE, traits.PREFIX_SAFE, *traits.PARALLEL})
    feature = Feature(name="hazard", traits=safe, wanted=lambda settings: True)
    return PluginInfo(api_version=1, options=HazardOptions, provides=(feature,))


@hookimpl
def engine_handle_steps(plan, settings):
    options = settings[HazardOptions]
    if options.victim not in (None, plan.parallelism.number_of(plan.rank)):
        return None
    while Path(options.orders, "hold").exists():
        time.sleep(0.02)
    if Path(options.orders, "refuse").exists():
        raise ZeroDivisionError("planted at start-up")
    return Steps(options, plan.device)
