//! The echo beside two processes that never sleep, where waiting actively can backfire.

use anyhow::Result;

use super::{Row, against_fastcgi};
use crate::compare::{Bound, Finding};
use crate::lab::Lab;
use crate::load::Load;
use crate::server::{Server, Session};

pub const ONE_CALLER: Row = Row {
    name: "busy-one",
    case: "1 caller, beside two busy processes",
    run: |lab| run(lab, &Load::new(lab, 1, 1)?),
};

pub const SIXTEEN_CALLERS: Row = Row {
    name: "busy-sixteen",
    case: "16 callers, 4 users, beside two busy processes",
    run: |lab| run(lab, &Load::new(lab, 16, 4)?),
};

/// One round below this ratio is a collapse.
const COLLAPSE: f64 = 0.25;

fn run(lab: &Lab, load: &Load) -> Result<Finding> {
    let busy = || {
        let mut command = Server::command(lab, "sh", Session::Own);
        Server::start(lab, command.args(["-c", "while :; do :; done"]), || true)
    };
    let _busy = [busy()?, busy()?];
    // Like our shells, the peer's workers get sessions of their own, and so as much of the CPU.
    let comparison = against_fastcgi(lab, load, Session::Own)?;
    let (worst, bound) = (comparison.ratio.least, Some(Bound::AtLeast(COLLAPSE)));
    Ok(comparison
        .at_least(0.5)
        .and("Worst round", worst, "×", bound))
}
