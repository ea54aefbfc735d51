//! Register_Test, Accept_Test and Unregister_Test: a program that no scheduler has started serves
//! its own user's next request for a TP.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use multitrans_sdk::internal::{has_registered_test, register_test, unregister_test};
use multitrans_sdk::{Error, ErrorKind, Shell};

use super::{Stage, Tp, atb, process, started, tp};
use crate::destinations::is_partner;
use crate::failure::{Failure, Result, code, fail, lock, try_lock};
use crate::recovery::Recovery;

/// These have the meanings that APPC/MVS gives them for Accept_Test.
mod test {
    pub const WRONG_STATE: i32 = 4;
    pub const NO_SCHEDULER: i32 = 8;
    pub const FAILURE: i32 = 16;
    pub const NOT_ALLOWED: i32 = 20;
    pub const CANCELLED: i32 = 24;
    pub const IN_CONVERSATION: i32 = 28;
}

const NOT_REGISTERED: &str = "no test is registered; call ATBTER1";

fn failure(error: Error) -> Failure {
    let code = match error.kind() {
        ErrorKind::State => test::WRONG_STATE,
        ErrorKind::Unreachable => test::NO_SCHEDULER,
        ErrorKind::NotAllowed
        | ErrorKind::UnknownTp
        | ErrorKind::Disabled
        | ErrorKind::Parameter => test::NOT_ALLOWED,
        _ => test::FAILURE,
    };
    Failure::from(error).with_code(code)
}

pub fn register(tp: String, lu: &str) -> Result {
    if process::has_link() || started().is_some_and(|_| TESTS.load(SeqCst) == 0) {
        return fail(test::WRONG_STATE, "this process is a TP's shell already");
    }
    if !lu.is_empty() && is_partner(lu).map_err(failure)? {
        return fail(test::NOT_ALLOWED, "only a TP on this host can be tested");
    }
    register_test(tp).map_err(failure)
}

/// How many tests this process has begun to accept.
static TESTS: AtomicU32 = AtomicU32::new(0);

/// Waits for the request, and returns the TP's ID. Later requests go to the installed program.
pub fn accept() -> Result<[u8; 8]> {
    if !has_registered_test() {
        return fail(test::WRONG_STATE, NOT_REGISTERED);
    }
    if started().is_some_and(is_busy) {
        let text = "the last test's conversation is still open, or another thread waits in ATBTEA1";
        return fail(test::IN_CONVERSATION, text);
    }
    let number = TESTS.fetch_add(1, SeqCst) + 1;
    let offered = offer_request();
    match (offered, unregister_test()) {
        (Ok(()), _) => Ok((u64::from(std::process::id()) << 32 | u64::from(number)).to_be_bytes()),
        (Err(_), false) => fail(test::CANCELLED, "ATBTEU1 has cancelled the test"),
        (Err(failure), true) if failure.code == atb::MUST_END => {
            fail(test::NO_SCHEDULER, "the scheduler has stopped")
        }
        (Err(failure), true) => Err(failure.with_code(test::FAILURE)),
    }
}

fn is_busy(tp: &Tp) -> bool {
    let Ok(_state) = try_lock(&tp.state, test::IN_CONVERSATION) else {
        return true;
    };
    let mut shell = lock(tp.shell);
    (shell.transaction()).is_some_and(|request| request.state() != multitrans_sdk::State::Reset)
}

fn offer_request() -> Result {
    let is_first = started().is_none();
    let tp = tp(test::FAILURE)?;
    let mut state = try_lock(&tp.state, test::IN_CONVERSATION)?;
    if !is_first {
        // Each test has a link of its own.
        state.end_request();
        let shell = Shell::start()?;
        (state.stage, state.recovery) = (Stage::NeverAsked, Recovery::new(&shell));
        *lock(tp.shell) = shell;
    }
    loop {
        match state.next_request(tp.shell, false) {
            Err(failure) if failure.code == atb::NO_WORK => {}
            result => return result,
        }
    }
}

pub fn unregister(return_to_program: i32) -> Result {
    if !matches!(return_to_program, 0 | 1) {
        return fail(code::PARAMETER_CHECK, "return_to_program is 0 or 1");
    }
    match unregister_test() {
        true => Ok(()),
        false => fail(test::WRONG_STATE, NOT_REGISTERED),
    }
}
