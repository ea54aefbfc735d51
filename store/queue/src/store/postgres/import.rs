//! Imports an embedded store, in one transaction.

use multitrans_queue_protocol::Filter;

use super::{MAX_COMMITS, PostgresStore};
use crate::coordinator::is_history;
use crate::store::{ChangeEvent, Store, StoreError, StoreResult};

const IN_DOUBT: &str = "other hosts use the database already, so this one can bring no transaction in doubt; \
    start it without `store`, and settle what `multitrans xa list` shows";

#[derive(Debug, Default, PartialEq)]
pub struct Imported {
    pub requests: u64,
    /// What was added to each id, since another host had given the old ones out too.
    pub id_offset: u64,
}

impl PostgresStore {
    /// Imports `source`, unless it has been imported before.
    pub fn import(&mut self, source: &mut dyn Store) -> StoreResult<Imported> {
        let (theirs, ours) = (source.inventory()?, self.inventory()?);
        let mut imported = Imported::default();
        if !theirs
            .store_ids
            .iter()
            .any(|id| ours.store_ids.contains(id))
        {
            imported.id_offset = self.reserve_ids(source.reserve_ids(0)? - 1)? - 1;
            for event in &theirs.events {
                let (name, value) = match event {
                    ChangeEvent::TransactionRecord(name, value)
                        if imported.id_offset == 0 || is_history(name) =>
                    {
                        (name, value)
                    }
                    _ => {
                        self.files.remove_marker()?;
                        return Err(StoreError::NotMigrated(IN_DOUBT.into()));
                    }
                };
                self.set_transaction_record(name, value.as_deref())?;
            }
            imported.requests = self.copy_requests(source, imported.id_offset)?;
            self.change("UPDATE store SET ids = ids || $1", &[&theirs.store_ids])?;
            let bounded = |(run, commits): &(String, u64)| {
                (run.clone(), MAX_COMMITS.min(*commits).cast_signed())
            };
            let (runs, commits): (Vec<_>, Vec<_>) =
                theirs.complete_runs.iter().map(bounded).unzip();
            self.change(
                "INSERT INTO runs (id, position, alive) SELECT *, false FROM unnest($1::text[], $2::bigint[])",
                &[&runs, &commits],
            )?;
        }
        self.end_all_runs()?;
        self.commit()?;
        Ok(imported)
    }

    fn copy_requests(&mut self, source: &mut dyn Store, id_offset: u64) -> StoreResult<u64> {
        let mut count = 0;
        let mut position = Some(0);
        while let Some(after) = position {
            let page;
            (page, position) = source.page(&Filter::default(), after)?;
            for info in page {
                if let Some(mut record) = source.read(info.id)? {
                    record.info.id += id_offset;
                    self.add_to_batch(record)?;
                    count += 1;
                }
            }
        }
        Ok(count)
    }
}
