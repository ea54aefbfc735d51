//! Good files give the right values.

use std::path::PathBuf;
use std::time::Duration;

use multitrans_profiles::{
    Class, Config, Io, KeepLog, Level, Limits, LogFormat, Profile, Recycle, Schedule, built_in,
};

use crate::{MINIMAL, Site};

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

#[test]
fn absent_keys_take_their_defaults() {
    let site = Site::with_config("# all defaults\n");
    site.write("profiles/tp.toml", MINIMAL);
    assert_eq!(
        site.settings().config,
        Config {
            profile_dir: site.path("profiles"),
            ..Config::default()
        }
    );
    let profile = site.profile();
    assert_eq!(
        profile,
        Profile {
            path: site.path("profiles/tp.toml"),
            name: "TP".into(),
            program: vec!["multitrans".into()],
            ..Profile::default()
        }
    );
    assert!(!profile.allow_everyone && !profile.anonymous && !profile.allow_setuid_programs);
}

#[test]
fn each_main_key_reaches_its_field() {
    let site = Site::with_config(
        r#"
        socket = "run/socket"
        state_dir = "/srv/state/"
        profile_dir = "./tps"
        trusted_users = ["gateway"]
        operators_group = "domain admins"
        ordinary_ids = ["2001-3000", 7, "1000 - 2000", "1500-1600", "4000000000"]
        directory_refresh = "1s"
        directory_timeout = "2S"
        pam_service = "login"
        drain_timeout = "1m 3s"
        usage_retention = "2 days"
        audit_retention = "1h"
        max_sessions_per_user = 1_000
        log_format = "JSON"

        [class.mail]
        min = 1
        max = 4
        response_goal = "50ms"
        queue_limit = 9
        queue_timeout = "5s"
        max_queued_per_user = 3
        max_running_per_user = 2
        shell_idle_timeout = "6s"

        [destination.Mail]
        tp = "mlf"
        "#,
    );
    site.mkdir("tps");
    let config = site.settings().config;
    assert_eq!(config.socket, site.path("run/socket"));
    assert_eq!(config.state_dir, PathBuf::from("/srv/state"));
    assert_eq!(config.profile_dir, site.path("tps"));
    assert_eq!(config.trusted_users, ["gateway"]);
    assert_eq!(config.operators_group.unwrap(), "domain admins");
    assert_eq!(
        config.ordinary_ids,
        [7..=7, 1000..=3000, 4_000_000_000..=4_000_000_000]
    );
    assert_eq!(
        [
            config.directory_refresh,
            config.directory_timeout,
            config.drain_timeout,
            config.usage_retention,
            config.audit_retention
        ],
        [1, 2, 63, 172_800, 3600].map(seconds)
    );
    assert_eq!(config.pam_service.unwrap(), "login");
    assert_eq!(
        (config.max_sessions_per_user, config.log_format),
        (1000, LogFormat::Json)
    );
    assert_eq!(config.classes["default"], Class::default());
    let mail = &config.classes["mail"];
    assert_eq!((mail.min, mail.max, mail.queue_limit), (1, 4, 9));
    assert_eq!(
        (mail.max_queued_per_user, mail.max_running_per_user),
        (Some(3), Some(2))
    );
    assert_eq!(mail.response_goal, Duration::from_millis(50));
    assert_eq!(
        [mail.queue_timeout, mail.shell_idle_timeout],
        [5, 6].map(seconds)
    );
    assert_eq!(config.destinations["MAIL"].tp, "mlf");
}

