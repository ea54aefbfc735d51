//! Everything beyond the local socket: HTTP, remote partners over TLS, and metrics.
//!
//! The gateway is an unprivileged process with one event loop, and one more SDK caller. The relay
//! is the shell that calls a partner's gateway on behalf of local programs.
#![forbid(unsafe_code)]

mod account;
mod clients;
mod conversations;
mod http;
mod listen;
mod monitor;
mod partner;
mod rules;
mod serve;
mod tls;

pub use partner::relay::{Route, relay};
pub use serve::serve;
pub use tls::Credentials;
