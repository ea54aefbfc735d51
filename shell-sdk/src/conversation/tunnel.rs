//! What a gateway needs to carry a conversation to another host. Use these in place of the verbs.

use super::{Conversation, Role};
use crate::{Error, ErrorKind, Result};

#[doc(hidden)]
impl Conversation {
    /// Appends the partner's frames, until `frames` has `enough` bytes. Frames may come together
    /// with the error that ends the conversation, which is `Deallocated` for a normal end.
    pub fn export_frames(&mut self, frames: &mut Vec<u8>, enough: usize) -> Result<()> {
        self.run(|endpoint| endpoint.export(frames, enough))
    }

    /// Passes whole frames to the partner, and returns how many bytes of them found room.
    pub fn import_frames(&mut self, frames: &[u8]) -> Result<usize> {
        self.run(|endpoint| endpoint.import(frames))
    }

    /// Whether the partner will neither send nor read anything more.
    pub fn is_deserted(&self) -> bool {
        self.endpoint.is_deserted()
    }

    /// Ends the conversation as it ended on the other host. Only a TP can pass on an error's kind.
    pub fn end_as(&mut self, verdict: &Error, exit_status: u8) {
        if verdict.kind() == ErrorKind::Deallocated && matches!(self.role, Role::Tp(_)) {
            self.endpoint.leave();
            self.close(None);
        } else {
            self.end_abnormally(verdict.kind(), verdict.detail(), exit_status);
        }
    }
}
