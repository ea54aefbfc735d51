//! A TP's global transaction. As in CPI resource recovery, the next one begins by itself.

use multitrans_resource_manager::{ResourceKind, ResourceSpec};
use multitrans_sdk::internal::{RawSyncpoint, ShellExt};
use multitrans_sdk::syncpoint::XaLibrary;
use multitrans_sdk::{Shell, Transaction};

use crate::failure::{Failure, Result};

/// The codes of SRRCMIT and SRRBACK.
pub mod rr {
    pub const COMMITTED_OUTCOME_MIXED: i32 = 102;
    /// IBM has no such code. It reads 300 to 302 as backed out, and a program would redo the work.
    pub const OUTCOME_UNKNOWN: i32 = 103;
    pub const PROGRAM_STATE_CHECK: i32 = 200;
    pub const BACKED_OUT: i32 = 300;
}

pub struct Recovery {
    syncpoint: RawSyncpoint,
    /// The profile's resources, once they are known.
    resources: Option<Vec<ResourceSpec>>,
    /// Why work since the last sync point has been outside any transaction.
    /// The program has committed, and has enlisted and put nothing since.
    has_committed: bool,
    unprotected: Option<Failure>,
}

impl Recovery {
    pub fn new(shell: &Shell) -> Self {
        Self {
            syncpoint: RawSyncpoint::new(shell),
            resources: (!shell.has_resources()).then(Vec::new),
            has_committed: false,
            unprotected: None,
        }
    }

    pub fn resources(&mut self, request: &mut Transaction<'_>) -> Result<&[ResourceSpec]> {
        if self.resources.is_none() {
            self.resources = Some(request.as_generic(|| self.syncpoint.resources())?);
        }
        Ok(self.resources.as_deref().unwrap_or_default())
    }

    pub fn open(&mut self, request: &mut Transaction<'_>) -> Result<&mut RawSyncpoint> {
        self.has_committed = false;
        if !self.syncpoint.is_open() {
            self.syncpoint.start(request)?;
        }
        Ok(&mut self.syncpoint)
    }

    /// A program works with an XA library through the vendor's API, and tells us nothing. So the
    /// branches must be under way whenever the program has control.
    pub fn begin_request(&mut self, request: &mut Transaction<'_>) -> Result {
        let libraries = self.resources(request)?.iter();
        let libraries = libraries.filter(|it| matches!(it.kind, ResourceKind::Xa { .. }));
        let names: Vec<_> = libraries.map(|it| it.name.clone()).collect();
        for name in names {
            self.open(request)?
                .enlist(request, &name, XaLibrary::default)?;
        }
        Ok(())
    }

    /// Returns whether the commit has consumed the durable request.
    pub fn note_commit(&mut self) -> bool {
        self.has_committed = true;
        self.syncpoint.had_effect()
    }

    pub fn end_request(&mut self) {
        self.unprotected = None;
        // What follows a commit may have been begun for an XA library, and not by the program.
        match std::mem::take(&mut self.has_committed) {
            true => self.syncpoint.discard(),
            false => self.syncpoint.back_out("the TP did not call SRRCMIT"),
        }
    }

    /// Ends one transaction with `end`, and begins the next.
    pub fn sync_point(
        &mut self,
        request: &mut Transaction<'_>,
        end: fn(&mut RawSyncpoint) -> Result,
    ) -> Result {
        self.has_committed = false;
        let ended = match self.unprotected.take() {
            Some(failure) => {
                self.syncpoint.back_out(&failure.text);
                Err(failure.with_code(rr::OUTCOME_UNKNOWN))
            }
            None => match self.open(request) {
                Ok(syncpoint) => end(syncpoint),
                Err(failure) => Err(failure.with_code(rr::BACKED_OUT)),
            },
        };
        self.unprotected = self.begin_request(request).err();
        ended
    }
}
