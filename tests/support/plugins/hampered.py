"""The second rank of a stage cannot lock memory."""

import sys

from engine.plugin import PluginInfo, hookimpl
from engine_offload import store
from engine_offload.locking import LockError


class Refusing:
    def lock(self, region):
        raise LockError("planted")


@hookimpl
def engine_plugin_info():
    return PluginInfo(api_version=1)


@hookimpl
def engine_check_plan(plan):
    """It is the last hook before the store opens. Only a worker's process is changed."""
    if plan.rank.part == 1 and sys.argv[0].endswith("parallel/__main__.py"):
        store.locker_for = lambda device: Refusing()
