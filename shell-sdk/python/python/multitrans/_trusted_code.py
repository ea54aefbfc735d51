"""Ends a template that can become root, if it would import code that others can change."""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Iterable, Sequence
from importlib.machinery import PathFinder

from . import _native
from ._errors import StartFailed

_checked: set[str] = set()


def _check(paths: Iterable[object]) -> None:
    new = {os.path.abspath(path) for path in paths if isinstance(path, str)} - _checked
    _native.require_root_only(sorted(new))
    _checked.update(new)


def _check_files(*files: object) -> None:
    """A module may name a file that does not exist, such as `<stdin>`."""
    _check(file for file in files if isinstance(file, str) and os.path.isfile(file))


class _PathChecker:
    """Sees each import first, and finds nothing itself."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> None:
        _check(sys.path if path is None else path)
        if spec := PathFinder.find_spec(name, path):
            _check_files(spec.origin, spec.cached)


_checker = _PathChecker()


def watch_imports() -> None:
    """The package's .pth file calls this, before the program's first line."""
    if _native.can_become_root() and _checker not in sys.meta_path:
        sys.meta_path.insert(0, _checker)


def require_watched_imports() -> None:
    if _native.can_become_root() and _checker not in sys.meta_path:
        raise StartFailed(
            "with `preload`, Python must run multitrans-preload.pth before the program's first "
            "line; install the SDK in a virtual environment, not with `pip --target`, and don't "
            "use -S"
        )


def end_start_up() -> None:
    """Checks the modules that were loaded in other ways, and where shells would find more."""
    if _checker in sys.meta_path:
        sys.meta_path.remove(_checker)
        _check(sys.path)
        for module in list(sys.modules.values()):
            # An ordinary lookup would load a lazy module.
            if issubclass(type(module), types.ModuleType):
                names = object.__getattribute__(module, "__dict__")
                _check_files(names.get("__file__"), names.get("__cached__"))
        _checked.clear()
