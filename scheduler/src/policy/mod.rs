//! Who runs where, and when. Events and the time go in, actions come out; there is no I/O and no
//! clock. Each class is a state machine of its own.

mod class;
mod enforcement;
mod placement;
mod queue;
mod shell;
#[cfg(test)]
mod tests;
mod upkeep;

use std::collections::BTreeSet;
use std::time::Duration;

pub use class::Class;
use multitrans_profiles::{Limits, Recycle};
use multitrans_protocol::Error;
use multitrans_protocol::link::Leave;
pub use shell::Phase;

/// Time on the monotonic clock.
pub type Time = Duration;
/// A conversation's number, from its arrival to its end.
pub type RequestId = u64;
pub type Uid = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ClassId(pub usize);

/// Stays the same across reloads for as long as the TP's shells can stand in for each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TpId {
    pub class: ClassId,
    pub serial: u64,
}

/// Never reused, so that a late report misleads nobody. The class is in the upper bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ShellId(pub u64);

impl ShellId {
    const CLASS_SHIFT: u32 = 40;

    pub fn class(self) -> ClassId {
        ClassId((self.0 >> Self::CLASS_SHIFT) as usize)
    }
}

/// Shells that can serve the same requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pool {
    pub tp: TpId,
    /// The serial number of the account that they belong to, unless callers share them.
    pub owner: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// Warm, and shared by all callers.
    Shared,
    /// Warm, and one user's.
    PerUser,
    /// Serves one conversation.
    OneShot,
    /// One user's, and starts a program for each conversation. Cheap to start, and to end.
    Launcher,
}

#[derive(Clone, Debug)]
pub struct Tp {
    pub id: TpId,
    pub kind: Kind,
    /// Rises when running shells are to be replaced.
    pub version: u64,
    pub limits: Limits,
    pub recycle: Recycle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub id: RequestId,
    pub user: Uid,
    pub pool: Pool,
    /// Older shells' ceilings do not hold this user.
    pub min_version: u64,
    /// It comes from inside one of the user's conversations, which can't end before it does.
    pub nested: bool,
    pub arrived: Time,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Start {
        shell: ShellId,
        pool: Pool,
        for_request: Option<RequestId>,
    },
    Offer {
        shell: ShellId,
        request: RequestId,
    },
    /// Take the offer back if the shell has not begun it, and then call [`Class::recalled`].
    Recall {
        shell: ShellId,
        request: RequestId,
    },
    Refuse {
        request: RequestId,
        error: Error,
    },
    Allow {
        shell: ShellId,
        leave: Leave,
    },
    /// Fail the shell's conversation.
    Interrupt {
        shell: ShellId,
        error: Error,
    },
    /// Ask the kernel what the shell uses, and call [`Class::measured`].
    Measure(ShellId),
    End(ShellId),
    Kill(ShellId),
}

/// All classes, and when each next needs attention.
#[derive(Debug, Default)]
pub struct Policy {
    classes: Vec<Class>,
    touched: BTreeSet<ClassId>,
    alarms: BTreeSet<(Time, ClassId)>,
    /// The one entry that each class has in `alarms`. It may be early, and is never late.
    alarm_of: Vec<Option<Time>>,
    unsettled: BTreeSet<ClassId>,
}

impl Policy {
    pub fn classes(&self) -> &[Class] {
        &self.classes
    }

    /// For an event. The class makes its plans at the next [`Self::advance`].
    pub fn class(&mut self, id: ClassId) -> &mut Class {
        while self.classes.len() <= id.0 {
            self.classes.push(Class::new(ClassId(self.classes.len())));
            self.alarm_of.push(None);
        }
        self.touched.insert(id);
        &mut self.classes[id.0]
    }

    pub fn advance(&mut self, now: Time, actions: &mut Vec<Action>) {
        while let Some(&(due, id)) = self.alarms.first().filter(|(due, _)| *due <= now) {
            self.alarms.remove(&(due, id));
            self.alarm_of[id.0] = None;
            self.touched.insert(id);
        }
        while let Some(id) = self.touched.pop_first() {
            let class = &mut self.classes[id.0];
            let alarm = &mut self.alarm_of[id.0];
            if let Some(due) = class
                .plan(now, actions)
                .filter(|&due| alarm.is_none_or(|set| due < set))
            {
                alarm.replace(due).map(|set| self.alarms.remove(&(set, id)));
                self.alarms.insert((due, id));
            }
            match class.awaits_reports() {
                true => self.unsettled.insert(id),
                false => self.unsettled.remove(&id),
            };
        }
    }

    pub fn next_alarm(&self) -> Option<Time> {
        self.alarms.first().map(|&(due, _)| due)
    }

    /// Whether some request is waiting for what a shell reports next.
    pub fn awaits_reports(&self) -> bool {
        !self.unsettled.is_empty()
    }
}
