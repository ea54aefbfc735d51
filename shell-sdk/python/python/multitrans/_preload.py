"""What the interpreter needs around the fork of a template's shells."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import random
import sys
import weakref
from collections.abc import Callable

from . import _native, _trusted_code


def _load_django_views() -> None:
    """Django leaves its URLs and views, which are most of a site, until the first request."""
    if "django.core.handlers.wsgi" in sys.modules:
        settings = sys.modules["django.conf"].settings
        if settings.configured and hasattr(settings, "ROOT_URLCONF"):
            _ = sys.modules["django.urls"].get_resolver().reverse_dict


def _keep_temporary_directory(finalizer: weakref.finalize[..., object]) -> None:
    """The first shell to end would otherwise remove it for all."""
    owner, *_ = finalizer.peek() or [None]
    if type(owner).__name__ == "TemporaryDirectory":
        finalizer.detach()


def _renew_multiprocessing_key() -> None:
    if process := sys.modules.get("multiprocessing.process"):
        process.current_process().authkey = os.urandom(32)


class Template:
    """Make it when start-up is over."""

    def __init__(self) -> None:
        _load_django_views()
        _trusted_code.end_start_up()
        # The search below would miss what the program has frozen itself.
        gc.unfreeze()
        gc.collect()
        self._reseeders: list[Callable[[], object]] = [_renew_multiprocessing_key]
        if shutil := sys.modules.get("shutil"):
            # This is how matplotlib removes the cache that it makes for an account without a home.
            atexit.unregister(shutil.rmtree)
        numpy = sys.modules.get("numpy.random")
        for thing in gc.get_objects():
            # `isinstance` would wake lazy proxies, such as Django's.
            kind = type(thing)
            if issubclass(kind, (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)):
                # Each shell would write the buffer again.
                with contextlib.suppress(ValueError):
                    thing.flush()
            elif issubclass(kind, random.Random):
                # Normal deviates come in pairs, and the second is kept for the next draw.
                thing.gauss_next = None
                if thing is not random.seed.__self__:  # type: ignore[attr-defined]
                    self._reseeders.append(thing.seed)
            elif numpy and issubclass(kind, numpy.RandomState):
                thing.set_state(thing.get_state(legacy=False) | {"has_gauss": 0, "gauss": 0.0})
            elif numpy and issubclass(kind, (numpy.BitGenerator, numpy.SeedSequence)):
                self._reseeders.append(thing.__init__)
            elif issubclass(kind, weakref.finalize):
                _keep_temporary_directory(thing)
        # A collection writes to each object that it visits, which would copy every page.
        gc.freeze()

    def fork(self) -> int:
        """Runs once for each shell, in a process that has its identity and environment."""
        environ: dict[bytes, bytes] = os.environ._data  # type: ignore[attr-defined]
        environ.clear()
        environ.update(_native.environment())
        # This comes first, so that the program's own fork handlers can set a seed.
        for reseed in self._reseeders:
            reseed()
        return os.fork()
