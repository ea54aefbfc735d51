//! A shell's marker is a name that no other shell on the host has. Its processes inherit the marker
//! in their environment, and its cgroup is named after it.

use crate::policy::ShellId;

pub fn of(id: ShellId) -> String {
    format!("{}.{}", std::process::id(), id.0)
}

/// It is as long as any marker can be, since each forked shell writes its own over it.
pub fn of_template(id: ShellId) -> String {
    format!("{:_<32}", of(id))
}

/// Returns `None` for the marker of another scheduler's shell.
pub fn parse(marker: &str) -> Option<ShellId> {
    let id = ShellId(marker.split_once('.')?.1.parse().ok()?);
    (of(id) == marker).then_some(id)
}
