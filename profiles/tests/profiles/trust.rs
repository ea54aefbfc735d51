//! A root scheduler refuses whatever another user could change.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{lchown, symlink};

use multitrans_profiles::{Trust, check_program, check_root_only};
use rustix::fs::{XattrFlags, setxattr};

use crate::{MINIMAL, Site, assert_says};

const STRANGER: u32 = 4242;

/// A site that belongs to root, which only root can make.
fn root_site() -> Option<Site> {
    if !rustix::process::geteuid().is_root() {
        // Written past the test runner's capture, so that it is seen.
        std::io::stderr()
            .write_all(b"SKIPPED: a test of file ownership needs root\n")
            .unwrap();
        return None;
    }
    Some(Site::with_profile(MINIMAL))
}

fn give_away(site: &Site, name: &str) {
    lchown(site.path(name), Some(STRANGER), None).unwrap();
}

#[track_caller]
fn assert_blames(site: &Site, checked: &str, culprit: &str) {
    assert_eq!(
        check_root_only(&site.path(checked)).unwrap_err().path,
        site.path(culprit)
    );
}

#[test]
fn each_part_of_the_configuration_is_checked() {
    for (part, fatal) in [
        ("", true),
        ("multitrans.toml", true),
        ("profiles", true),
        ("profiles/tp.toml", false),
    ] {
        let spoilers: [fn(&Site, &str); 3] = [
            give_away,
            |site, part| site.chmod(part, 0o775),
            |site, part| site.chmod(part, 0o757),
        ];
        for spoil in spoilers {
            let Some(site) = root_site() else { return };
            assert_eq!(site.load(Trust::RootOnly).unwrap().profiles.len(), 1);
            spoil(&site, part);
            assert_eq!(
                site.load(Trust::RootOnly)
                    .map(|settings| settings.profiles)
                    .ok(),
                (!fatal).then(Vec::new)
            );
            let path = site.path(part);
            let path = path.to_str().unwrap().trim_end_matches('/');
            assert_says(
                &site.problems(Trust::RootOnly)[0],
                &format!("error: {path} "),
            );
            assert_eq!(site.settings().profiles.len(), 1);
        }
    }
}

#[test]
fn a_sticky_directory_may_be_passed_but_not_hold_the_profiles() {
    let Some(site) = root_site() else { return };
    site.chmod("profiles", 0o1777);
    assert_eq!(check_root_only(&site.path("profiles/tp.toml")), Ok(()));
    assert_blames(&site, "profiles", "profiles");
    assert!(site.load(Trust::RootOnly).is_err());
    symlink("tp.toml", site.path("profiles/link")).unwrap();
    give_away(&site, "profiles/link");
    assert_blames(&site, "profiles/link", "profiles/link");
}

#[test]
fn links_are_followed_step_by_step() {
    let Some(site) = root_site() else { return };
    site.mkdir("open");
    symlink("../profiles/tp.toml", site.path("open/hop")).unwrap();
    symlink(site.path("open/hop"), site.path("link")).unwrap();
    site.mkdir("open/deep");
    symlink("open/deep", site.path("deep")).unwrap();
    site.write("open/file", "");
    assert_eq!(check_root_only(&site.path("link")), Ok(()));
    assert_eq!(check_root_only(&site.path("deep/../file")), Ok(()));

    site.chmod("open", 0o777);
    assert_blames(&site, "link", "open");
    assert_blames(&site, "open/../multitrans.toml", "open");
    symlink("loop", site.path("loop")).unwrap();
    assert_says(
        check_root_only(&site.path("loop")).unwrap_err(),
        "loop of symbolic links",
    );
}

#[test]
fn an_acl_that_lets_a_user_write_is_refused() {
    let Some(site) = root_site() else { return };
    let path = site.path("multitrans.toml");
    let grant = |rights: u16| {
        // The kernel's format: a version, then tag, rights and id for the owner, one user, the
        // group, the mask and the others.
        let mut acl = 2u32.to_le_bytes().to_vec();
        for (tag, rights) in [(1u16, 6u16), (2, rights), (4, 4), (0x10, rights), (0x20, 4)] {
            acl.extend(
                [
                    &tag.to_le_bytes()[..],
                    &rights.to_le_bytes(),
                    &STRANGER.to_le_bytes(),
                ]
                .concat(),
            );
        }
        setxattr(&path, "system.posix_acl_access", &acl, XattrFlags::empty()).unwrap();
    };
    grant(4);
    assert_eq!(check_root_only(&path), Ok(()));
    grant(6);
    assert_says(check_root_only(&path).unwrap_err(), "ACL");
}

