//! Warm processes that each belong to one user.

use super::Row;
use crate::compare::compare;
use crate::load::Load;
use crate::ours::{Scheduler, TP, echo};
use crate::peers::Itk;

pub const ROW: Row = Row {
    name: "per-user",
    case: "`per-user`, 16 callers, 4 users",
    run: |lab| {
        let load = Load::new(lab, 16, 4)?;
        let peer = Itk::start(lab, &load, true)?;
        let ours = Scheduler::start(lab, "", &[echo(lab, TP, "per-user")])?;
        Ok(compare(lab, load.on(lab, &ours), load.on(lab, &peer))?.at_least(3.0))
    },
};
