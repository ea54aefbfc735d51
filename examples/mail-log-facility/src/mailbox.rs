//! One user's notes, in memory.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::rc::Rc;

use crate::maildir::{Folder, NoteId};
use crate::note::Note;

/// Where a note's file lies in its Maildir.
pub type Place = (Folder, OsString);
pub type Stored = Rc<(NoteId, Note)>;

#[derive(Default)]
pub struct Mailbox {
    files: HashMap<Place, Stored>,
    bytes: usize,
    /// This is rebuilt when it is next needed, so that a burst of mail is sorted once.
    oldest_first: OnceCell<Vec<Stored>>,
}

impl Mailbox {
    /// Records what now lies at `place`.
    pub fn set(&mut self, place: Place, note: Option<Stored>) {
        self.oldest_first.take();
        let old = match note {
            Some(note) => {
                self.bytes += note.1.bytes.len();
                self.files.insert(place, note)
            }
            None => self.files.remove(&place),
        };
        self.bytes -= old.map_or(0, |old| old.1.bytes.len());
    }

    pub fn at(&self, place: &Place) -> Option<&Stored> {
        self.files.get(place)
    }

    pub fn places(&self) -> impl ExactSizeIterator<Item = &Place> {
        self.files.keys()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The notes, oldest first. Every shell finds the same order.
    pub fn notes(&self) -> impl ExactSizeIterator<Item = &Note> {
        let sorted = self.oldest_first.get_or_init(|| {
            let mut notes: Vec<_> = self.files.values().cloned().collect();
            notes.sort_by(|a, b| a.0.cmp(&b.0));
            // A reader that moves a note by link and unlink leaves it in both folders for a moment.
            notes.dedup_by(|a, b| a.0 == b.0);
            notes
        });
        sorted.iter().map(|stored| &stored.1)
    }
}
