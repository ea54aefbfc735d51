use std::fs::{self, File, FileTimes};
use std::os::unix::fs::symlink;

use nix::sys::stat::Mode;
use nix::unistd::{User, geteuid, mkfifo};
use tempfile::TempDir;

use super::*;

struct Disk(TempDir);

impl Disk {
    fn new(users: &[&str]) -> Self {
        let disk = Self(TempDir::new().unwrap());
        users.iter().for_each(|user| disk.make_maildir(user));
        disk
    }

    fn make_maildir(&self, user: &str) {
        for folder in ["tmp", "new", "cur"] {
            fs::create_dir_all(self.path(user).join(folder)).unwrap();
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    fn backdate(&self, name: &str, hours: u64) {
        let time = SystemTime::now() - Duration::from_hours(hours);
        let times = FileTimes::new().set_modified(time).set_accessed(time);
        File::open(self.path(name))
            .unwrap()
            .set_times(times)
            .unwrap();
    }

    fn rename(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
    }

    fn load(&self) -> Spool {
        Spool::load(self.0.path()).unwrap()
    }
}

/// What a request of `user` would see.
fn notes(spool: &mut Spool, user: &str) -> Vec<String> {
    if spool.is_stale(user).unwrap() {
        spool.refresh(user);
    }
    let notes = spool
        .mailbox(user)
        .unwrap()
        .into_iter()
        .flat_map(Mailbox::notes);
    notes
        .map(|note| String::from_utf8_lossy(&note.bytes).into_owned())
        .collect()
}

#[test]
fn notes_keep_their_order_through_moves_and_go_when_deleted() {
    let disk = Disk::new(&["john", "janet"]);
    disk.write("john/new/z", "first");
    disk.backdate("john/new/z", 2);
    disk.write("john/cur/a:2,S", "second");
    disk.backdate("john/cur/a:2,S", 1);
    disk.write("john/tmp/b", "third");
    disk.write("janet/new/a", "hers");
    let mut spool = disk.load();
    assert_eq!(notes(&mut spool, "john"), ["first", "second"]);

    disk.rename("john/tmp/b", "john/new/b");
    disk.rename("john/new/z", "john/cur/z:2,");
    assert_eq!(notes(&mut spool, "john"), ["first", "second", "third"]);
    fs::hard_link(disk.path("john/new/b"), disk.path("john/cur/b:2,")).unwrap();
    assert_eq!(notes(&mut spool, "john"), ["first", "second", "third"]);
    fs::remove_file(disk.path("john/new/b")).unwrap();
    fs::remove_file(disk.path("john/cur/a:2,S")).unwrap();
    assert_eq!(notes(&mut spool, "john"), ["first", "third"]);
    assert_eq!(spool.mailboxes["john"].bytes(), 10);
    assert_eq!(notes(&mut spool, "janet"), ["hers"]);
}

#[test]
fn maildirs_come_are_renamed_and_go() {
    let disk = Disk::new(&[]);
    let mut spool = disk.load();
    fs::create_dir(disk.path("john")).unwrap();
    assert!(notes(&mut spool, "john").is_empty());
    disk.make_maildir("john");
    disk.write("john/new/1", "one");
    assert_eq!(notes(&mut spool, "john"), ["one"]);

    disk.rename("john", "jack");
    spool.refresh_all().unwrap();
    disk.write("jack/new/2", "two");
    assert!(notes(&mut spool, "john").is_empty());
    assert_eq!(notes(&mut spool, "jack"), ["one", "two"]);
    fs::remove_dir_all(disk.path("jack")).unwrap();
    assert!(notes(&mut spool, "jack").is_empty());

    disk.0.close().unwrap();
    assert!(
        spool
            .refresh_all()
            .unwrap_err()
            .to_string()
            .contains("removed")
    );
}

#[test]
fn a_request_refreshes_only_its_callers_mail() {
    let disk = Disk::new(&["john", "janet"]);
    let mut spool = disk.load();
    disk.write("john/new/1", "his");
    disk.write("janet/new/1", "hers");
    assert_eq!(notes(&mut spool, "john"), ["his"]);
    assert_eq!(spool.counts(), (1, 2));
    assert!(spool.has_backlog());
    spool.refresh_all().unwrap();
    assert_eq!(spool.counts(), (2, 2));
}

#[test]
fn nothing_is_missed_when_the_event_queue_overflows() {
    let disk = Disk::new(&["john", "janet"]);
    disk.write("john/new/a", "moved");
    disk.write("janet/new/gone", "deleted");
    let mut spool = disk.load();
    let limit = fs::read_to_string("/proc/sys/fs/inotify/max_queued_events").unwrap();
    for _ in 0..=limit.trim().parse::<usize>().unwrap() / 4 {
        disk.rename("john/new/a", "john/cur/a");
        disk.rename("john/cur/a", "john/new/a");
    }
    disk.make_maildir("jack");
    disk.write("jack/new/1", "late");
    fs::remove_file(disk.path("janet/new/gone")).unwrap();
    while !spool.watcher.overflowed {
        assert!(spool.is_stale("john").unwrap());
        spool.refresh("john");
    }
    assert_eq!(notes(&mut spool, "jack"), ["late"]);
    spool.refresh_all().unwrap();
    assert_eq!(spool.counts(), (2, 3));
    assert!(!spool.is_stale("janet").unwrap());
}

#[test]
fn links_and_fifos_are_left_alone() {
    let disk = Disk::new(&["john", "janet"]);
    disk.write("janet/new/secret", "hers");
    disk.write("john/new/plain", "his");
    symlink("../../janet/new/secret", disk.path("john/new/link")).unwrap();
    mkfifo(&disk.path("john/new/fifo"), Mode::S_IRWXU).unwrap();
    fs::create_dir(disk.path("john/new/directory")).unwrap();
    symlink("janet", disk.path("jack")).unwrap();
    fs::create_dir(disk.path("jill")).unwrap();
    symlink("../janet/new", disk.path("jill/new")).unwrap();
    let mut spool = disk.load();
    assert_eq!(notes(&mut spool, "john"), ["his"]);
    for user in ["jack", "jill"] {
        assert!(
            spool
                .mailbox(user)
                .is_err_and(|error| error.to_string().contains("symbolic link"))
        );
        assert!(spool.deliver("john", user, b"x").is_err());
    }
    assert_eq!(notes(&mut spool, "janet"), ["hers"]);

    fs::remove_file(disk.path("jill/new")).unwrap();
    assert!(notes(&mut spool, "jill").is_empty());
}

#[test]
fn two_shells_both_show_a_delivery_and_announce_it_once() {
    let me = User::from_uid(geteuid()).unwrap().unwrap().name;
    let disk = Disk::new(&[&me]);
    disk.write(&format!("{me}/new/0"), "Subject: old\n\n");
    let mut shells = [disk.load(), disk.load()];
    shells[0]
        .deliver("janet", &me, b"Subject: fresh\n\nHi")
        .unwrap();
    for shell in &mut shells {
        assert!(notes(shell, &me)[1].ends_with("Subject: fresh\n\nHi"));
    }
    let log = fs::read_to_string(disk.path(&format!(".notices/{me}/log"))).unwrap();
    assert_eq!(log.lines().count(), 1, "{log}");
    assert!(log.contains("\tjanet@localhost\tfresh\t"), "{log}");
    assert_eq!(
        fs::read_dir(disk.path(&format!("{me}/tmp")))
            .unwrap()
            .count(),
        0
    );
}

#[test]
fn clean_up_removes_only_interrupted_deliveries() {
    let disk = Disk::new(&["john"]);
    for (name, hours) in [
        ("john/tmp/dead", 37),
        ("john/tmp/slow", 35),
        ("john/new/old", 999),
    ] {
        disk.write(name, "x");
        disk.backdate(name, hours);
    }
    assert_eq!(disk.load().clean_up().unwrap(), 1);
    assert!(disk.path("john/tmp/slow").exists() && disk.path("john/new/old").exists());
}

#[test]
fn a_shell_that_is_forked_later_reads_only_what_has_changed() {
    let disk = Disk::new(&["ann"]);
    for name in ["kept", "rewritten", "deleted"] {
        disk.write(&format!("ann/new/{name}"), name);
    }
    let notes = |spool: &Spool| {
        let notes = spool.mailbox("ann").unwrap().unwrap().notes();
        HashMap::<_, _>::from_iter(notes.map(|note| (note.bytes.to_vec(), note.bytes.as_ptr())))
    };
    let spool = Spool::load(disk.0.path()).unwrap();
    let before = notes(&spool);
    let meanwhile = || {
        disk.write("ann/new/rewritten", "longer than it was");
        disk.write("ann/new/added", "added");
        fs::remove_file(disk.path("ann/new/deleted"))
    };
    let after = notes(&spool.share(meanwhile).unwrap());
    let mut texts = Vec::from_iter(after.keys().map(|text| String::from_utf8_lossy(text)));
    texts.sort();
    assert_eq!(texts, ["added", "kept", "longer than it was"]);
    assert_eq!(after[&b"kept"[..]], before[&b"kept"[..]]);
}
