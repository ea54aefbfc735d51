//! Picks the store that the configuration names, and never leaves requests behind in the other.

use std::io;
use std::path::PathBuf;

use super::files::{EMBEDDED, SHARED, shown, was_used};
use super::postgres::{Imported, Login, PostgresStore};
use super::sqlite::SqliteStore;
use super::{Store, StoreError, StoreResult};

pub struct Location {
    pub state_dir: PathBuf,
    /// Gives the login to a shared store, anew for each connection.
    pub shared: Option<Box<dyn FnMut() -> io::Result<Login> + Send>>,
}

/// What [`migrate`] did.
#[derive(Debug, PartialEq)]
pub struct Migrated {
    pub requests: u64,
    /// What was added to each request's id.
    pub id_offset: u64,
    /// Where the embedded store now lies, unused.
    pub old_store: String,
}

impl Location {
    #[cfg(test)]
    pub fn of(config: &multitrans_profiles::Config) -> Self {
        let mut location = Self {
            state_dir: config.state_dir.clone(),
            shared: None,
        };
        if let Some(connection) = config.queue.store.clone() {
            location.shared = Some(Box::new(move || Login::for_command(&connection)));
        }
        location
    }

    /// Whether the store may hold work.
    pub fn exists(&self) -> bool {
        self.shared.is_some()
            || [EMBEDDED, SHARED]
                .iter()
                .any(|kind| was_used(&self.state_dir, kind))
    }

    pub fn open(&mut self) -> StoreResult<Box<dyn Store>> {
        let (state_dir, shown) = (&self.state_dir, shown(&self.state_dir));
        match &mut self.shared {
            Some(_) if was_used(state_dir, EMBEDDED) => Err(StoreError::Failed(format!(
                "`store` is set, but {shown}/{EMBEDDED} may still hold requests; carry them over with `multitrans queue migrate`"
            ))),
            None if was_used(state_dir, SHARED) => Err(StoreError::Failed(format!(
                "this host's requests are in PostgreSQL; set `store` again or, to leave them there, remove {shown}/{SHARED}.last-run"
            ))),
            Some(login) => Ok(Box::new(PostgresStore::open(state_dir, login()?)?)),
            None => Ok(Box::new(SqliteStore::open(state_dir)?)),
        }
    }
}

/// Moves all that the embedded store holds to the shared one. After a failure, run it again.
pub fn migrate(location: Location) -> Result<Migrated, StoreError> {
    let state_dir = &location.state_dir;
    let Some(mut login) = location.shared else {
        return Err(StoreError::NotMigrated(
            "first set `store` or `store_file` under [queue]".into(),
        ));
    };
    if !was_used(state_dir, EMBEDDED) {
        return Err(StoreError::NotMigrated(format!(
            "{} has no embedded store",
            shown(state_dir)
        )));
    }
    let mut source = SqliteStore::open(state_dir)?;
    let Imported {
        requests,
        id_offset,
    } = PostgresStore::open(state_dir, login()?)?.import(&mut source)?;
    Ok(Migrated {
        requests,
        id_offset,
        old_store: shown(&source.retire()?),
    })
}
