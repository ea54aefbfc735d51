//! The Linux calls behind multitrans. With the C ABI, this crate holds all unsafe code.
#![allow(unsafe_code)]

pub mod capabilities;
pub mod clock;
pub mod directory;
pub mod environment;
pub mod fork;
pub mod futex;
pub mod heap;
pub mod identity;
pub mod inherited;
pub mod namespace;
pub mod pam;
pub mod private;
pub mod shared_memory;
pub mod socket;
pub mod spawn;
pub mod stdio;
mod threads;
pub mod working_directory;
pub mod xa_switch;