#[test]
fn each_profile_key_reaches_its_field() {
    let site = Site::with_profile(
        r#"
        name = "Mlf"
        aliases = ["MAIL", "A/B.$1"]
        group = "staff"
        active = false
        schedule = "PER_USER"
        generic_id = "mlf"
        class = "mail"
        program = ["../tp", "--spool", "spool"]
        allow_users = ["backup", "*"]
        allow_groups = ["staff"]
        developers = ["janet"]
        allow_setuid_programs = true
        working_directory = "work"
        umask = "0077"
        account = "dept-7"
        record_conversations = true
        keep_log = "Always"

        [environment]
        LANG = "C.UTF-8"

        [limits]
        start_timeout = "1s"
        conversation_timeout = "2s"
        idle_timeout = "4s"
        contended_idle_timeout = "3s"
        cpu = "5s"
        memory = "512MiB"

        [recycle]
        conversations = 7
        age = "8s"
        size = "2 gb"
        "#,
    );
    site.script("tp", "#!/bin/sh\n");
    #[allow(
        clippy::needless_update,
        reason = "keys that are added later keep their defaults"
    )]
    let expected = Profile {
        path: site.path("profiles/tp.toml"),
        name: "Mlf".into(),
        aliases: vec!["MAIL".into(), "A/B.$1".into()],
        level: Level::Group("staff".into()),
        active: false,
        schedule: Schedule::PerUser,
        generic_id: Some("mlf".into()),
        class: "mail".into(),
        executable: Some(site.path("profiles/../tp")),
        program: ["../tp", "--spool", "spool"].map(String::from).into(),
        allow_everyone: true,
        allow_users: vec!["backup".into()],
        allow_groups: vec!["staff".into()],
        developers: vec!["janet".into()],
        allow_setuid_programs: true,
        environment: [("LANG".into(), "C.UTF-8".into())].into(),
        working_directory: Some(site.path("profiles/work")),
        umask: Some(0o077),
        account: Some("dept-7".into()),
        record_conversations: true,
        keep_log: KeepLog::Always,
        limits: Limits {
            start_timeout: seconds(1),
            conversation_timeout: seconds(2),
            idle_timeout: seconds(4),
            contended_idle_timeout: seconds(3),
            cpu: Some(seconds(5)),
            memory: Some(512 << 20),
            ..Limits::default()
        },
        recycle: Recycle {
            conversations: Some(7),
            age: Some(seconds(8)),
            size: Some(2_000_000_000),
        },
        ..Profile::default()
    };
    let fingerprint = site.profile().fingerprint;
    let expected = Profile {
        fingerprint,
        ..expected
    };
    assert_eq!(site.profile(), expected);

    let other = "io = \"stdio\"\nanonymous = true\ngeneric_id = \"g\"\numask = 0o27\n";
    let profile = Site::with_profile(format!("{MINIMAL}{other}")).profile();
    assert_eq!(
        (profile.io, profile.anonymous, profile.umask),
        (Io::Stdio, true, Some(0o027))
    );
}

#[test]
fn defaults_give_way_to_the_keys_that_bound_them() {
    for (keys, expected) in [
        ("", (256, Some(16), 16)),
        ("min = 40", (256, Some(40), 16)),
        ("min = 300", (300, Some(300), 16)),
        ("max_running_per_user = 100", (256, Some(100), 16)),
        ("max = 256", (256, None, 256)),
        ("max = 4\nmax_running_per_user = 4", (4, Some(4), 4)),
    ] {
        let config = Site::with_config(format!("[class.a]\n{keys}"))
            .settings()
            .config;
        let class = &config.classes["a"];
        assert_eq!(
            (class.max, class.max_running_per_user, class.durable_shells),
            expected,
            "{keys}"
        );
    }
    let profile = Site::with_profile(format!("{MINIMAL}[limits]\nidle_timeout = \"1s\"")).profile();
    assert_eq!(profile.limits.contended_idle_timeout, seconds(1));
}

#[test]
fn pam_can_be_turned_off() {
    for off in ["false", "\"\""] {
        assert_eq!(
            Site::with_config(format!("pam_service = {off}"))
                .settings()
                .config
                .pam_service,
            None
        );
    }
}

#[test]
fn a_relative_script_starts_at_the_profile_or_the_working_directory() {
    let site = Site::with_profile("name = \"TP\"\nprogram = [\"sh\", \"-e\", \"tp.sh\", \"x\"]\n");
    site.write("profiles/tp.sh", "");
    let profile = site.profile();
    assert!(profile.executable.unwrap().ends_with("bin/sh"));
    assert_eq!(
        profile.program,
        [
            "sh",
            "-e",
            site.path("profiles/tp.sh").to_str().unwrap(),
            "x"
        ]
    );

    site.write(
        "profiles/tp.toml",
        "name = \"TP\"\nprogram = [\"sh\", \"up.sh\"]\nworking_directory = \"..\"",
    );
    site.write("up.sh", "");
    assert_eq!(
        PathBuf::from(&site.profile().program[1]),
        site.path("profiles/../up.sh")
    );
}

#[test]
fn built_in_profiles_serve_only_the_schedulers_user() {
    let own = built_in("/s".into(), "/d".into(), Some("john"));
    assert_eq!(
        (own.config.socket, own.config.state_dir),
        ("/s".into(), "/d".into())
    );
    let [echo, whoami] = own.profiles.try_into().unwrap();
    assert_eq!([&echo.name, &whoami.name], ["ECHO", "WHOAMI"]);
    assert_eq!(whoami.program, ["multitrans", "tp", "whoami"]);
    assert_eq!(
        (echo.allow_users, echo.anonymous),
        (vec!["john".into()], false)
    );

    let root = built_in("/s".into(), "/d".into(), None).profiles.remove(0);
    assert_eq!(root.generic_id.unwrap(), "nobody");
    assert!(root.anonymous && root.allow_users.is_empty() && !root.allow_everyone);
}

#[test]
fn a_users_cpu_is_cores_or_a_percentage() {
    for (written, percent) in [("1.5", 150), ("'150%'", 150), ("2", 200), ("'1%'", 1)] {
        let site = Site::with_config(format!("[user.'*']\ncpu = {written}"));
        assert_eq!(site.settings().config.users["*"].cpu_percent, Some(percent));
    }
}
