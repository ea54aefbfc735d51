//! Deadlines and limits, for requests, conversations and shells.

use std::time::Duration;

use humantime::format_duration;
use multitrans_protocol::{Error, ErrorKind};

use super::class::Class;
use super::placement::STALL;
use super::shell::Phase;
use super::{Action, ShellId, Time};

/// How long a shell that was told to end has for its clean-up.
pub const CLEAN_UP_TIME: Duration = Duration::from_secs(10);
/// How long a shell has to leave a conversation that was failed while it waited for the caller.
const RECOVERY_TIME: Duration = Duration::from_secs(2);
/// How often a shell with a CPU or size limit is measured.
const MEASURING_INTERVAL: Duration = Duration::from_millis(50);

fn over_limit(what: &str, key: &str, limit: Duration) -> Error {
    ErrorKind::TimedOut.because(format!(
        "{what} the profile's `limits.{key}` of {}",
        format_duration(limit)
    ))
}

impl Class {
    pub(super) fn expire_requests(&mut self, now: Time) {
        let timeout = self.settings.queue_timeout;
        let oldest = |class: &Self| class.queue.lanes().map(|lane| lane[0].arrived).min();
        while oldest(self).is_some_and(|arrived| self.is_due(arrived + timeout, now)) {
            let error = ErrorKind::QueueTimeout.because(format!(
                "class {} had no shell for the request within its queue_timeout of {}",
                self.name,
                format_duration(timeout)
            ));
            self.queue.remove_with(|lane| {
                while let Some(request) =
                    lane.pop_front_if(|request| request.arrived + timeout <= now)
                {
                    self.actions.push(Action::Refuse {
                        request: request.id,
                        error: error.clone(),
                    });
                }
            });
        }
    }

    pub(super) fn enforce_limits(&mut self, now: Time) {
        for index in 0..self.shells.len() {
            if !self.shells[index].killed {
                self.recall_stalled_offers(index, now);
                self.measure_if_due(index, now);
                self.enforce_deadline(index, now);
            }
        }
    }

    fn recall_stalled_offers(&mut self, index: usize, now: Time) {
        let shell = &self.shells[index];
        let Some(first) = shell.offers.iter().find(|offer| !offer.recalling) else {
            return;
        };
        // A shell that is ready takes its first offer as soon as it gets a core.
        if shell.phase != Phase::Ready && self.is_due(first.at.max(shell.since) + STALL, now) {
            self.recall_offers(index);
        }
    }

    fn recall_offers(&mut self, index: usize) {
        let shell = &mut self.shells[index];
        for offer in shell.offers.iter_mut().filter(|offer| !offer.recalling) {
            offer.recalling = true;
            self.actions.push(Action::Recall {
                shell: shell.id,
                request: offer.request.id,
            });
        }
    }

    fn enforce_deadline(&mut self, index: usize, now: Time) {
        let shell = &self.shells[index];
        let (limits, since) = (shell.tp.limits.clone(), shell.since);
        let deadline = match shell.phase {
            Phase::Starting => Some(since + limits.start_timeout),
            Phase::Ready if !shell.offers.is_empty() => {
                Some(shell.offers[0].at.max(since) + limits.start_timeout)
            }
            Phase::Ready | Phase::Away if !shell.is_live() => shell
                .ending
                .map(|ending| ending + CLEAN_UP_TIME)
                .max(shell.finished.map(|at| at + CLEAN_UP_TIME)),
            Phase::Ready => None,
            Phase::Away => Some(since + limits.conversation_timeout),
            Phase::Running(run) if run.interrupted_at.is_some() => {
                run.interrupted_at.map(|at| at + RECOVERY_TIME)
            }
            Phase::Running(run) => {
                let crowding = self.crowded_out.is_some_and(|user| user != run.user);
                let (key, idle) =
                    match crowding && limits.contended_idle_timeout < limits.idle_timeout {
                        true => ("contended_idle_timeout", limits.contended_idle_timeout),
                        false => ("idle_timeout", limits.idle_timeout),
                    };
                if self.is_due(since + limits.conversation_timeout, now) {
                    let error = over_limit(
                        "the conversation ran past",
                        "conversation_timeout",
                        limits.conversation_timeout,
                    );
                    self.interrupt_for_good(index, error, now);
                } else if run
                    .silent_since
                    .is_some_and(|silent| self.is_due(silent + idle, now))
                {
                    self.interrupt(
                        index,
                        over_limit("the caller kept the TP waiting past", key, idle),
                        now,
                    );
                    // One freed shell is enough for now.
                    self.crowded_out = None;
                }
                None
            }
        };
        if deadline.is_some_and(|deadline| self.is_due(deadline, now)) {
            self.kill(index, now);
        }
    }

    fn measure_if_due(&mut self, index: usize, now: Time) {
        let shell = &self.shells[index];
        let (at, served) = shell.measured;
        let due = match shell.phase {
            Phase::Running(_) if shell.tp.limits.cpu.is_some() => at.max(shell.since),
            Phase::Ready if shell.tp.recycle.size.is_some() && shell.served > served => at,
            Phase::Starting | Phase::Ready | Phase::Away | Phase::Running(_) => return,
        };
        if self.is_due(due + MEASURING_INTERVAL, now) {
            let shell = &mut self.shells[index];
            shell.measured = (now, shell.served - u64::from(shell.run().is_some()));
            self.actions.push(Action::Measure(shell.id));
        }
    }

    /// `cpu` is all that the shell and its children have used.
    pub fn measured(&mut self, id: ShellId, cpu: Duration, resident: u64, now: Time) {
        let Some(index) = self.shells.iter().position(|shell| shell.id == id) else {
            return;
        };
        let shell = &mut self.shells[index];
        shell.outdated |=
            shell.is_live() && shell.tp.recycle.size.is_some_and(|most| resident > most);
        if let Some(limit) = shell.tp.limits.cpu
            && let Some(run) = shell.run_mut()
            && cpu.saturating_sub(*run.cpu_base.get_or_insert(cpu)) > limit
        {
            self.interrupt_for_good(
                index,
                over_limit("the conversation used more CPU time than", "cpu", limit),
                now,
            );
        }
    }

    /// A shell that waits for its caller gets the error, and stays warm. Any other must be killed.
    pub(super) fn interrupt(&mut self, index: usize, error: Error, now: Time) {
        let shell = &mut self.shells[index];
        match shell.run_mut().filter(|run| run.silent_since.is_some()) {
            Some(run) => {
                run.interrupted_at = Some(now);
                self.actions.push(Action::Interrupt {
                    shell: shell.id,
                    error,
                });
                self.is_due(now + RECOVERY_TIME, now);
            }
            None => self.interrupt_for_good(index, error, now),
        }
    }

    fn interrupt_for_good(&mut self, index: usize, error: Error, now: Time) {
        self.actions.push(Action::Interrupt {
            shell: self.shells[index].id,
            error,
        });
        self.kill(index, now);
    }

    fn kill(&mut self, index: usize, now: Time) {
        self.recall_offers(index);
        let shell = &mut self.shells[index];
        (shell.killed, shell.outdated) = (true, false);
        shell.ending.get_or_insert(now);
        self.actions.push(Action::Kill(shell.id));
    }

    /// Ends everything at once: a drain has run out of time.
    pub fn abort(&mut self, error: &Error, now: Time) {
        for index in 0..self.shells.len() {
            self.interrupt_for_good(index, error.clone(), now);
        }
    }
}
