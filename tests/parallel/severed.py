"""Links that fail as those between some boards' cards do. Only workers' processes are changed."""

import sys

import torch.distributed as dist

from engine.plugin import PluginInfo, hookimpl


def spin(*args, **kwargs):
    while True:
        pass


def drop_large(x, group):
    x[1000:] = 0


def run_out(*args, **kwargs):
    raise dist.DistBackendError("NCCL error: unhandled system error\nLast error:\nNo space left in /dev/shm")


@hookimpl
def engine_plugin_info():
    return PluginInfo(api_version=1)


@hookimpl
def engine_check_plan(plan):
    """The sizes choose the fault."""
    if sys.argv[0].endswith("parallel/__main__.py"):
        faults = {(1, 2): ("recv", spin), (2, 1): ("all_reduce", drop_large), (3, 1): ("new_group", run_out)}
        setattr(dist, *faults[plan.parallelism.tensor, plan.parallelism.pipeline])
