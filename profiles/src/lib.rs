//! Configuration, TP profiles and side information: text in, checked values out.

mod config;
mod profile;

pub use config::{Class, Config, Destination, LogFormat};
pub use profile::{Io, KeepLog, Level, Limits, Profile, Recycle, Schedule};
