//! Makes this process a shell although no scheduler has started it: under `multitrans dev`, or after
//! Register_Test.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use multitrans_client::default_socket;
use multitrans_client::diversion::Diversion;
use multitrans_os::private::PrivateFd;
use multitrans_protocol::diversion::{DiversionId, Registration, parse_marker};
use multitrans_protocol::link::SHELL_VARIABLE;

use crate::{ErrorKind, Result};

/// The diversion that this process has registered for itself.
static REGISTERED: Mutex<Option<Diversion>> = Mutex::new(None);
/// Whether this process is the shell that its environment asks for.
static HAS_ACCEPTED: AtomicBool = AtomicBool::new(false);

fn registered() -> MutexGuard<'static, Option<Diversion>> {
    REGISTERED.lock().unwrap_or_else(PoisonError::into_inner)
}

fn of_environment() -> Option<DiversionId> {
    parse_marker(&std::env::var(SHELL_VARIABLE).ok()?)
}

/// Whether [`register_test`] is in force.
pub fn has_registered_test() -> bool {
    registered().is_some()
}

/// Whether [`crate::Shell::start`] would serve a diversion.
pub fn is_diverted() -> bool {
    has_registered_test() || of_environment().is_some()
}

/// Returns the link and the connection of a new shell, or `None` if there is no diversion to serve.
pub fn accept() -> Result<Option<(OwnedFd, PrivateFd)>> {
    let own = registered().as_ref().map(|it| it.registered.id);
    // A second shell would wait for the first to end.
    let id = own.or_else(|| of_environment().filter(|_| !HAS_ACCEPTED.swap(true, SeqCst)));
    id.map(|id| multitrans_client::diversion::accept(&default_socket(), id))
        .transpose()
}

/// Diverts this user's requests for `tp` to the next shell that this process starts.
pub fn register_test(tp: String) -> Result<()> {
    let mut registered = registered();
    if registered.is_some() {
        return Err(ErrorKind::State.because("this process has registered a test already"));
    }
    let registration = Registration {
        tp,
        ..Registration::default()
    };
    *registered = Some(Diversion::register(&default_socket(), registration)?);
    Ok(())
}

/// Undoes [`register_test`]. A conversation under way goes on, and the shell must then end. Returns
/// false if no test was registered.
pub fn unregister_test() -> bool {
    let diversion = registered().take();
    diversion.map(Diversion::end).is_some()
}
