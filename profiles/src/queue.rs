//! The settings of durable requests: `[queue]` in the main file, and `[queue]` in a profile.

use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::document::Table;
use crate::resource::connection;
use crate::value::{account_name, duration, keyword, keywords, list, number, size};
use crate::{Connection, Level, Trust};

/// What holds for the whole queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueSettings {
    /// The PostgreSQL database that several hosts share. `None`: SQLite, in the state directory.
    pub store: Option<Connection>,
    /// How long an ended request's state, reply and idempotency key are kept.
    pub keep_results: Duration,
    pub max_bytes_per_user: u64,
    /// Accounts that may use the queue as an XA resource.
    pub xa_users: Vec<String>,
    pub max_branch_operations: u32,
    /// How long an XA branch may stay unprepared.
    pub branch_timeout: Duration,
    /// How often each resource is scanned for branches that were left prepared.
    pub recovery_interval: Duration,
}

/// What becomes of one TP's durable requests.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueuePolicy {
    pub on_success: OnSuccess,
    pub on_failure: OnFailure,
    pub max_attempts: u32,
    /// The wait after the first failure. It doubles with each further one.
    pub retry_delay: Duration,
    pub max_retry_delay: Duration,
    /// Accounts that take the requests themselves. With any, the scheduler delivers none.
    pub consumers: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnSuccess {
    Delete,
    Keep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum OnFailure {
    /// The request stays.
    Rollback,
    /// The request is consumed anyway.
    Commit,
}

keywords!(OnSuccess { Delete = "delete", Keep = "keep" });
keywords!(OnFailure { Rollback = "rollback", Commit = "commit" });

impl Default for QueueSettings {
    fn default() -> Self {
        Self {
            store: None,
            keep_results: Duration::from_hours(24),
            max_bytes_per_user: 4 << 30,
            xa_users: Vec::new(),
            max_branch_operations: 256,
            branch_timeout: Duration::from_mins(5),
            recovery_interval: Duration::from_secs(30),
        }
    }
}

impl Default for QueuePolicy {
    fn default() -> Self {
        Self {
            on_success: OnSuccess::Delete,
            on_failure: OnFailure::Rollback,
            max_attempts: 5,
            retry_delay: Duration::from_secs(1),
            max_retry_delay: Duration::from_mins(5),
            consumers: Vec::new(),
        }
    }
}

pub(crate) fn settings(table: &mut Table<'_>, base: &Path, trust: Trust) -> QueueSettings {
    let mut queue = QueueSettings {
        store: connection(table, ["store", "store_file"], base, trust),
        ..QueueSettings::default()
    };
    table.set(&mut queue.keep_results, "keep_results", duration);
    table.set(&mut queue.max_bytes_per_user, "max_bytes_per_user", size);
    table.set(&mut queue.xa_users, "xa_users", list(account_name));
    table.set(
        &mut queue.max_branch_operations,
        "max_branch_operations",
        number(1..=65_536),
    );
    table.set(&mut queue.branch_timeout, "branch_timeout", duration);
    table.set(&mut queue.recovery_interval, "recovery_interval", duration);
    queue
}

pub(crate) fn policy(table: &mut Table<'_>, level: &Level) -> QueuePolicy {
    let mut policy = QueuePolicy::default();
    table.set(&mut policy.on_success, "on_success", keyword);
    table.set(&mut policy.on_failure, "on_failure", keyword);
    table.set(
        &mut policy.max_attempts,
        "max_attempts",
        number(1..=u32::MAX),
    );
    table.set(&mut policy.retry_delay, "retry_delay", duration);
    policy.max_retry_delay = policy.max_retry_delay.max(policy.retry_delay);
    table.set(&mut policy.max_retry_delay, "max_retry_delay", duration);
    table.set(&mut policy.consumers, "consumers", list(account_name));
    if !policy.consumers.is_empty() && *level != Level::System {
        table.reject(
            "consumers",
            "consumers take the requests of all users",
            "set `consumers` in the system-level profile",
        );
    }
    if policy.retry_delay > policy.max_retry_delay {
        table.reject(
            "max_retry_delay",
            "`max_retry_delay` is shorter than `retry_delay`",
            "raise `max_retry_delay` or lower `retry_delay`",
        );
    }
    policy
}
