//! Locks the store, passes change events between hosts, and ends the runs of hosts that have gone
//! silent.
//!
//! A run is checked and ended only under the lock. So once it is ended it commits nothing more,
//! whatever its host believes, and even if the others were wrong to end it.

use std::collections::HashSet;
use std::mem::take;
use std::time::{Duration, Instant};

use multitrans_queue_protocol::{RequestId, RequestState};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{PostgresStore, Value, Values, commits_at};
use crate::store::{ChangeEvent, Sharing, StoreError, StoreResult};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// Silence is measured against our own last heartbeat, so that a stall of all hosts ends no run.
const END_SILENT_RUNS: &str = "UPDATE runs SET alive = false \
    WHERE alive AND seen < (SELECT seen FROM runs WHERE id = $1) - interval '10 seconds' RETURNING id, host, position";

/// One commit's events, and the requests that it has written or removed.
type News = (Vec<ChangeEvent>, Vec<RequestId>);

impl Sharing for PostgresStore {
    fn catch_up(&mut self) -> StoreResult<Vec<ChangeEvent>> {
        if std::mem::replace(&mut self.has_lock, true) {
            return Ok(Vec::new());
        }
        (self.client)
            .pipeline(async |client| client.batch_execute("BEGIN; LOCK TABLE turn").await)?;
        let (run, position) = (self.run.clone(), self.position);
        let sql = "SELECT news.position, items FROM runs LEFT JOIN news ON news.position > $2 \
                   WHERE id = $1 AND alive ORDER BY 1";
        let rows = self.rows(sql, &[&run, &position])?;
        if rows.is_empty() {
            return Err(StoreError::Failed(
                "the other hosts have taken over this one's work".into(),
            ));
        }
        let mut events = Vec::new();
        for row in &rows {
            if let Some(items) = row.get(1) {
                self.position = row.get(0);
                let (news, changed): News = decode(items)?;
                changed.into_iter().for_each(|id| self.cache.remove(id));
                events.extend(news);
            }
        }
        if self.heartbeat.elapsed() >= HEARTBEAT {
            events.extend(self.end_runs(END_SILENT_RUNS, &[&run])?);
            self.beat()?;
            self.change(
                "DELETE FROM news WHERE position < (SELECT min(position) FROM runs WHERE alive)",
                &[],
            )?;
        }
        Ok(events)
    }

    fn announce(&mut self, event: ChangeEvent) {
        match &event {
            ChangeEvent::Held(id, hold) => drop(self.holds.insert(*id, Some(hold.clone()))),
            ChangeEvent::Changed(info) => drop(self.holds.insert(info.id, None)),
            ChangeEvent::Released(id) => drop(self.holds.insert(*id, None)),
            _ => {}
        }
        self.has_changes = true;
        self.outgoing.push(event);
    }
}

impl PostgresStore {
    /// Shows the others that we are alive, and reads the database's clock.
    pub(super) fn beat(&mut self) -> StoreResult<()> {
        let (run, position) = (self.run.clone(), self.position);
        let sql = "UPDATE runs SET seen = clock_timestamp(), position = $2 WHERE id = $1 \
                   RETURNING (extract(epoch FROM seen) * 1000)::bigint";
        self.has_changes = true;
        let clock_ms: i64 = self.one(sql, &[&run, &position])?.get(0);
        (self.heartbeat, self.clock_ms) = (Instant::now(), clock_ms.cast_unsigned());
        Ok(())
    }

    /// Runs `sql`, which ends runs and returns them, and frees what they held. The resulting events
    /// are announced and returned.
    pub(super) fn end_runs(
        &mut self,
        sql: &'static str,
        values: Values<'_>,
    ) -> StoreResult<Vec<ChangeEvent>> {
        let mut events = Vec::new();
        for ended in self.change(sql, values)? {
            let (run, host): (String, String) = (ended.get(0), ended.get(1));
            let freed = self.change(
                "DELETE FROM holds WHERE run = $1 RETURNING request",
                &[&run],
            )?;
            tracing::info!(
                host,
                run,
                requests = freed.len(),
                "took over a scheduler's work"
            );
            events.extend(
                freed
                    .iter()
                    .map(|row| ChangeEvent::Released(row.get::<_, i64>(0).cast_unsigned())),
            );
            events.push(ChangeEvent::Ended(run, commits_at(ended.get(2))));
        }
        self.outgoing.extend(events.iter().cloned());
        Ok(events)
    }

    /// Makes every host read the store anew.
    pub(super) fn end_all_runs(&mut self) -> StoreResult<()> {
        self.end_runs(
            "UPDATE runs SET alive = false WHERE alive RETURNING id, host, position",
            &[],
        )
        .map(drop)
    }

    pub(super) fn commit_and_unlock(&mut self) -> StoreResult<()> {
        self.send_batch()?;
        self.expiring.clear();
        let has_news = !self.outgoing.is_empty() || !self.changed.is_empty();
        if has_news {
            let (mut ended, mut held, mut holds) = (Vec::new(), Vec::new(), Vec::new());
            for (id, hold) in self.holds.drain() {
                match hold {
                    Some(hold) => {
                        held.push(id.cast_signed());
                        holds.push(encode(&hold)?);
                    }
                    None => ended.push(id.cast_signed()),
                }
            }
            self.position += 1;
            let news: News = (condense(take(&mut self.outgoing)), take(&mut self.changed));
            let sql = "WITH ended AS (DELETE FROM holds WHERE request = ANY($1)), \
                       held AS (INSERT INTO holds SELECT request, $4, hold FROM unnest($2::bigint[], $3::bytea[]) AS new (request, hold) \
                                ON CONFLICT (request) DO UPDATE SET run = excluded.run, hold = excluded.hold), \
                       own AS (UPDATE runs SET position = $5 WHERE id = $4) \
                       INSERT INTO news VALUES ($5, $6)";
            let values: Vec<Value> = vec![
                Box::new(ended),
                Box::new(held),
                Box::new(holds),
                Box::new(self.run.clone()),
                Box::new(self.position),
                Box::new(encode(&news)?),
            ];
            self.send(sql, values)?;
        }
        if self.has_lock {
            self.client.batch_execute("COMMIT")?;
            self.files.record_commit(self.position);
        }
        if has_news {
            self.commits = commits_at(self.position);
        }
        (self.has_lock, self.has_changes) = (false, false);
        Ok(())
    }
}

/// Leaves out that a request was free, if it was then held again. Most are held as soon as they
/// are put, and the other hosts would each line them up in vain. A key's hold must still be ended.
fn condense(mut events: Vec<ChangeEvent>) -> Vec<ChangeEvent> {
    let mut held_later = HashSet::new();
    events.reverse();
    events.retain(|event| match event {
        ChangeEvent::Held(id, _) => {
            held_later.insert(*id);
            true
        }
        ChangeEvent::Changed(info) if info.state == RequestState::Waiting && info.key.is_none() => {
            !held_later.contains(&info.id)
        }
        _ => true,
    });
    events.reverse();
    events
}

fn encode(value: &impl Serialize) -> StoreResult<Vec<u8>> {
    postcard::to_stdvec(value).map_err(|error| StoreError::Failed(error.to_string()))
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> StoreResult<T> {
    postcard::from_bytes(bytes).map_err(|error| {
        StoreError::Damaged(format!(
            "the queue's store in PostgreSQL is damaged ({error})"
        ))
    })
}
