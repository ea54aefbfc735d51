"""The installed package, and the TPs that the checks call."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from system import SHARE, output_of, run, start, unit_property, write

MAIN_FILE = "/etc/multitrans/multitrans.toml"
UNITS = ("multitrans.socket", "multitrans.service")
UNIT_CGROUP = "/system.slice/multitrans.service"
# Each of these TPs runs its request with sh. The last three are named after their schedule types.
TPS = ("stdio", "standard", "per-user", "multi-trans")
TRY_LATER = 89


def install(package: str, *options: str) -> None:
    run("dpkg", "--install", *options, str(SHARE / package))


def purge() -> None:
    run("dpkg", "--purge", "multitrans")
    shutil.rmtree("/var/lib/multitrans", ignore_errors=True)


def profile(tp: str, settings: str = "", preload: bool = False) -> None:
    """Writes the profile of one of TPS, with further settings."""
    if tp == "stdio":
        program = 'io = "stdio"\nprogram = ["sh", "-c", "exec sh 2>&1"]'
    else:
        program = f'schedule = "{tp}"\nprogram = ["/usr/local/bin/sh-tp"]'
        program += f"\npreload = {str(preload).lower()}"
    if preload or tp == "multi-trans":
        program += '\ngeneric_id = "_multitrans"'
    text = f'name = "{tp}"\n{program}\nallow_users = ["*"]\n{settings}\n'
    write(f"/etc/multitrans/profiles/{tp}.toml", text)


def serve(main_file: str = "", each_profile: str = "", preload: bool = False) -> None:
    """Starts a fresh scheduler with all of TPS."""
    # The default time-out is too short for an emulated directory server on a busy machine.
    write(MAIN_FILE, f'directory_timeout = "60s"\n{main_file}\n')
    for tp in TPS:
        profile(tp, each_profile, preload)
    run("systemctl", "restart", *UNITS)


def is_installed() -> bool:
    return Path("/usr/bin/multitrans").exists()


def stop() -> None:
    if is_installed():
        run("systemctl", "stop", *UNITS)
        run("systemctl", "reset-failed")


def scheduler_pid() -> int:
    return int(unit_property("MainPID"))


def start_call(tp: str, user: str, request: str) -> subprocess.Popen[str]:
    return start("multitrans", "call", tp, "--data", request, by=user)


def call(tp: str, user: str, request: str) -> str:
    return output_of(start_call(tp, user, request))


def put(tp: str, user: str, request: str, *options: str) -> int:
    return int(run("multitrans", "queue", "put", tp, "--data", request, *options, by=user))


def reply_to(request: int, user: str) -> str:
    return run("multitrans", "queue", "wait", str(request), by=user)


def query(*command: str) -> Any:
    return json.loads(run("multitrans", *command, "--json"))


def requests() -> dict[int, Any]:
    return {request["id"]: request for request in query("queue", "list")}
