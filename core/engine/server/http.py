"""The port, and the thread that answers on it."""

import ipaddress
import logging
import resource
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import uvicorn
from fastapi import FastAPI

from engine.errors import OptionError
from engine.server.options import ServerOptions

logger = logging.getLogger(__name__)
_BACKLOG = 4096
# Longer than clients and proxies keep theirs, or they would reuse a connection just as it closes.
_IDLE_SECONDS = 75
_FLUSH_SECONDS = 3


def listen(options: ServerOptions) -> socket.socket:
    try:
        # IPv4 first, which is what clients make of "localhost".
        family, *_, address = min(socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM))
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise OptionError(
            f"Cannot listen on {options.host!r}, port {options.port}: {reason.partition(' (while')[0]}. "
            "Choose another --host or --port."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    warn_if_exposed(listener.getsockname()[0], options)
    return listener


def warn_if_exposed(address: str, options: ServerOptions) -> None:
    if not (ipaddress.ip_address(address).is_loopback or options.api_key):
        logger.warning("Anyone who can reach %s can use this server. Set --api-key.", address)


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def answering(app: FastAPI, listener: socket.socket) -> Iterator[threading.Thread]:
    # Each client takes a descriptor, and the usual limit is 1,024.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_FLUSH_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="engine-http", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        server.should_exit = True
        thread.join(2 * _FLUSH_SECONDS)
