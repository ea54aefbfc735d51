//! A multi-trans echo against libfcgi with kept connections.

use std::time::Duration;

use anyhow::Result;

use super::{Row, against_fastcgi};
use crate::caller::Request;
use crate::compare::{Bound, Comparison, compare};
use crate::lab::Lab;
use crate::load::Load;
use crate::ours::{Scheduler, working};
use crate::peers::FastCgi;
use crate::server::Session;

fn run(lab: &Lab, load: &Load) -> Result<Comparison> {
    against_fastcgi(lab, load, Session::Callers)
}

pub const ONE_CALLER: Row = Row {
    name: "one-caller",
    case: "1 caller",
    run: |lab| Ok(run(lab, &Load::new(lab, 1, 1)?)?.at_least(2.5)),
};

pub const FOUR_USERS: Row = Row {
    name: "four-users",
    case: "16 callers, 4 users",
    run: |lab| {
        let comparison = run(lab, &Load::new(lab, 16, 4)?)?;
        let p99 = comparison.ours.typical().p99_us / comparison.peer.typical().p99_us;
        let (finding, no_worse) = (comparison.at_least(2.0), Some(Bound::AtMost(1.0)));
        Ok(finding.and("Our p99 over libfcgi's", p99, "×", no_worse))
    },
};

pub const SIXTEEN_USERS: Row = Row {
    name: "sixteen-users",
    case: "16 callers, 16 users",
    run: |lab| Ok(run(lab, &Load::new(lab, 16, 16)?)?.at_least(1.0)),
};

pub const OWN_SESSIONS: Row = Row {
    name: "own-sessions",
    case: "16 callers, 4 users, each in a login session of its own",
    run: |lab| {
        let mut load = Load::new(lab, 16, 4)?;
        load.own_sessions = true;
        Ok(run(lab, &load)?.without_target())
    },
};

pub const THREADED: Row = Row {
    name: "threaded",
    case: "16 callers, 4 users, and a TP with a second thread",
    run: |lab| {
        let load = Load::new(lab, 16, 4)?;
        let peer = FastCgi::start(lab, &load, Session::Callers)?;
        let ours = Scheduler::start(lab, "", &[working(lab, "threaded")?])?;
        Ok(compare(lab, load.on(lab, &ours), load.on(lab, &peer))?.without_target())
    },
};

pub const PACED: Row = Row {
    name: "paced",
    case: "1,000 calls a second, paced",
    run: |lab| {
        let mut load = Load::new(lab, 1, 1)?;
        load.callers[0].interval = Some(Duration::from_millis(1));
        Ok(run(lab, &load)?.by_cpu().at_least(0.5))
    },
};

pub const LARGE: Row = Row {
    name: "large",
    case: "1 MiB each way",
    run: |lab| {
        let (size, fill) = (1 << 20, b'.');
        let load = Load::new(lab, 1, 1)?.sending(Request::Echo { size, fill });
        Ok(run(lab, &load)?.at_least(2.0))
    },
};
