//! Chooses the account under which recovery connects to a resource.

use std::collections::BTreeSet;

use crate::{Profile, Resource, Schedule};

/// The account that a root scheduler's recovery runs under.
#[derive(Debug, PartialEq)]
pub struct RecoveryAccount {
    pub name: String,
    /// The TPs have no one account. If they also log in under their own names, over a Unix socket,
    /// then only the account of the database server itself can end all their branches.
    pub prefers_servers_account: bool,
}

impl RecoveryAccount {
    pub fn missing(&self) -> String {
        format!(
            "there is no account {} for recovery; create it, or set `recovery_user`",
            self.name
        )
    }
}

impl Resource {
    /// By default recovery runs as the TPs do, so that their login and their key files serve it too.
    pub fn recovery_account<'a>(
        &self,
        name: &str,
        profiles: impl Iterator<Item = &'a Profile>,
    ) -> RecoveryAccount {
        let users = profiles.filter(|profile| profile.transactions.resources.contains_key(name));
        let (mut generic_ids, mut runs_as_callers) = (BTreeSet::new(), false);
        for profile in users {
            generic_ids.extend(profile.generic_id.as_deref());
            runs_as_callers |= profile.schedule != Schedule::MultiTrans;
        }
        let chosen = self.recovery_user.as_deref();
        let account = chosen.or(generic_ids.first().copied()).unwrap_or("nobody");
        RecoveryAccount {
            name: account.to_owned(),
            prefers_servers_account: chosen.is_none()
                && (runs_as_callers || generic_ids.len() != 1),
        }
    }
}
