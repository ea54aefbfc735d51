//! How a developer has their own requests for a TP served by a process that they start themselves.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::link::Schedule;

/// A diversion's number. It is no secret: only its own user can use it.
pub type DiversionId = u64;

const MARKER_PREFIX: &str = "dev.";

/// The value of [`crate::link::SHELL_VARIABLE`] that has a program serve this diversion.
pub fn marker(id: DiversionId) -> String {
    format!("{MARKER_PREFIX}{id}")
}

/// Undoes [`marker`]. Returns `None` for the marker of a shell that a scheduler has started.
pub fn parse_marker(marker: &str) -> Option<DiversionId> {
    marker.strip_prefix(MARKER_PREFIX)?.parse().ok()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DiversionHello {
    /// Answered by `Result<Registered>`. The diversion lasts until the connection closes, which
    /// meanwhile carries [`Notice`]s.
    Register(Registration),
    /// Answered by `Result<()>`, with a shell's link. The process counts as that shell until the
    /// connection closes.
    Accept(DiversionId),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Registration {
    pub tp: String,
    /// `None` means the profile's or, if there is no profile, `per-user`.
    pub schedule: Option<Schedule>,
    /// The process is the launcher of an unchanged program.
    pub stdio: bool,
    /// `None` means the user's home.
    pub working_directory: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registered {
    pub id: DiversionId,
    /// The TP's own name.
    pub tp: String,
    pub user: String,
    pub schedule: Schedule,
    /// Requests that a gateway or another TP makes for the user are diverted too.
    pub includes_indirect: bool,
}

/// Each is answered by a `bool`: whether a process has taken a request since the last notice.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    /// The program is about to be started. Requests wait for it.
    Starting,
    /// The program has ended. If it took no request, requests are refused until it starts again.
    Exited,
}
