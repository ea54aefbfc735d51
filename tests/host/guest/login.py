"""The host's session rules, with the package's PAM service and without it."""

import os
from pathlib import Path

from product import UNIT_CGROUP, call, serve
from system import append, expect, expect_equal, run, uid_of, undo, write

# The TPs whose processes belong to one user for good.
TPS = ("stdio", "standard", "per-user")


def expect_as_after_a_login(preload: bool = False) -> None:
    write("/etc/security/limits.d/check.conf", "janet hard nproc 40\njanet - nofile 333\n")
    write("/etc/default/locale", "LANG=de_DE.UTF-8\n")
    login_defs = Path("/etc/login.defs").read_text()
    write("/etc/login.defs", login_defs.replace("UMASK\t\t022", "UMASK 077"))
    run("keyctl", "add", "user", "token", "janet's own", "@u", by="janet")
    expect("pam_systemd" in Path("/etc/pam.d/common-session").read_text(), "no pam_systemd")
    serve(preload=preload)
    answers = {
        "ulimit -H -p": "40",
        "ulimit -n": "333",
        "echo $LANG; locale decimal_point": "de_DE.UTF-8\n,",
        "umask": "0077",
        "cat /proc/self/loginuid": str(uid_of("janet")),
        "keyctl print %user:token": "janet's own",
    }
    for tp in TPS:
        for script, answer in answers.items():
            expect_equal(call(tp, "janet", script), answer, f"{tp}: {script}")
        expect(call(tp, "omar", "ulimit -n") != "333", f"{tp}: omar has janet's limit")
        cgroup = call(tp, "janet", "cat /proc/self/cgroup")
        expect(cgroup.startswith(f"0::{UNIT_CGROUP}/"), f"{tp} has left the unit, for {cgroup}")
        expect_equal(run("loginctl", "list-sessions", "--no-legend"), "", "logind's sessions")


def check_the_packages_rules() -> None:
    expect_as_after_a_login()


def check_the_default_rules() -> None:
    os.rename("/etc/pam.d/multitrans", "/root/multitrans.pam")
    undo.callback(os.rename, "/root/multitrans.pam", "/etc/pam.d/multitrans")
    expect_as_after_a_login()


def check_a_home_is_made_on_first_use() -> None:
    # `pam-auth-update --enable mkhomedir` adds this line.
    append("/etc/pam.d/common-session", "session optional pam_mkhomedir.so")
    serve()
    for tp in TPS:
        user = f"new-{tp}"
        run("useradd", "--no-create-home", user)
        undo.callback(run, "userdel", "--force", "--remove", user)
        expect_equal(call(tp, user, "pwd; ls .profile"), f"/home/{user}\n.profile", f"{tp}'s home")
        expect_equal(os.stat(f"/home/{user}").st_uid, uid_of(user), "the home's owner")
