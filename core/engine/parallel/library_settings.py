"""The environment variables with which a rank sets up NCCL and gloo."""

import shutil
from collections.abc import Mapping
from contextlib import suppress

import psutil

from engine.errors import WorkerError

_LOOPBACK = "127.0.0.1"
_DEFAULTS = {
    # A watchdog that rethrows a GPU's fault aborts the rank, perhaps before it has reported the cause.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # NCCL's own monitor listens on a fixed port, and the front already watches every rank.
    "NCCL_RAS_ENABLE": "0",
    # Registering a graph's buffers for direct access faults if they lie in torch's expandable segments.
    "NCCL_GRAPH_REGISTER": "0",
}
# Each connection takes about 10 MB, and a container has 64 in all unless it is given more.
_AMPLE_SHARED_BYTES = 2**30


def choose_settings(given: Mapping[str, str], host: str | None) -> dict[str, str]:
    """What to lay over the `given` variables. `host` is this node's address, if there may be others."""
    interface = _find_interface(host or _LOOPBACK)
    network = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    defaults = _DEFAULTS | network
    with suppress(OSError):
        # Cards without peer access talk through the host. With some drivers, only files there work for that.
        if shutil.disk_usage("/dev/shm").free >= _AMPLE_SHARED_BYTES:
            defaults["NCCL_CUMEM_HOST_ENABLE"] = "0"
    settings = {name: value for name, value in defaults.items() if name not in given}
    # A cluster's operator may know of a faster network. One machine uses none, not even a plugin's.
    return settings if host else settings | network | {"NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}


def _find_interface(host: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == host for each in addresses):
            return name
    raise WorkerError(f"No network interface has the address {host}, by which ranks would reach each other.")
