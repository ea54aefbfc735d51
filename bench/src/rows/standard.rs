//! An unchanged program, started for every call.

use super::Row;
use crate::compare::compare;
use crate::load::Load;
use crate::ours::{Scheduler, TP, profile};
use crate::peers::Xinetd;

pub const ROW: Row = Row {
    name: "standard",
    case: "`standard` with `cat`",
    run: |lab| {
        let load = Load::new(lab, 1, 1)?;
        let peer = Xinetd::start(lab, &load)?;
        let cat = profile(lab, TP, "standard", &["/bin/cat"]) + "io = \"stdio\"\n";
        let ours = Scheduler::start(lab, "", &[cat])?;
        Ok(compare(lab, load.on(lab, &ours), load.on(lab, &peer))?.at_least(1.0))
    },
};
