"""Tells `multitrans dev` which modules the program imports, so that it can watch them."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


def report_imports(list_path: str) -> None:
    """Appends each module's file to the list, now and as it is imported, even if that fails."""
    seen: set[str] = set()

    def report(file: object) -> None:
        if not isinstance(file, str) or file in seen or file.startswith("<"):
            return
        seen.add(file)
        # Installed packages are many, and nobody edits them.
        if file.startswith(_STANDARD_LIBRARY) or "-packages" + os.sep in file:
            return
        with contextlib.suppress(OSError), open(list_path, "ab", buffering=0) as listing:
            listing.write(os.fsencode(os.path.abspath(file)) + b"\0")

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            report(getattr(arguments[0], "co_filename", None))
        elif event in ("compile", "import"):  # only the import of an extension names a file
            report(arguments[1])

    for module in list(sys.modules.values()):
        # This does not wake a module that loads lazily.
        with contextlib.suppress(AttributeError):
            report(object.__getattribute__(module, "__dict__").get("__file__"))
    sys.addaudithook(on_event)