#[test]
fn a_remedy_is_safe_to_paste() {
    let Some(site) = root_site() else { return };
    site.write("a; b", "");
    give_away(&site, "a; b");
    let path = site.path("a; b");
    assert_says(
        check_root_only(&path).unwrap_err(),
        &format!("`chown -h root '{}'`", path.display()),
    );
}

#[test]
fn every_file_that_a_program_runs_is_checked() {
    // The program, with @ for the site, and a file or directory that it relies on.
    let cases = [
        ("@/bin/tp", "bin/tp"),
        ("@/bin/tp", "bin"),
        ("@/via-shebang", "bin/tp"),
        ("@/via-env", "bin/python3.13"),
        ("@/via-env", "first"),
        ("sh @/script", "script"),
        ("sh -eo pipefail @/script -c", "script"),
        ("sh -- @/script", "script"),
        ("@/bin/python3.13 -u -W error -Xcm @/script", "script"),
        ("@/bin/perl -Mlocale -I lib @/script", "script"),
        (
            "@/bin/node --require x --max-old-space-size=9 @/script",
            "script",
        ),
        ("@/bin/php8.2 -d a=b -f @/script", "script"),
        ("env -i -u A B=c /bin/sh @/script", "script"),
        ("env -C @ /bin/sh script", "script"),
        ("env PATH=@/bin tp", "bin/tp"),
    ];
    for (program, relied_on) in cases {
        let Some(site) = root_site() else { return };
        let root = site.0.path().to_str().unwrap();
        site.mkdir("first");
        site.mkdir("bin");
        for binary in ["tp", "python3.13", "perl", "node", "php8.2"] {
            site.script(&format!("bin/{binary}"), "\x7fELF");
        }
        site.script("via-shebang", &format!("#!{root}/bin/tp\n"));
        site.script("via-env", "#!/usr/bin/env -S python3.13 -u\n");
        site.write("script", "");
        let words: Vec<_> = program.split(' ').collect();
        let text =
            format!("name = \"TP\"\nprogram = {words:?}\n[environment]\nPATH = \"@/first:@/bin\"");
        site.write("profiles/tp.toml", text.replace('@', root));
        assert_eq!(site.problems(Trust::RootOnly), [], "{program}");
        let profile = site.profile();

        give_away(&site, relied_on);
        assert_eq!(
            check_program(&profile).expect_err(program).path,
            site.path(relied_on)
        );
        let [problem] = site.problems(Trust::RootOnly).try_into().unwrap();
        assert_says(problem, "tp.toml:2:");
    }
}

#[test]
fn inline_code_and_data_arguments_are_not_taken_for_scripts() {
    let Some(site) = root_site() else { return };
    for binary in ["python3", "perl", "sh2html"] {
        site.script(binary, "\x7fELF");
    }
    for program in [
        "sh -ec id",
        "../python3 -Im server x",
        "../perl -ne print",
        "../sh2html x",
        "cat x",
        "env",
    ] {
        let words: Vec<_> = program.split(' ').collect();
        site.write(
            "profiles/tp.toml",
            format!("name = \"TP\"\nprogram = {words:?}"),
        );
        assert_eq!(site.problems(Trust::RootOnly), [], "{program}");
        assert_eq!(site.profile().program, words);
    }
}

#[test]
fn a_generic_id_may_not_act_for_others() {
    let Some(site) = root_site() else { return };
    fs::write(site.path("multitrans.toml"), "trusted_users = [\"web\"]").unwrap();
    site.write("profiles/tp.toml", format!("{MINIMAL}generic_id = \"web\""));
    assert_says(&site.problems(Trust::RootOnly)[0], "could act for anyone");
}
