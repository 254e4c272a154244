"""Messages between the front and a worker's process: pickles, each after its length."""

import os
import pickle
import select
import socket
import struct
import time
import weakref
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from io import BufferedReader
from itertools import islice
from typing import Any

_LENGTH = struct.Struct("<Q")
_READ_BYTES, _MOST_PIECES = 1 << 16, 32


def encode(message: object) -> list[bytes]:
    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return [_LENGTH.pack(len(content)), content]


def read_message(stream: BufferedReader) -> Any:
    """The worker's end, which waits."""
    if len(header := stream.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(header)
        if len(content := stream.read(length)) == length:
            return pickle.loads(content)
    raise EOFError


class Channel:
    """The front's end. It never waits, so a rank that is busy or frozen holds up no other."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.connection, self.messages = connection, deque[Any]()
        self.outbox: deque[bytes | memoryview] = deque()
        self._unread = bytearray()
        self.has_ended = False
        self.is_torn = False
        """An exception from a signal's handler came between moving bytes and noting it."""
        self.active_at = 0.0
        _live_channels.add(self)

    def flush(self) -> None:
        """Send as much of the outbox as the socket takes."""
        was_torn, self.is_torn, outbox = self.is_torn, True, self.outbox
        try:
            count = self.connection.sendmsg(islice(outbox, _MOST_PIECES))
        except BlockingIOError:
            count = 0
        except OSError:
            # Reading notices the end, after any last words.
            count = sum(map(len, outbox))
        while outbox and count >= len(outbox[0]):
            count -= len(outbox.popleft())
        if count:
            outbox[0] = memoryview(outbox[0])[count:]
        self.is_torn = was_torn

    def read(self) -> None:
        was_torn, self.is_torn, unread = self.is_torn, True, self._unread
        try:
            with suppress(BlockingIOError):
                unread += (received := self.connection.recv(_READ_BYTES))
                self.has_ended = not received
        except OSError:
            self.has_ended = True
        while len(unread) >= _LENGTH.size:
            if len(unread) < (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
                break
            self.messages.append(pickle.loads(unread[_LENGTH.size : end]))
            del unread[:end]
        self.is_torn = was_torn

    def close(self) -> None:
        self.has_ended = True
        self.connection.close()


def exchange(channels: Iterable[Channel], seconds: float) -> None:
    """Wait at most so long until any of them can be read or written, and do that."""
    poller = select.poll()
    by_descriptor = {each.connection.fileno(): each for each in channels if not each.has_ended}
    for descriptor, channel in by_descriptor.items():
        poller.register(descriptor, select.POLLIN | (select.POLLOUT if channel.outbox else 0))
    for descriptor, events in poller.poll(1000 * seconds):
        channel = by_descriptor[descriptor]
        channel.active_at = time.monotonic()
        if events & select.POLLOUT:
            channel.flush()
        if events & ~select.POLLOUT:
            channel.read()


def _close_all() -> None:
    for channel in _live_channels:
        channel.close()


# A forked child must not talk to its parent's workers.
_live_channels: weakref.WeakSet[Channel] = weakref.WeakSet()
os.register_at_fork(after_in_child=_close_all)
