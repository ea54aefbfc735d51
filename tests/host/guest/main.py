"""Runs in the guest as root. A check is a function `check_*` in one of MODULES."""

import shutil
import time
import traceback
from collections.abc import Callable

import caps
import login
import nfs
import power
import preload
import product
import report
import sssd
import units
import upgrade
from system import SHARE, expect, journal, run, undo

# The power cut ends the first boot, so it comes last.
MODULES = (upgrade, units, caps, login, preload, sssd, nfs, power)

Check = Callable[[], None]


def select(modules: tuple[object, ...], prefixes: list[str]) -> dict[str, Check]:
    checks = {
        f"{function.__module__}.{name.removeprefix('check_')}": function
        for module in modules
        for name, function in vars(module).items()
        if name.startswith("check_")
    }
    for prefix in prefixes:
        known = any(name.startswith(prefix) for name in checks)
        expect(known, f"no check's name starts with {prefix}. The checks are: {' '.join(checks)}")
    wanted = tuple(prefixes or [""])
    return {name: check for name, check in checks.items() if name.startswith(wanted)}


def set_up() -> None:
    for user in ("janet", "omar"):
        run("useradd", "--create-home", user)
    shutil.copy(SHARE / "sh-tp", "/usr/local/bin")


def run_check(name: str, check: Check) -> None:
    report.send("start", name)
    began = time.time()
    try:
        with undo:
            check()
    except Exception:
        report.send("fail", f"{time.time() - began:.0f} s")
        report.send("text", traceback.format_exc())
        report.send("text", "\n".join(journal(began).splitlines()[-40:]))
    else:
        report.send("pass", f"{time.time() - began:.0f} s")


def main() -> None:
    if power.ACKNOWLEDGED.exists():
        for name, check in select((power,), []).items():
            run_check(name, check)
        return
    checks = select(MODULES, (SHARE / "checks").read_text().split())
    set_up()
    for name, check in checks.items():
        report.send("start", f"the preparation for {name}")
        if check.__module__ != "upgrade" and not product.is_installed():
            product.install("new.deb")
        product.stop()
        run_check(name, check)


if __name__ == "__main__":
    try:
        main()
    except Exception:
        report.send("fail", "no further check can run")
        report.send("text", traceback.format_exc())
    report.send("finished")
