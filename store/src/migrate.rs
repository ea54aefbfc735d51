//! `multitrans queue migrate`, which an operator runs while the scheduler is stopped.

use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use multitrans_daemon::store_id;
use multitrans_profiles::Connection;
use multitrans_queue::{Location, Login};
use multitrans_sqlite_vfs::WORKING_DIRECTORY;

pub fn migrate(state_dir: &Path, connection: &Connection) -> Result<()> {
    let mut login = Some(
        Login::for_command(connection)
            .context("nothing was carried over: `store` can't be used")?,
    );
    let location = Location {
        state_dir: WORKING_DIRECTORY.into(),
        shared: Some(Box::new(move || {
            login.take().ok_or(io::ErrorKind::NotConnected.into())
        })),
    };
    std::env::set_current_dir(state_dir).with_context(|| {
        format!(
            "nothing was carried over: {} has no embedded store",
            state_dir.display()
        )
    })?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    // Root does not open files that the store's account could have written.
    let id = std::fs::metadata(".")?.gid();
    if rustix::process::geteuid().is_root() && store_id::is_reserved(id) {
        multitrans_process::privilege::drop_privileges(Some(&store_id::account(id)))?;
    }
    multitrans_sqlite_vfs::install();

    let migrated = multitrans_queue::migrate(location)?;
    let mut out = io::stdout();
    writeln!(out, "Requests carried over: {}", migrated.requests)?;
    if migrated.id_offset > 0 {
        writeln!(
            out,
            "Other hosts use the same ids, so each has grown by {}.",
            migrated.id_offset
        )?;
    }
    Ok(writeln!(
        out,
        "The old store is no longer used, and can be removed: {}",
        migrated.old_store
    )?)
}
