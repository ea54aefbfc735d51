//! Detects a pooler that lends one server session to several clients in turn.
//!
//! Our settings would reach its other clients, and theirs would reach us. It is asked only things
//! that leave nothing on a session.

use multitrans_resource_manager::{Fault, FaultKind};

use crate::{PostgresDriver, row};

/// A busy pooler could pass one round by chance.
const ROUNDS: usize = 8;
const SESSION: &str = "SELECT pg_catalog.pg_backend_pid()";

/// Fails unless the server's session is `driver`'s alone.
pub fn require_own_session(
    driver: &mut impl PostgresDriver,
    connection: &str,
) -> Result<(), Fault> {
    let [own] = row(driver, SESSION)?;
    // A pooler makes up the process ID that it announces.
    if own == driver.announced_pid()?.to_string() {
        return Ok(());
    }
    let mut rival = driver.another()?;
    rival.connect(connection)?;
    let is_shared = is_shared(driver, &mut rival, &own);
    rival.disconnect();
    if is_shared? {
        return Err(FaultKind::Unreachable.because(
            "it is behind a pooler that shares sessions, such as PgBouncer in transaction mode; \
             connect to PostgreSQL itself, or through a pool in session mode",
        ));
    }
    Ok(())
}

/// If our session goes back to a pool, either the rival gets it or we get another.
fn is_shared<D: PostgresDriver>(driver: &mut D, rival: &mut D, own: &str) -> Result<bool, Fault> {
    for _ in 0..ROUNDS {
        let [rivals] = row(rival, &format!("BEGIN; {SESSION}"))?;
        let is_shared = rivals == own || row(driver, SESSION)? != [own];
        rival.query("ROLLBACK")?;
        // A pool may hand out the session that came back last, or the one that came back first.
        if is_shared || row(driver, SESSION)? != [own] {
            return Ok(true);
        }
    }
    Ok(false)
}
