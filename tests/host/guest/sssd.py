"""Accounts in LDAP, through SSSD, with Debian's stock nsswitch.conf and PAM rules."""

import json
import os
import shutil
from pathlib import Path

from product import TPS, TRY_LATER, call, put, reply_to, requests, serve, start_call
from system import attempt, expect, expect_equal, expect_status, finish, run, undo, wait_for, write

SLAPD_CONF = """
include /etc/ldap/schema/core.schema
include /etc/ldap/schema/cosine.schema
include /etc/ldap/schema/nis.schema
moduleload back_mdb
database mdb
suffix dc=test
directory /run/check-ldap
"""

ENTRIES = """\
dn: dc=test
objectClass: domain
dc: test

dn: uid=lisa,dc=test
objectClass: account
objectClass: posixAccount
uid: lisa
cn: Lisa
uidNumber: 20001
gidNumber: 20001
homeDirectory: /home/lisa

dn: cn=lisa,dc=test
objectClass: posixGroup
cn: lisa
gidNumber: 20001

dn: cn=interns,dc=test
objectClass: posixGroup
cn: interns
gidNumber: 20100
memberUid: lisa
memberUid: omar
"""

# Without its memory cache, SSSD's accounts vanish as soon as it stops, and not minutes later.
SSSD_CONF = """
[sssd]
domains = test
services = nss, pam
[nss]
memcache_timeout = 0
[domain/test]
id_provider = ldap
ldap_uri = ldap://127.0.0.1
ldap_search_base = dc=test
ldap_rfc2307_fallback_to_local_users = true
"""

BARRED = """
name = "stdio"
group = "interns"
active = false
program = ["false"]
allow_users = ["*"]
"""
INACTIVE = 88


def start_directory() -> None:
    os.mkdir("/run/check-ldap")
    undo.callback(shutil.rmtree, "/run/check-ldap")
    write("/run/slapd.conf", SLAPD_CONF)
    write("/run/entries.ldif", ENTRIES)
    run("slapadd", "-f", "/run/slapd.conf", "-l", "/run/entries.ldif")
    slapd = ("slapd", "-f", "/run/slapd.conf", "-h", "ldap://127.0.0.1")
    run("systemd-run", "--unit=check-slapd", "--service-type=forking", *slapd)
    undo.callback(attempt, "systemctl", "stop", "check-slapd")
    write("/etc/sssd/sssd.conf", SSSD_CONF, 0o600)
    undo.callback(run, "systemctl", "stop", "sssd")
    start_sssd()
    Path("/home/lisa").mkdir(exist_ok=True)
    os.chown("/home/lisa", 20001, 20001)


def start_sssd() -> None:
    run("systemctl", "start", "sssd")
    wait_for("lisa's account", lambda: attempt("getent", "passwd", "lisa").returncode == 0)


def check_accounts_and_groups() -> None:
    start_directory()
    serve()
    for state in ("running", "stopped, so that SSSD answers from its cache"):
        for tp in TPS:
            what = f"{tp}, with slapd {state}"
            expect_equal(call(tp, "lisa", "id -u; id -G"), "20001\n20001 20100", what)
            reply = run("multitrans", "call", tp, "--user", "lisa", "--data", "id -un")
            expect_equal(reply, "lisa", f"{what}, on her behalf")
        attempt("systemctl", "stop", "check-slapd")
        run("multitrans", "flush")


def wait_for_a_put_off_delivery(request: int) -> None:
    def refusals() -> int:
        options = ("--json", "--kind", "refusal", "--tp", requests()[request]["tp"])
        entries = json.loads(run("multitrans", "audit", *options))
        return sum(entry["count"] for entry in entries if entry["origin"] == "queue")

    before = refusals()

    def is_put_off() -> bool:
        now = requests()[request]
        expect(not now["ended"], f"the outage ended {now}")
        return refusals() > before and "directory" in (now["error"] or "")

    wait_for("a delivery to be put off", is_put_off)


def check_an_outage_ends_no_request_and_lifts_no_bar() -> None:
    start_directory()
    write("/etc/multitrans/profiles/barred.toml", BARRED)
    serve()
    expect_status(finish(start_call("stdio", "omar", "true")), INACTIVE)
    run("multitrans", "class", "drain", "default", "--wait")
    waiting = [put(tp, "lisa", "id -G") for tp in ("per-user", "multi-trans")]

    run("systemctl", "stop", "sssd")
    expect_status(attempt("getent", "passwd", "lisa"), 2)
    as_lisa = ("setpriv", "--reuid=20001", "--regid=20001", "--clear-groups")
    # The second scheduler starts during the outage, and so has never seen an answer.
    for change in (
        ("multitrans", "class", "resume", "default"),
        ("systemctl", "restart", "multitrans"),
    ):
        attempt("multitrans", "flush")
        run(*change)
        for tp in TPS:
            command = ("multitrans", "call", tp, "--data", "true")
            expect_status(attempt(*as_lisa, *command), TRY_LATER)
            expect_status(attempt(*command, "--user", "lisa"), TRY_LATER)
        omars = finish(start_call("stdio", "omar", "true"))
        expect(omars.returncode in (TRY_LATER, INACTIVE), f"omar is barred, and got {omars}")
        for request in waiting:
            wait_for_a_put_off_delivery(request)

    start_sssd()
    for request in waiting:
        expect_equal(reply_to(request, "lisa"), "20001 20100", "the reply after the outage")
        expect_equal(requests()[request]["failures"], 0, "failures counted")
    wait_for(
        "omar's bar", lambda: finish(start_call("stdio", "omar", "true")).returncode == INACTIVE
    )
