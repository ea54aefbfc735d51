//! The multitrans scheduler: the one program that runs as root.
//!
//! Each module uses only those below it.
//!
//! | Module | Job |
//! |---|---|
//! | `server` | The control thread: accepts connections, answers operators and the store |
//! | `admission` | Decides who may call what, as whom |
//! | `dispatcher` | A thread that feeds `policy`, and carries out its actions |
//! | `supervisor` | Starts shells, and ends what they leave behind |
//! | `store` | Keeps the store process running, and holds bills while it is down |
//! | `audit` | Counts conversations for the audit trail, and bounds the entries that wait for the store |
//! | `grant`, `launch_spec`, `diversion` | What admission hands to the dispatcher |
//! | `policy` | Decides which shell serves which request. It has no I/O and no clock |
//! | `directory` | Accounts and groups, from NSS and PAM |
//! | `source`, `connections`, `programs`, `blocking` | Where the settings come from, limits on connections, our other programs, and calls that may block |
#![forbid(unsafe_code)]

mod admission;
mod audit;
mod blocking;
mod check;
mod connections;
mod directory;
mod dispatcher;
mod diversion;
mod grant;
mod init;
mod launch_spec;
mod pam_rules;
mod policy;
mod programs;
mod server;
mod source;
mod store;
mod supervisor;

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::ExitCode;

use crate::source::Source;
use multitrans_daemon::{exit_with, logging};
use multitrans_process::programs::{STORE, find};
use multitrans_profiles::Connection;
use multitrans_protocol::control::SOCKET_VARIABLE;

/// The arguments are those of `multitrans serve`, `check` or `queue migrate`, which has parsed them and written
/// them out in full.
pub fn main() -> ExitCode {
    let arguments: Vec<OsString> = std::env::args_os().skip(1).collect();
    let option = |name: &str| {
        let (pairs, _) = arguments.get(1..)?.as_chunks();
        pairs
            .iter()
            .find(|[key, _]| key == name)
            .map(|[_, value]| PathBuf::from(value))
    };
    match (
        arguments.first().and_then(|verb| verb.to_str()),
        &arguments[..],
    ) {
        (Some("serve"), _) if std::process::id() == 1 => {
            init::run().unwrap_or_else(|error| exit_with(Err(error)))
        }
        (Some("serve"), _) => exit_with(serve(option("--config"), option("--socket"))),
        (Some("dev"), [_, socket, state_dir]) => {
            exit_with(serve_developer(socket.into(), state_dir.into()))
        }
        (Some("check"), _) => exit_with(check::run(option("--config")).map(drop)),
        (Some("check-connect"), _) => exit_with(check::run_and_connect(option("--config"))),
        (Some("migrate"), _) => exit_with(migrate(option("--config"))),
        (Some("pam-helper"), [_, rest @ ..]) => directory::pam_helper(rest),
        (Some("pam-session"), [_, service, user, open_files]) => {
            let open_files = open_files.to_string_lossy().parse().ok();
            let (service, user) = (service.to_string_lossy(), user.to_string_lossy());
            exit_with(supervisor::pam_session_helper(&service, &user, open_files))
        }
        (Some("release-cgroup"), [_]) => {
            exit_with(supervisor::release_cgroup().map_err(Into::into))
        }
        _ => exit_with(Err(anyhow::anyhow!(
            "start this program with `multitrans serve`"
        ))),
    }
}

fn serve(config: Option<PathBuf>, socket: Option<PathBuf>) -> anyhow::Result<()> {
    // A file that was named says where to listen, whichever scheduler the user's calls go to.
    let variable =
        std::env::var_os(SOCKET_VARIABLE).filter(|path| !path.is_empty() && config.is_none());
    let source = Source::find(config, socket.or(variable.map(PathBuf::from)))?;
    let settings = source.load()?;
    logging::start(settings.config.log_format)?;
    server::serve(source, settings)
}

/// The scheduler that `multitrans dev` starts for itself, and that ends with it.
fn serve_developer(socket: PathBuf, state_dir: PathBuf) -> anyhow::Result<()> {
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::TERM))?;
    let source = Source::for_developer(socket, state_dir);
    let settings = source.load()?;
    logging::start(settings.config.log_format)?;
    server::serve(source, settings)
}

/// Becomes the store, which reads no configuration, with the two settings that it needs.
fn migrate(config: Option<PathBuf>) -> anyhow::Result<()> {
    let config = Source::find(config, None)?.load()?.config;
    let mut store = std::process::Command::new(find(STORE)?);
    store.arg("migrate").arg(config.state_dir);
    match config.queue.store {
        Some(Connection::Public(string)) => store.arg("--store").arg(string),
        Some(Connection::Secret(file)) => store.arg("--store-file").arg(file),
        None => anyhow::bail!(
            "nothing was carried over: first set `store` or `store_file` under [queue]"
        ),
    };
    Err(store.exec().into())
}
