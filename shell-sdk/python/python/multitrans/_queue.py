"""Durable requests: put one now, and get its reply whenever it has run."""

from __future__ import annotations

import os
import threading
from typing import TYPE_CHECKING, NamedTuple

from . import _native

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class Receipt(NamedTuple):
    """The answer to a put."""

    id: int
    repeated: bool
    """The key was known, so `id` is that of the earlier put."""


class Request(NamedTuple):
    """A durable request."""

    id: int
    tp: str
    owner: str
    key: str | None
    state: str
    """One of waiting, held, done, failed, dead and cancelled."""
    failures: int
    error: str | None
    """Why the last attempt failed."""
    data: bytes | None
    """From `take`, the request's data; from `get`, its reply once there is one."""


class _Session(threading.local):
    def __init__(self, socket: str | None) -> None:
        self.queue = _native.Queue(socket)


class Queue:
    """The durable queue. Any thread may use it, and each has a connection of its own.

    Only root and trusted accounts may name a `user` to act for. In a TP it acts as the caller.
    """

    def __init__(self, socket: str | os.PathLike[str] | None = None) -> None:
        self._session = _Session(None if socket is None else os.path.abspath(socket))

    def put(
        self, tp: str, data: ReadableBuffer, *, key: str | None = None, user: str | None = None
    ) -> Receipt:
        """Returns once the request is on disk. With a `key`, putting it again is harmless."""
        return Receipt(*self._session.queue.put(user, tp, key, _native.as_bytes(data)))

    def get(self, id: int, *, user: str | None = None) -> Request:
        """The request as it stands."""
        return Request(*self._session.queue.get(user, id))

    def wait(self, id: int, timeout: float | None = None, *, user: str | None = None) -> bytes:
        """Returns the reply, or raises `RequestFailed` or, after `timeout`, `StillWaiting`."""
        return self._session.queue.wait(user, id, timeout)

    def cancel(self, id: int, *, user: str | None = None) -> None:
        """Withdraws a request that is still waiting."""
        self._session.queue.cancel(user, id)

    def take(self, tp: str, timeout: float | None = None) -> Request | None:
        """Takes a TP's next request, as one of its `consumers`. The same thread must end it."""
        taken = self._session.queue.take(tp, timeout)
        return None if taken is None else Request(*taken)

    def complete(self, id: int, reply: ReadableBuffer = b"") -> None:
        """Ends a taken request with its reply."""
        self._session.queue.complete(id, _native.as_bytes(reply))

    def fail(self, id: int, reason: str) -> None:
        """Counts a failed attempt at a taken request."""
        self._session.queue.fail(id, reason)
