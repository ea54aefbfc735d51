"""Shells that are forked from a template, under real cgroups and PAM rules."""

from caps import fits
from login import expect_as_after_a_login
from product import UNIT_CGROUP, call, query, serve
from system import attempt, expect, expect_equal, has_ended, process_status, run, uid_of, wait_for

SCHEDULES = ("standard", "per-user", "multi-trans")


def templates() -> dict[str, int]:
    shells = query("status")["shells"]
    return {shell["tp"]: shell["pid"] for shell in shells if shell["state"] == "template"}


def check_a_forked_shell_starts_as_after_a_login() -> None:
    expect_as_after_a_login(preload=True)
    expect_equal(sorted(templates()), sorted(SCHEDULES), "the TPs that have templates")


def check_a_forked_shell_has_its_own_cgroup_and_limit() -> None:
    serve(each_profile='[limits]\nmemory = "64MiB"', preload=True)
    wait_for("the templates", lambda: len(templates()) == len(SCHEDULES))
    before = templates()
    for tp in SCHEDULES:
        owner = uid_of("_multitrans" if tp == "multi-trans" else "janet")
        cgroup = call(tp, "janet", "cat /proc/self/cgroup")
        expect(cgroup.startswith(f"0::{UNIT_CGROUP}/"), f"{tp} has left the unit, for {cgroup}")
        expect(f"/user-{owner}/shell-" in cgroup, f"{tp} is in {cgroup}")
        expect(not fits(tp, "janet", 40, 40), f"{tp}: two processes took 80 MiB of 64")
        expect(fits(tp, "janet", 40), f"{tp}: 40 MiB of 64 were refused")
    expect_equal(templates(), before, "the templates, after their shells ran out of memory")


def check_a_forked_shell_counts_against_its_users_cap() -> None:
    serve('[user.janet]\nmemory = "64MiB"', preload=True)
    for tp in ("standard", "per-user"):
        expect(not fits(tp, "janet", 40, 40), f"{tp}: janet took 80 MiB of 64")
        expect(fits(tp, "omar", 40, 40), f"{tp}: omar has janet's cap")


def check_no_user_reaches_a_template_or_reads_their_shell() -> None:
    serve(preload=True)
    shell = int(call("per-user", "janet", "echo $PPID"))
    template = templates()["per-user"]
    expect_equal(process_status(shell, "CapPrm"), "0" * 16, "the shell's capabilities")
    for command in (
        f"kill -0 {template}",
        f"cat /proc/{template}/environ",
        f"cat /proc/{shell}/environ",
    ):
        expect(attempt("sh", "-c", command, by="janet").returncode, f"janet could {command}")
    run("systemctl", "kill", "--kill-whom=main", "--signal=KILL", "multitrans.service")
    wait_for("the end of both", lambda: has_ended(shell) and has_ended(template))
