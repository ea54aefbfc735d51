//! Each function feeds its input to a parser, and panics if a rule is broken. It returns how much
//! was accepted, so that a test can tell that inputs get past the first check.

mod conversation;
mod messages;

pub use conversation::{frames, session};
pub use messages::{control, remote};
