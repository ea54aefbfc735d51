//! An unchanged Flask application, behind nginx as docs/gateway.md configures it.

use std::os::unix::fs::{FileExt, MetadataExt};

use serde_json::{Value, json};

use super::*;

const MANUAL: &str = include_str!("../../../../docs/gateway.md");
const SITE: &str = "https://localhost/files";

fn start_portal(host: &Host) -> (Daemon, Daemon, Scheduler) {
    prepare(host);
    host.write("bin/portal.py", include_str!("portal.py"));
    let (python, directory) = (host.python(), host.path("bin"));
    host.profile(
        "FILES",
        &format!(
            "schedule = 'multi-trans'\ngeneric_id = 'generic'\nallow_users = ['*']\n\
             program = [{python:?}, '-I', '-m', 'multitrans.wsgi', '--app-dir', {directory:?}, 'portal:app']"
        ),
    );
    let (gateway, scheduler) = start(
        host,
        "[mount.'/files']\ntp = 'FILES'\n[class.default]\nmax = 1",
    );

    issue_certificate(host, "portal", None, "/CN=localhost", "localhost");
    host.write("htpasswd", "alice:{PLAIN}secret\nbob:{PLAIN}secret\n");
    let (_, rest) = MANUAL.split_once("```nginx\n").unwrap();
    let (site, _) = rest.split_once("```").unwrap();
    let here = host.path("").display().to_string();
    let site = site
        .replace("/etc/nginx/", &here)
        .replace("/run/multitrans-gateway/", &here);
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {kind};"));
    host.write(
        "nginx.conf",
        &format!(
            "daemon off; user front; pid pid; error_log stderr notice; events {{}}\n\
             http {{ access_log off; {}\n{site} }}",
            temporary.concat()
        ),
    );
    let mut nginx = tool(host, "/usr/sbin/nginx", "-e stderr -c nginx.conf -p");
    let nginx = Daemon::start(
        nginx.arg(here),
        host.path("nginx.log"),
        "start worker process",
    );
    (nginx, gateway, scheduler)
}

fn login(user: TestUser, arguments: &str) -> String {
    format!("--cacert portal.pem -u {}:secret {arguments}", user.name)
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn flask_serves_each_request_as_its_user_with_any_method_and_body() {
    let host = Host::create();
    let _running = start_portal(&host);
    let ask = |user, options: &str, path: &str| {
        fetch(&host, &login(user, &format!("{options} {SITE}{path}")))
    };

    let methods = ["GET", "POST", "PATCH", "PROPFIND", "DELETE"];
    for (index, (method, user)) in methods.into_iter().zip([ALICE, BOB].repeat(3)).enumerate() {
        let options = format!("-X {method} -d text -H X-Remote-User:carol -H X_Remote_User:carol");
        let seen: Value =
            serde_json::from_str(&ask(user, &options, "/who/%C3%A9/a%20b?c=d").ok()).unwrap();
        let expected = json!({
            "uid": user.uid,
            "user": user.name,
            "served": index + 1,
            "method": method,
            "url": format!("{SITE}/who/é/a%20b?c=d"),
            "rest": "é/a b",
            "body": "text",
            "headers": ["accept", "content-length", "content-type", "host", "user-agent", "x-forwarded-proto"],
        });
        assert_eq!(seen, expected);
    }
    assert_eq!(
        fetch(
            &host,
            &format!("--cacert portal.pem -H X-Remote-User:alice {SITE}/who/a")
        )
        .status,
        401
    );
    ask(ALICE, "-H Sec-Fetch-Site:cross-site", "/who/a").refused(403, "cross-site");
    assert_mentions!(
        ask(ALICE, "-X OPTIONS", "/who/a").head,
        "allow: ",
        "propfind"
    );
    post(&host, ALICE, "FILES", "GATEWAY_INTERFACE\0multitrans/1").refused(502, "abended");

    let text: String = (0..200_000).map(|number| format!("{number} ")).collect();
    for (user, length) in [(ALICE, 0), (BOB, 10), (ALICE, text.len())] {
        host.write("text", &text[..length]);
        for (name, framing) in [("sized", ""), ("chunked", "-H Transfer-Encoding:chunked")] {
            let path = format!("/home/{name}");
            assert_eq!(
                ask(
                    user,
                    &format!("-X PUT --data-binary @text {framing}"),
                    &path
                )
                .status,
                204
            );
            let saved = host.path(&format!("home/{}/{name}", user.name));
            assert_eq!(saved.metadata().unwrap().uid(), user.uid);
            assert!(
                ask(user, "", &path).ok() == text[..length],
                "{name} {length}"
            );
        }
    }
    for user in [ALICE, BOB] {
        assert_eq!(
            ask(user, "-F file=@text", "/form").ok(),
            format!("{} {}", user.uid, text.len())
        );
    }
    let part = ask(ALICE, "-r 1000-1009", "/home/sized");
    assert_eq!((part.status, &*part.body), (206, &text[1000..1010]));
    assert_eq!(ask(BOB, "-r 1000-1009", "/home/sized").status, 416);
    assert_mentions!(
        ask(ALICE, "-I", "/home/sized").head,
        format!("content-length: {}\r", text.len())
    );
    assert_eq!(ask(ALICE, "-H If-None-Match:*", "/home/sized").status, 304);
    // The application answers without reading the body.
    assert_eq!(ask(ALICE, "-T text", "/nowhere").status, 404);

    std::os::unix::fs::symlink(
        host.private_file("shared/bobs", BOB),
        host.path("home/alice/link"),
    )
    .unwrap();
    assert_eq!(ask(ALICE, "", "/home/link").status, 500);

    assert_eq!(ask(BOB, "", "/lines").ok(), "0\n1\n2\n");
    let broken = curl(&host, &login(BOB, &format!("--fail {SITE}/lines?fail"))).output();
    assert!(!broken.unwrap().status.success());
    let failed = ask(BOB, "", "/lines?raise");
    assert!(failed.status == 502 && !format!("{}{}", failed.head, failed.body).contains("hunter2"));
    wait_until("the log", || {
        host.run(None, &["logs", "FILES"])
            .succeeds()
            .contains("hunter2")
    });
    // One warm process has served all of it.
    assert_mentions!(ask(BOB, "", "/who/a").ok(), "\"served\":6,");
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn gigabytes_stream_both_ways_in_little_memory() {
    const LENGTH: u64 = (2 << 30) + 3;
    let host = Host::create();
    let (_nginx, gateway, _scheduler) = start_portal(&host);
    let file = File::create(host.path("home/alice/large")).unwrap();
    file.write_all_at(b"start", 0).unwrap();
    file.write_all_at(b"end", LENGTH - 3).unwrap();

    let transfer = |arguments: &str| {
        let mut command = curl(&host, &login(ALICE, arguments));
        command
            .args(["--max-time", "600"])
            .output()
            .unwrap()
            .succeeds()
    };
    assert_eq!(
        transfer(&format!("-T home/alice/large {SITE}/sum")),
        format!("{LENGTH} d4ea402e")
    );
    let download = format!("-o /dev/null -w %{{size_download}} {SITE}/home/large");
    assert_eq!(transfer(&download), LENGTH.to_string());
    file.write_all_at(b"far", 5 << 30).unwrap();
    assert_eq!(
        transfer(&format!("-r {}- {SITE}/home/large", 5u64 << 30)),
        "far"
    );

    assert!(peak_mebibytes(gateway.child.id()) < 40);
    assert!(peak_mebibytes(host.status().shells[0].pid.unwrap()) < 80);
}
