//! The multitrans scheduler.
//!
//! `server` runs the control plane on tokio: it accepts connections, has `admission` decide on
//! them, and answers operators. `dispatcher` is a thread that feeds `policy` and carries out its
//! actions. `supervisor` owns the processes, and `ledger` the disk.
#![forbid(unsafe_code)]

mod admission;
mod dispatcher;
mod ledger;
mod policy;
mod server;
mod supervisor;

pub use admission::{Findings, check, pam_helper};
pub use server::{Source, serve};
