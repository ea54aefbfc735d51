//! `multitrans reload`.

use std::path::Path;

use anyhow::{Result, bail};
use multitrans_protocol::operator::{Command, Reloaded};
use multitrans_sdk::connection::operate;

use super::format::count;
use super::output::{note, print, printable_lines};

pub fn run(socket: &Path) -> Result<()> {
    let reloaded: Reloaded = operate(socket, Command::Reload)?;
    show_problems(&reloaded);
    if !reloaded.problems.is_empty() {
        let problems = count(reloaded.problems.len() as u32, "problem");
        bail!("{problems}; each file named above keeps its old version, if it had one");
    }
    let profiles = count(reloaded.profiles, "profile");
    print(format_args!("Reloaded: {profiles} in force."))
}

pub fn show_problems(reloaded: &Reloaded) {
    for warning in &reloaded.warnings {
        note(format_args!("warning: {}", printable_lines(warning)));
    }
    for problem in &reloaded.problems {
        note(format_args!("{}\n", printable_lines(problem)));
    }
}
