//! The process as a TP: Get_Transaction, Return_Transaction and Accept_Conversation.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};

use multitrans_sdk::{Outcome, Schedule, Shell, Transaction};

use crate::characteristics::Characteristics;
use crate::conversation::Conversation;
use crate::failure::{Failure, Result, claim, code, fail, lock};
use crate::process;
use crate::syncpoint::Recovery;
use crate::table::{self, Id};

/// The codes of ATBGTRN and ATBRTRN.
mod atb {
    pub const NOT_RESTORED: i32 = 4;
    pub const NO_WORK: i32 = 8;
    pub const NOT_SCHEDULED: i32 = 16;
    pub const SYSTEM_ERROR: i32 = 20;
    pub const IN_PROGRESS: i32 = 24;
    pub const MUST_END: i32 = 28;
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    NeverAsked,
    /// There is a request, which cmaccp has yet to accept.
    Offered,
    Accepted,
    Returned,
}

/// Whoever moves from one request to the next holds this. Locks are taken in this order: the
/// course, a conversation, the shell.
pub struct Course {
    stage: Stage,
    pub recovery: Recovery,
}

struct Tp {
    course: Mutex<Course>,
    shell: Mutex<Shell>,
}

static TP: OnceLock<multitrans_sdk::Result<Tp>> = OnceLock::new();

static OWES_DEALLOCATION: AtomicBool = AtomicBool::new(false);

/// The end of a durable request's conversation would complete it, and CPI-C programs work and
/// commit after cmdeal. So that end waits for a commit, or for the end of the request.
pub fn postpone_deallocation() {
    OWES_DEALLOCATION.store(true, Ordering::Relaxed);
}

pub fn deallocate_if_postponed(request: &mut Transaction<'_>) {
    if OWES_DEALLOCATION.swap(false, Ordering::Relaxed) {
        request.set_nonblocking(false);
        // The queue hears of a failure from the scheduler.
        let _ = request.deallocate();
    }
}

pub fn start() -> Result {
    tp(atb::NOT_SCHEDULED).map(drop)
}

fn tp(otherwise: i32) -> Result<&'static Tp> {
    if TP.get().is_none() && !process::has_link() {
        let text = "a multitrans scheduler must start a TP; name it as the `program` of a profile";
        return fail(otherwise, text);
    }
    let started = TP.get_or_init(|| {
        let shell = Shell::start()?;
        process::end_shell_at_exit();
        let (stage, recovery) = (Stage::NeverAsked, Recovery::new(&shell));
        Ok(Tp {
            course: Mutex::new(Course { stage, recovery }),
            shell: Mutex::new(shell),
        })
    });
    let failed = |error: &multitrans_sdk::Error| Failure::from(error.clone());
    let failed = |error| failed(error).with_code(atb::SYSTEM_ERROR);
    started.as_ref().map_err(failed)
}

fn started() -> Option<&'static Tp> {
    TP.get()?.as_ref().ok()
}

pub fn with_request<T>(call: impl FnOnce(&mut Transaction<'_>) -> T) -> Option<T> {
    let mut shell = lock(&started()?.shell);
    shell.transaction().map(|mut request| call(&mut request))
}

/// `None` unless the process is a TP with a request in hand.
pub fn course_in_request() -> Result<Option<MutexGuard<'static, Course>>> {
    let course = started().map(|tp| claim(&tp.course, code::OPERATION_NOT_ACCEPTED));
    let in_request =
        |course: &MutexGuard<Course>| matches!(course.stage, Stage::Offered | Stage::Accepted);
    Ok(course.transpose()?.filter(in_request))
}

impl Course {
    fn end_request(&mut self) {
        self.stage = Stage::Returned;
        self.recovery.end_request();
        table::end_request();
        if OWES_DEALLOCATION.load(Ordering::Relaxed) {
            with_request(deallocate_if_postponed);
        }
    }

    fn next_request(&mut self, shell: &Mutex<Shell>, generic: bool) -> Result {
        loop {
            self.end_request();
            let mut shell = lock(shell);
            let outcome = match generic {
                true => shell.accept(),
                false => shell.get_transaction(),
            };
            let outcome = outcome.map_err(|it| Failure::from(it).with_code(atb::SYSTEM_ERROR))?;
            let mut request = match outcome {
                Outcome::Request(request) => request,
                Outcome::MustEnd => return fail(atb::MUST_END, "the shell is to end"),
                Outcome::NoWork | Outcome::Event(_) => return fail(atb::NO_WORK, "no work came"),
            };
            request.set_nonblocking(true);
            match self.recovery.begin_request(&mut request) {
                Ok(()) => break,
                // The program's work would be outside the transaction, so it never sees this one.
                Err(failure) => {
                    self.recovery.end_request();
                    request.abend(&failure.text);
                }
            }
        }
        self.stage = Stage::Offered;
        table::begin_request();
        Ok(())
    }
}

pub fn get_transaction() -> Result {
    let tp = tp(atb::NOT_SCHEDULED)?;
    claim(&tp.course, atb::IN_PROGRESS)?.next_request(&tp.shell, false)
}

pub fn return_transaction() -> Result {
    let tp = tp(atb::NOT_SCHEDULED)?;
    let mut course = claim(&tp.course, atb::IN_PROGRESS)?;
    course.end_request();
    let returned = lock(&tp.shell).return_transaction();
    returned.map_err(|error| Failure::from(error).with_code(atb::NOT_RESTORED))
}

/// At exit, which may come from a signal handler in the middle of a call.
pub fn return_unless_busy() -> Result {
    let tp = tp(atb::NOT_SCHEDULED)?;
    let mut course = claim(&tp.course, atb::IN_PROGRESS)?;
    let mut shell = claim(&tp.shell, atb::IN_PROGRESS)?;
    course.recovery.end_request();
    if let Some(mut request) = shell.transaction() {
        deallocate_if_postponed(&mut request);
    }
    Ok(shell.return_transaction()?)
}

pub fn accept() -> Result<Id> {
    let tp = tp(code::STATE_CHECK)?;
    let mut course = claim(&tp.course, code::STATE_CHECK)?;
    if course.stage == Stage::NeverAsked {
        // Without ATBGTRN a multi-trans shell keeps its generic ID. Other shells are the caller.
        let generic = lock(&tp.shell).schedule() == Schedule::MultiTrans;
        while let Err(failure) = course.next_request(&tp.shell, generic) {
            match failure.code {
                atb::NO_WORK => {}
                atb::MUST_END => break,
                _ => return Err(failure),
            }
        }
    }
    let mut shell = lock(&tp.shell);
    let mut characteristics = Characteristics::default();
    characteristics.address.tp = Some(shell.tp().to_owned());
    let Some(request) = shell
        .transaction()
        .filter(|_| course.stage == Stage::Offered)
    else {
        return fail(
            code::STATE_CHECK,
            "there is no conversation to accept; call ATBGTRN",
        );
    };
    let options = request.options();
    (characteristics.basic, characteristics.confirm) = (options.basic, options.confirm);
    characteristics.user = request
        .user()
        .map(|user| user.name.clone())
        .unwrap_or_default();
    let is_durable = options.tag != 0 && !options.basic;
    let id = table::add(|cancelled| Conversation::inbound(characteristics, is_durable, cancelled))?;
    course.stage = Stage::Accepted;
    Ok(id)
}
