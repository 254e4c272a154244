"""The actor that starts a stage's workers on a Ray node. It imports no torch, and they end with it."""

import socket

from engine.parallel.nursery import Child, Nursery


class Node:
    def __init__(self, folder: str) -> None:
        self._nursery = Nursery(folder)
        self._children: dict[int, Child] = {}

    def start(self, front: tuple[str, int], token: bytes) -> int:
        with socket.create_connection(front) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection.sendall(token)
            child = self._nursery.start(connection, lambda: True)
        self._children[child.pid] = child
        return child.pid

    def call(self, pid: int, method: str) -> object:
        return getattr(self._children[pid], method)()
