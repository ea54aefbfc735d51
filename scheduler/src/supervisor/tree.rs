//! What /proc tells of a shell and its descendants, for hosts that delegate no cgroup.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use multitrans_protocol::link::SHELL_VARIABLE;
use nix::sys::signal::{Signal, kill as send_signal};
use nix::unistd::Pid;

/// How often the tree is searched again for what was forked during the last search.
const MOST_SEARCHES: usize = 8;

/// The fields of `/proc/PID/stat` from the third on. The second may hold any text.
fn stat(pid: impl std::fmt::Display) -> Option<Vec<String>> {
    let line = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let line = String::from_utf8_lossy(&line);
    Some(
        line.rsplit_once(')')?
            .1
            .split_whitespace()
            .map(str::to_owned)
            .collect(),
    )
}

pub fn cpu(pid: u32) -> Option<Duration> {
    let ticks = stat(pid)?
        .get(11..15)?
        .iter()
        .map(|field| field.parse::<u64>().ok())
        .sum::<Option<u64>>()?;
    Some(Duration::from_millis(
        ticks * 1000 / rustix::param::clock_ticks_per_second(),
    ))
}

pub fn resident(pid: u32) -> Option<u64> {
    let sizes = fs::read_to_string(format!("/proc/{pid}/statm")).ok()?;
    Some(sizes.split_whitespace().nth(1)?.parse::<u64>().ok()? * rustix::param::page_size() as u64)
}

pub fn is_zombie(pid: Pid) -> bool {
    stat(pid).is_none_or(|fields| fields.first().is_some_and(|state| state == "Z"))
}

/// Kills the shell's descendants, the members of its session, and whatever has inherited its
/// `marker`. A process that sheds all three escapes; only a cgroup prevents that.
pub fn kill(shell: Pid, marker: &str) {
    let marker = format!("{SHELL_VARIABLE}={marker}");
    let mut tree = HashSet::from([shell.as_raw()]);
    // Stopped first, so that no parent dies, and disowns its children, before they are found.
    let _ = send_signal(shell, Signal::SIGSTOP);
    for _ in 0..MOST_SEARCHES {
        let before = tree.len();
        let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
        for pid in processes.filter_map(|entry| entry.file_name().to_str()?.parse::<i32>().ok()) {
            if !tree.contains(&pid) && belongs(pid, &tree, &marker) {
                tree.insert(pid);
                let _ = send_signal(Pid::from_raw(pid), Signal::SIGSTOP);
            }
        }
        if tree.len() == before {
            break;
        }
    }
    for pid in tree {
        let _ = send_signal(Pid::from_raw(pid), Signal::SIGKILL);
    }
}

fn belongs(pid: i32, tree: &HashSet<i32>, marker: &str) -> bool {
    const PARENT: usize = 1;
    const SESSION: usize = 3;
    let Some(fields) = stat(pid) else {
        return false;
    };
    let related = |field: usize| {
        fields
            .get(field)
            .and_then(|id| id.parse().ok())
            .is_some_and(|id| tree.contains(&id))
    };
    let marked = |environment: Vec<u8>| {
        environment
            .split(|&byte| byte == 0)
            .any(|entry| entry == marker.as_bytes())
    };
    related(PARENT)
        || related(SESSION)
        || fs::read(format!("/proc/{pid}/environ")).is_ok_and(marked)
}
