//! The cases. To add one, write a file with a [`Row`], and list that in [`ALL`].
//!
//! Most rows put one [`Load`] on two [`Service`](crate::load::Service)s, and [`compare`] them, as
//! [`new_session`] does. A new protocol is a new [`Way`](crate::caller::Way) to call, and another
//! load generator is a new [`Side`](crate::compare::Side).

mod busy;
mod command;
mod compute;
mod crowd;
mod durable;
mod echo;
mod http;
mod idle;
mod languages;
mod mlf;
mod new_session;
mod per_user;
mod remote;
mod slow;
mod standard;

use anyhow::Result;

use crate::compare::{Comparison, Finding, compare};
use crate::lab::Lab;
use crate::load::Load;
use crate::ours::Scheduler;
use crate::peers::FastCgi;
use crate::server::Session;

pub struct Row {
    /// For `--only`.
    pub name: &'static str,
    /// For the tables, in Markdown.
    pub case: &'static str,
    /// Whatever it starts has ended when it returns.
    pub run: fn(&Lab) -> Result<Finding>,
}

pub const ALL: &[Row] = &[
    echo::ONE_CALLER,
    echo::FOUR_USERS,
    echo::SIXTEEN_USERS,
    echo::OWN_SESSIONS,
    echo::THREADED,
    busy::ONE_CALLER,
    busy::SIXTEEN_CALLERS,
    echo::PACED,
    echo::LARGE,
    new_session::ROW,
    command::ROW,
    standard::ROW,
    per_user::ROW,
    mlf::ROW,
    languages::C,
    languages::PYTHON_ONE_CALLER,
    languages::PYTHON_FOUR_USERS,
    http::KEPT,
    http::NEW,
    http::WSGI,
    remote::ONE_CALLER,
    remote::SIXTEEN_CALLERS,
    crowd::ROW,
    compute::ROW,
    slow::ROW,
    idle::ROW,
    durable::ONE_CALLER,
    durable::SIXTEEN_CALLERS,
    durable::DATABASE,
    durable::SHARED,
    durable::BACKLOG,
];

/// A multi-trans echo against the fastest peer.
fn against_fastcgi(lab: &Lab, load: &Load, session: Session) -> Result<Comparison> {
    let (peer, ours) = (FastCgi::start(lab, load, session)?, Scheduler::echo(lab)?);
    compare(lab, load.on(lab, &ours), load.on(lab, &peer))
}
