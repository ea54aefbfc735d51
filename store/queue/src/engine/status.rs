//! The queue's status for monitoring: counts and ages, and nothing about any user.

use std::time::Duration;

use multitrans_operator_protocol::{Backlog, QueueStatus};
use multitrans_queue_protocol::Owner;

use super::{Engine, EngineResult};
use crate::caller::Caller;

impl Engine {
    /// Counts the queue, which reads an index entry for each request that is waiting or dead.
    pub fn status(&mut self) -> EngineResult<QueueStatus> {
        let now = self.now();
        let age = |since_ms| Duration::from_millis(now.saturating_sub(since_ms));
        let counts = self.requests.store.counts()?.into_iter();
        let backlogs = counts.map(|count| Backlog {
            tp: count.tp,
            pending: count.waiting,
            overdue: count.first_due_ms.map(age).unwrap_or_default(),
            dead: count.dead,
        });
        let operator = Caller {
            owner: Owner {
                uid: 0,
                name: String::new(),
            },
            operator: true,
        };
        let in_doubt = self.in_doubt(&operator).into_iter();
        Ok(QueueStatus {
            backlogs: backlogs.collect(),
            in_doubt: Vec::from_iter(in_doubt.map(|line| (line.state, age(line.since_ms)))),
            resources: Vec::from_iter(
                self.scans
                    .iter()
                    .map(|(name, scan)| (name.clone(), scan.failure.is_none())),
            ),
        })
    }

    /// What `multitrans status` is to warn of.
    pub fn warning(&self) -> Option<String> {
        let held_up = self.scans.iter().filter_map(|(name, scan)| {
            let failure = scan.failure.as_ref()?;
            Some(match scan.is_reached {
                true => format!("recovery is held up at the resource {name} ({failure})"),
                false => format!("recovery can't reach the resource {name}, so no transaction may use it ({failure})"),
            })
        });
        let waiting = self
            .outages
            .iter()
            .filter(|tp| self.requests.subqueues.has_requests_for(tp));
        let waiting = waiting.map(|tp| format!("durable requests for {tp} wait for a database, and `multitrans queue list` says why"));
        let is_harmed =
            !self.damage_reports.is_empty() || self.unknown.values().any(|it| !it.is_empty());
        let harmed = is_harmed.then(|| {
            "a transaction is damaged or unknown, as `multitrans xa list` shows".to_owned()
        });
        harmed
            .into_iter()
            .chain(held_up)
            .chain(waiting)
            .reduce(|all, next| format!("{all}; {next}"))
    }
}
