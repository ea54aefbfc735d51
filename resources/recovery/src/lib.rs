//! The process in which recovery talks to a resource. The scheduler starts one for each scan.
//!
//! Database clients and vendors' libraries may hang, crash or exit, so they run neither in the
//! scheduler nor in the store.
#![forbid(unsafe_code)]

mod check;
mod probe;

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use multitrans_connect::{ConnectionString, Endpoint};
use multitrans_os::identity::User;
use multitrans_process::directory::user_by_uid;
use multitrans_profiles::ConnectRetry;
use multitrans_protocol::message;
use multitrans_queue_protocol::recovery::RecoveryCall;
use multitrans_queue_protocol::{FaultKind, MAX_FRAME, ResourceKind, ResourceSpec};
use multitrans_resource_manager::{ResourceManager, answer_recovery_call};
use multitrans_resources::{Mysql, Postgres};
use multitrans_store_protocol::RecoveryJob;
use multitrans_xa_library::XaLibrary;

/// Without arguments, this is recovery's helper.
pub fn run() -> Result<()> {
    match &Vec::from_iter(std::env::args_os().skip(1))[..] {
        [verb, file] if verb == "check" => check::run(file.as_ref()),
        [verb] if verb == "probe" => probe::serve(),
        _ => serve(),
    }
}

/// Returns the link that is standard input, and the first message on it.
fn take_job<T: serde::de::DeserializeOwned>() -> Result<(UnixStream, T)> {
    multitrans_process::detach::detach()?;
    let mut link = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let job =
        message::read(&mut link, MAX_FRAME).context("only the scheduler starts this program")?;
    Ok((link, job))
}

/// Answers the store's calls, until it closes the link.
fn serve() -> Result<()> {
    let (mut link, job) = take_job()?;
    let mut prepared = prepare(&job).map_err(|error| FaultKind::Other.because(error.to_string()));
    while let Ok(recovery_call) = message::read::<RecoveryCall>(&mut link, MAX_FRAME) {
        let finding = match &mut prepared {
            Ok((spec, manager)) => answer_recovery_call(&recovery_call, spec, &mut **manager),
            Err(fault) => Err(fault.clone()),
        };
        if link.write_all(&message::encode(&finding)).is_err() {
            break;
        }
    }
    Ok(())
}

/// The process gives up root by itself, so that the account's other processes never have a moment
/// in which they could attach to it and read the password.
fn prepare(job: &RecoveryJob) -> io::Result<(ResourceSpec, Box<dyn ResourceManager>)> {
    let RecoveryJob { name, resource, .. } = job;
    multitrans_process::privilege::drop_privileges(account(job).as_ref())?;
    let (tps, own) = (
        resource.connection.read()?,
        resource.recovery_connection.read()?,
    );
    let spec = multitrans_resource_spec::resource_spec(
        name,
        resource,
        &tps,
        &own,
        ConnectRetry::default(),
    )?;
    let manager: Box<dyn ResourceManager> = match spec.kind {
        ResourceKind::Postgresql => Box::new(Postgres::default()),
        ResourceKind::Mysql => Box::new(Mysql::default()),
        ResourceKind::Xa { .. } => Box::new(XaLibrary::default()),
    };
    Ok((spec, manager))
}

/// The job's account, or the owner of the server's socket if the job prefers that and peer
/// authentication would go by it.
fn account(job: &RecoveryJob) -> Option<User> {
    let servers = || {
        let text = job.resource.recovery_connection.read().ok()?;
        let dialect = multitrans_resource_spec::dialect(&job.resource)?;
        let string = ConnectionString::parse(&text, dialect).ok()?;
        let owner = string
            .endpoints()
            .iter()
            .find_map(|endpoint| match endpoint {
                Endpoint::Socket(path) => Some(path.symlink_metadata().ok()?.uid()),
                Endpoint::Tcp { .. } => None,
            });
        let owner = owner.filter(|uid| *uid != 0 && string.get("user").is_none())?;
        user_by_uid(owner).ok()?.found()
    };
    let given = job.account.clone()?;
    Some((job.prefers_servers_account.then(servers).flatten()).unwrap_or(given))
}
