"""Runs an unchanged WSGI application as a TP that the gateway mounts.

    python -I -m multitrans.wsgi --app-dir /srv/portal portal:app

The application loads once, and then serves each request as the Unix user who sent it.
"""

from __future__ import annotations

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ._conversation import State
from ._errors import NotScheduled
from ._shell import Shell, Transaction, log_exception

if TYPE_CHECKING:
    from _typeshed import OptExcInfo, WriteableBuffer
    from _typeshed.wsgi import WSGIApplication

_INTERFACE = "multitrans/1"
_SMALL_BODY = 256 << 10
_NOT_MOUNTED = "this TP takes whole HTTP requests: mount it in the gateway, and use that path"
_FAILED = "the application raised an exception; see `multitrans logs`"


class _Upload(io.RawIOBase):
    """A body that is still coming. One that is cut short raises, and never looks whole."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction = transaction
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer, /) -> int:
        while not self._rest and self._transaction.state is State.RECEIVE:
            self._rest = memoryview(self._transaction.read1())
        target = memoryview(buffer)
        length = min(len(target), len(self._rest))
        target[:length] = self._rest[:length]
        self._rest = self._rest[length:]
        return length


class _Response:
    def __init__(self, transaction: Transaction, *, head_only: bool) -> None:
        self._transaction = transaction
        self._head_only = head_only
        self._head: bytes | None = None
        self._has_begun = False
        self._remaining: int | None = None
        """How much of the body is still to come, if that is known."""

    def start(
        self, status: str, headers: list[tuple[str, str]], exc_info: OptExcInfo | None = None, /
    ) -> Callable[[bytes], None]:
        error = exc_info[1] if exc_info else None
        if error and self._has_begun:
            raise error
        if not error and self._head is not None:
            raise RuntimeError("start_response was called twice")
        fields, self._remaining = [status], None
        for name, value in headers:
            fields += name, str(value)
            if name.lower() == "content-length":
                self._remaining = int(value)
        head = "\0".join(fields)
        if head.count("\0") >= len(fields):
            raise ValueError("a response header holds a NUL")
        self._head = head.encode("latin-1")
        if self._head_only:
            self._remaining = 0
        return self.write

    def write(self, data: bytes) -> None:
        self._send(data)
        self._transaction.flush()

    def run(self, application: WSGIApplication, environ: dict[str, Any]) -> None:
        body = application(environ, self.start)
        try:
            self._send_body(body)
        finally:
            if hasattr(body, "close"):
                body.close()

    def _send_body(self, body: Iterable[bytes]) -> None:
        # Without a flush, a short response leaves in one piece, together with its end.
        is_ready = isinstance(body, (list, tuple))
        for data in body:
            if data:
                self._send(data)
                if self._remaining == 0:
                    break
                if not is_ready:
                    self._transaction.flush()
        if not self._has_begun:
            self._send(b"")

    def _send(self, data: bytes) -> None:
        if not self._has_begun:
            if self._head is None:
                raise RuntimeError("the application did not call start_response")
            self._has_begun = True
            self._transaction.send(self._head)
        if self._remaining is not None:
            data = data[: self._remaining]
            self._remaining -= len(data)
        self._transaction.send(data)


def _read_request(transaction: Transaction) -> dict[str, Any] | None:
    fields = iter((transaction.receive() or b"").decode("latin-1").split("\0"))
    environ: dict[str, Any] = dict(zip(fields, fields, strict=False))
    # `POST /tp/NAME` sends one record only, so it can't pass its body off as these variables.
    if environ.get("GATEWAY_INTERFACE") != _INTERFACE or transaction.state is not State.RECEIVE:
        return None
    if "HTTP_TRANSFER_ENCODING" in environ or int(environ.get("CONTENT_LENGTH", 0)) > _SMALL_BODY:
        environ["wsgi.input"] = io.BufferedReader(_Upload(transaction))
    else:
        environ["wsgi.input"] = io.BytesIO(transaction.read())
    environ["wsgi.url_scheme"] = environ["REQUEST_SCHEME"]
    environ.setdefault("REMOTE_ADDR", "")
    environ["wsgi.errors"] = sys.stderr
    if user := transaction.user:
        environ["REMOTE_USER"] = os.fsencode(user.name).decode("latin-1")
    else:
        environ.pop("REMOTE_USER", None)
    return environ


def serve(application: WSGIApplication, shell: Shell) -> None:
    """Serves requests until the shell must end. An exception costs only its own request."""
    constants = {
        "wsgi.version": (1, 0),
        "wsgi.multithread": False,
        "wsgi.multiprocess": True,
        "wsgi.run_once": shell.schedule == "standard",
        "wsgi.input_terminated": True,
    }
    for transaction in shell:
        with transaction:
            environ = _read_request(transaction)
            if environ is None:
                transaction.abend(_NOT_MOUNTED)
                continue
            environ.update(constants)
            response = _Response(transaction, head_only=environ["REQUEST_METHOD"] == "HEAD")
            try:
                response.run(application, environ)
            except Exception as error:
                # Its text may hold anything, and an application expects it to stay on the server.
                log_exception(error)
                transaction.abend(_FAILED)
            else:
                transaction.deallocate()


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m multitrans.wsgi",
        description="Serve a WSGI application, each request as the Unix user who sent it.",
    )
    parser.add_argument("application", help="MODULE:NAME, or MODULE:FACTORY()")
    parser.add_argument("--app-dir", metavar="DIR", help="look for MODULE here first")
    parser.add_argument(
        "--preload",
        metavar="MODULE,...",
        action="append",
        help="with `preload = true`, share only these, and load the application as each user",
    )
    arguments = parser.parse_args()
    try:
        shell = Shell()
    except NotScheduled as error:
        parser.error(str(error))
    if arguments.app_dir:
        sys.path.insert(0, os.path.abspath(arguments.app_dir))
    if arguments.preload:
        for module in ",".join(arguments.preload).replace(",", " ").split():
            importlib.import_module(module)
        shell.end_preload()
    name = arguments.application
    name = name if ":" in name else f"{name}:application"
    try:
        found = pkgutil.resolve_name(name.removesuffix("()"))
    except ModuleNotFoundError as error:
        if not name.startswith(f"{error.name}"):
            raise
        parser.error(f"{error}; name its directory with --app-dir")
    serve(found() if name.endswith("()") else found, shell)


if __name__ == "__main__":
    main()
