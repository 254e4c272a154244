"""Workers' processes."""

import os
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import psutil

from engine.parallel.launch import NUMBA_IMPORTS
from engine.parallel.nursery import Nursery


@contextmanager
def shared_nursery():
    """One that outlasts the engines that use it."""
    with closing(Nursery(os.path.realpath("."), NUMBA_IMPORTS)) as nursery:
        yield SimpleNamespace(start=nursery.start, close=lambda: None)


def workers_of(front_pid):
    """Oldest first, which at the first start of one replica is the order of their ranks."""
    with suppress(psutil.Error):
        nurseries = [
            each for each in psutil.Process(front_pid).children() if "engine.parallel" in each.cmdline()
        ]
        workers = [child for each in nurseries for child in each.children()]
        return sorted(
            (each for each in workers if each.status() != psutil.STATUS_ZOMBIE), key=lambda each: each.pid
        )
    return []


def ranks_of(llm, replica=0):
    return [psutil.Process(each.pid) for each in llm._front.loop.replicas[replica].worker.processes]


def hosts_listened_on(processes):
    sockets = [each for process in processes for each in process.net_connections("inet")]
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def layout(device="cpu", tp=1, pp=1, dp=1):
    """As options. On a GPU, all the ranks share the first card."""
    sizes = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp, "data_parallel_size": dp}
    return sizes | {"device": device if device == "cpu" else "cuda:" + ",".join("0" * (tp * pp * dp))}
