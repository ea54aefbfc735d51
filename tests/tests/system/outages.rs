//! Outages of a real LDAP directory, with the nsswitch.conf that the packages leave.

use multitrans_queue_client::QueueAdmin;
use multitrans_queue_protocol::RequestState;
use multitrans_sdk::queue::Queue;
use multitrans_sdk::{Allocate, ErrorKind};
use multitrans_tests::ldap::{LISA, Ldap, LdapClient, PORTAL};
use multitrans_tests::*;

#[derive(Clone, Copy, PartialEq)]
enum Outage {
    ClientStopped,
    /// The client starts without its cache, as after a reboot.
    ServerStopped,
    ServerStalled,
}

const BAR: &str =
    "name = 'BARRED'\ngroup = 'temps'\nactive = false\nprogram = ['false']\nallow_users = ['*']";

fn refusal(host: &Host, user: TestUser, tp: &str) -> ErrorKind {
    user.impersonate(|| host.client().call(tp, b""))
        .unwrap_err()
        .kind()
}

fn can_become(host: &Host, user: TestUser) -> bool {
    let map = host
        .call(ALICE, "PROBE", "read /proc/self/uid_map")
        .succeeds();
    let numbers = Vec::from_iter(
        map.split_whitespace()
            .map(|word| word.parse::<u32>().unwrap()),
    );
    (numbers.chunks(3)).any(|line| (line[0]..line[0] + line[2]).contains(&user.uid))
}

fn nothing_is_lost_or_widened(client: LdapClient, outage: Outage) {
    let host = Host::create();
    let ldap = Ldap::install(&host, client).configure();
    let (mut server, mut daemon) = (Some(ldap.start_server()), Some(ldap.start_client()));
    host.configure("directory_timeout = '3s'");
    host.edit("multitrans.toml", "gateway", "portal");
    host.open_profile("PROBE", "multi-trans", &["probe"], "");
    host.script_profile("BARRED", "true", "");
    host.write("profiles/bar.toml", BAR);
    host.script_profile(
        "JOB",
        "id -u",
        "[queue]\nretry_delay = '10ms'\nmax_retry_delay = '50ms'",
    );
    let mut scheduler = host.serve();
    for user in [LISA, CAROL] {
        assert_eq!(refusal(&host, user, "BARRED"), ErrorKind::Disabled);
    }
    host.call(ALICE, "BARRED", "").succeeds();
    assert!(can_become(&host, LISA) && !can_become(&host, PORTAL));
    host.run(None, &["class", "drain", "default"]).succeeds();
    let job = Queue::at(host.socket())
        .for_user("lisa")
        .put("JOB", b"")
        .unwrap()
        .id;

    daemon.take();
    match outage {
        Outage::ClientStopped => {}
        Outage::ServerStopped => drop(server.take()),
        Outage::ServerStalled => server.as_ref().unwrap().stall(),
    }
    daemon = (outage != Outage::ClientStopped).then(|| ldap.start_client());
    host.run(None, &["flush"]).succeeds();
    host.run(None, &["class", "resume", "default"]).succeeds();
    assert_eq!(refusal(&host, LISA, "PROBE"), ErrorKind::TryLater);
    for is_restarted in [false, true] {
        if is_restarted {
            drop(scheduler);
            scheduler = host.serve();
            assert_eq!(refusal(&host, ALICE, "PROBE"), ErrorKind::TryLater);
        }
        let kind = refusal(&host, CAROL, "BARRED");
        assert!(
            matches!(kind, ErrorKind::TryLater | ErrorKind::Disabled),
            "{kind:?}"
        );
        let inspect = || Queue::at(host.socket()).inspect(job).unwrap().info;
        // The audit trail counts the deliveries that admission has put off.
        let put_off = || {
            let mut lines = host.audit(None, "--tp JOB --kind refusal");
            lines.retain(|line| line.contains(" queue "));
            lines
        };
        let before = put_off();
        wait_until("a delivery to be put off", || {
            let info = inspect();
            assert_ne!(info.state, RequestState::Dead, "{:?}", info.error);
            put_off() != before && info.error.is_some_and(|error| error.contains("directory"))
        });
    }

    drop((daemon, server));
    let _daemons = (ldap.start_server(), ldap.start_client());
    host.run(None, &["flush"]).succeeds();
    let reply = Queue::at(host.socket())
        .for_user("lisa")
        .wait(job, Some(TEST_TIMEOUT));
    assert_eq!(reply.unwrap(), b"25001\n");
    assert!(!can_become(&host, PORTAL));
    drop(scheduler);
}

macro_rules! outage_tests {
    ($($name:ident: $client:ident, $outage:ident;)*) => {$(
        #[test]
        #[cfg_attr(not(root), ignore = "needs root")]
        fn $name() {
            nothing_is_lost_or_widened(LdapClient::$client, Outage::$outage);
        }
    )*};
}

outage_tests! {
    nslcd_is_stopped: Nslcd, ClientStopped;
    slapd_is_stopped_behind_nslcd: Nslcd, ServerStopped;
    slapd_is_stalled_behind_nslcd: Nslcd, ServerStalled;
    sssd_is_stopped: Sssd, ClientStopped;
    slapd_is_stopped_behind_sssd: Sssd, ServerStopped;
    slapd_is_stalled_behind_sssd: Sssd, ServerStalled;
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn sources_that_are_not_installed_or_not_set_up_are_no_outage() {
    let host = Host::create();
    Ldap::install(&host, LdapClient::Sssd);
    let sources = "sss files systemd ldap hesiod absent";
    host.write(
        "etc/nsswitch.conf",
        &format!("passwd: {sources}\ngroup: {sources}\n"),
    );
    host.script_profile("ID", "id -G", "");
    let _scheduler = host.serve();
    assert_eq!(host.call(ALICE, "ID", "").succeeds(), "21001 22000 22001\n");
    host.run(None, &["call", "ID", "--user", "nemo"])
        .fails_with(82);
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn names_match_by_id() {
    let host = Host::create();
    let ldap = Ldap::install(&host, LdapClient::Sssd).configure();
    let _daemons = (ldap.start_server(), ldap.start_client());
    host.script_profile("BARRED", "true", "");
    host.write(
        "profiles/bar.toml",
        &BAR.replace("group = 'temps'", "user = 'Lisa'"),
    );
    host.profile("OWN", "schedule = 'multi-trans'\ngeneric_id = 'generic'\nprogram = ['multitrans', 'tp', 'echo']\nallow_users = ['Lisa']");
    let _scheduler = host.serve();
    assert_mentions!(host.call(LISA, "BARRED", "").fails_with(88), "inactive");
    host.call(ALICE, "BARRED", "").succeeds();
    assert_eq!(host.call(LISA, "OWN", "hi").succeeds(), "hi");
    host.call(ALICE, "OWN", "").fails_with(82);
    let stranger = host
        .client()
        .call(Allocate::tp("OWN").for_user("nemo"), b"");
    assert_eq!(stranger.unwrap_err().kind(), ErrorKind::NotAllowed);
}
