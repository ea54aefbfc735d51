//! A host whose clock is wrong when the scheduler starts, and is then corrected.

use std::time::SystemTime;

use super::*;

fn faketime() -> PathBuf {
    let architectures = std::fs::read_dir("/usr/lib").unwrap().flatten();
    let mut libraries = architectures.map(|it| it.path().join("faketime/libfaketimeMT.so.1"));
    let library = libraries.find(|library| library.exists());
    library.expect("libfaketime is missing; `make test` installs it")
}

#[test]
#[cfg_attr(not(root), ignore = "needs root")]
fn keys_replies_and_dates_are_right_after_the_correction() {
    for error in ["+3d", "-3d"] {
        let host = Host::create();
        host.script_profile("ECHO", "cat", "");
        let put_once = |key: &str| {
            let put = queue_of(&host, ALICE)
                .put_once("ECHO", key, key.as_bytes())
                .unwrap();
            assert_eq!(reply(&host, put.id).unwrap(), key);
            put
        };
        let scheduler = host.serve();
        put_once("before");
        scheduler.stop();

        let mut command = host.serve_command();
        command
            .env("LD_PRELOAD", faketime())
            .env(
                "FAKETIME_TIMESTAMP_FILE",
                host.write("shared/offset", error),
            )
            .envs([
                ("FAKETIME_NO_CACHE", "1"),
                ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
            ]);
        let scheduler = Scheduler::start(&mut command, &host.socket(), &host.path("scheduler.log"));
        let distance = |id| {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as u64;
            std::time::Duration::from_millis(info(&host, id).submitted_ms.abs_diff(now))
        };
        let during = put_once("during").id;
        assert!(distance(during).as_secs() > 86_400);
        let offset = host.path("shared/offset");
        std::fs::rename(host.write("shared/corrected", "+0"), offset).unwrap();
        for id in [put_once("after").id, during] {
            assert!(distance(id) < 5 * TEST_TIMEOUT, "{error}");
        }
        scheduler.stop();

        let _scheduler = host.serve();
        for key in ["before", "during", "after"] {
            assert!(put_once(key).repeated, "{error} {key}");
        }
    }
}
