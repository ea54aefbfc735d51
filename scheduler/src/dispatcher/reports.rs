//! Reads what shells report. A user can debug their own shell, so nothing in a report is trusted
//! beyond that user's own affairs.

use std::sync::Arc;
use std::time::Duration;

use multitrans_os::{clock, socket};
use multitrans_protocol::ErrorKind;
use multitrans_protocol::link::{Report, SessionId};

use super::{Dispatcher, REPORT_INTERVAL};
use crate::admission::{Account, Grant};
use crate::policy::{RequestId, ShellId, Time};
use crate::supervisor::standing;

/// More than the ring holds, so that only a shell which floods it is cut short.
const REPORTS_AT_ONCE: usize = 1 << 16;

/// How long a follow-on has waited is its caller's word. One that waits for long comes to us.
const MOST_UNSEEN_WAIT: Duration = Duration::from_millis(10);

/// The conversation that a shell is running.
pub struct Conversation {
    pub id: RequestId,
    pub session: SessionId,
    pub grant: Arc<Grant>,
    pub payer: Arc<Account>,
    pub started: Time,
    pub queue_time: Duration,
    /// Its fault and its bytes in and out, once the shell has reported them.
    pub ended: Option<(Option<ErrorKind>, u64, u64)>,
    pub interrupted: Option<ErrorKind>,
}

impl Dispatcher {
    pub(super) fn attend(&mut self, id: ShellId) {
        if self
            .shells
            .get_mut(&id)
            .is_some_and(|shell| shell.attended.replace(self.now).is_none())
        {
            self.attended.push(id);
        }
    }

    pub(super) fn on_link(&mut self, id: ShellId) {
        let Some(shell) = self.shells.get(&id) else {
            return;
        };
        if !socket::absorb_wakes(&shell.socket) {
            self.poller.remove(&shell.socket);
        }
        self.attend(id);
    }

    pub(super) fn on_output(&mut self, id: ShellId) {
        let Some(shell) = self.shells.get_mut(&id) else {
            return;
        };
        if shell.output.read(&shell.link) == Some(0) {
            self.poller.remove(&shell.output);
            // If it lives on, then a caller's program has shut its output for everyone.
            self.policy.class(id.class()).spoiled(id);
        }
        // Reports first: they say where one conversation's output ends.
        self.read_reports(id);
        if let Some(shell) = self.shells.get_mut(&id) {
            self.books.log_progress(shell);
        }
    }

    pub(super) fn has_awaited_reports(&self) -> bool {
        let has_rung =
            |id: &ShellId| self.shells[id].link.own_bell().mark() != self.shells[id].mark;
        self.policy.awaits_reports() && self.attended.iter().any(has_rung)
    }

    /// Asks to be woken by the shells that we will not poll. False if one has news already.
    pub(super) fn arm_shells(&mut self) -> bool {
        let (awaited, mut quiet) = (self.policy.awaits_reports(), true);
        self.attended.retain(|id| {
            let shell = self.shells.get_mut(id).expect("attended shells exist");
            let resting = shell.tickets.is_empty()
                && shell
                    .attended
                    .is_none_or(|heard| heard + REPORT_INTERVAL <= self.now);
            if (awaited || resting) && !shell.link.own_bell().arm(shell.mark) {
                quiet = false;
            } else if resting {
                shell.attended = None;
            }
            shell.attended.is_some()
        });
        quiet
    }

    pub(super) fn read_attended_reports(&mut self) {
        let mut index = 0;
        while let Some(&id) = self.attended.get(index) {
            self.read_reports(id);
            index += 1;
        }
    }

    pub(super) fn read_all_reports(&mut self) {
        for id in self.shells.keys().copied().collect::<Vec<_>>() {
            self.read_reports(id);
        }
    }

    pub(super) fn read_reports(&mut self, id: ShellId) {
        for count in 0..REPORTS_AT_ONCE {
            let shell = self.shells.get_mut(&id);
            let Some(shell) = shell.filter(|shell| shell.process.is_some()) else {
                return;
            };
            if count == 0 {
                shell.mark = shell.link.own_bell().mark();
            }
            let understood = match shell.link.receive() {
                _ if shell.discredited => return,
                Ok(None) => return,
                Ok(Some(report)) => self.on_report(id, report).is_some(),
                Err(_) => false,
            };
            if count == 0 {
                self.attend(id);
            }
            if let Some(shell) = self.shells.get_mut(&id).filter(|_| !understood) {
                tracing::warn!(
                    tp = shell.blueprint.profile.name,
                    "a shell broke the protocol"
                );
                shell.discredited = true;
                shell.kill();
            }
        }
    }

    /// A time that a shell names, kept within what is possible.
    fn believe(&mut self, nanoseconds: u64) -> Time {
        let time = Duration::from_nanos(nanoseconds);
        if time > self.now {
            self.now = clock::now();
        }
        time.min(self.now)
    }

    /// `None` if no honest shell would report this now.
    fn on_report(&mut self, id: ShellId, report: Report) -> Option<()> {
        let shell = self.shells.get_mut(&id)?;
        let between_conversations = shell.conversation.is_none().then_some(());
        match report {
            Report::Ready | Report::Away => {
                between_conversations?;
                if !std::mem::replace(&mut shell.has_asked_for_work, true) && shell.is_shared() {
                    shell.standing = standing(shell.process.as_ref()?.pid);
                }
                self.policy
                    .class(id.class())
                    .freed(id, report == Report::Ready, self.now);
            }
            Report::Overhead(reading) => {
                between_conversations?;
                self.books.overhead(shell, reading, self.now);
            }
            Report::Arrears(cpu) => {
                between_conversations?;
                let (payer, cpu) = (shell.last_payer.clone()?, Duration::from_nanos(cpu));
                self.books.arrears(shell, &payer, cpu, self.now);
            }
            Report::Started {
                session,
                at,
                follow_on,
                generic,
                switch,
            } => {
                between_conversations?;
                let class = self.policy.class(id.class());
                (follow_on.is_none() || !class.shell(id)?.has_overstayed(self.now)).then_some(())?;
                if let Some(took) = switch.filter(|_| shell.is_shared()) {
                    class.switched(shell.blueprint.tp.id, Duration::from_nanos(took.into()));
                }
                let at = self.believe(at);
                self.on_start(id, session, at, follow_on, generic)?;
            }
            Report::Switching(session) => {
                between_conversations?;
                let user = shell.attached.get(&session)?.session.grant.account.user.uid;
                self.policy.class(id.class()).exposed(id, user, self.now);
            }
            Report::Skipped(session) => {
                let ticket = shell
                    .tickets
                    .pop_front_if(|ticket| ticket.session.id == session)?;
                if let Some(request) = ticket.request {
                    self.policy.class(id.class()).skipped(id, request);
                    self.forget_request(request);
                    self.close_session(&ticket.session);
                }
            }
            Report::Silent => self.policy.class(id.class()).set_silent(id, Some(self.now)),
            Report::Resumed => self.policy.class(id.class()).set_silent(id, None),
            Report::Ended {
                fault,
                bytes_in,
                bytes_out,
            } => {
                shell.conversation.as_mut()?.ended = Some((fault, bytes_in, bytes_out));
            }
            Report::Finished { at, reading, ready } => {
                shell.conversation.as_ref()?;
                let at = self.believe(at);
                let shell = self.shells.get_mut(&id)?;
                self.books.finish_conversation(
                    shell,
                    at,
                    Duration::from_nanos(reading.cpu),
                    reading.output,
                );
                self.policy.class(id.class()).freed(id, ready, at);
            }
            Report::PassedOn(session) => {
                shell.attached.get(&session)?;
                self.passed_on.push(session);
            }
            Report::Detached(session) => {
                let attached = shell.attached.get_mut(&session)?;
                attached.copies -= 1;
                if attached.copies == 0 {
                    shell.attached.remove(&session);
                }
            }
        }
        Some(())
    }

    fn on_start(
        &mut self,
        id: ShellId,
        session: SessionId,
        at: Time,
        follow_on: Option<u64>,
        generic: bool,
    ) -> Option<()> {
        let shell = self.shells.get_mut(&id)?;
        let (attached, mut offered) = (shell.attached.get_mut(&session)?, None);
        if follow_on.is_none() {
            let ticket = shell
                .tickets
                .pop_front_if(|ticket| ticket.session.id == session)?;
            offered = ticket.request;
            attached.served = Some(ticket.generation);
        }
        let session = attached.served.map(|_| &attached.session)?;
        let (request, queue_time) = match offered {
            Some(request) => {
                self.pending.remove(&request);
                (
                    request,
                    session
                        .pending
                        .take()
                        .map_or(Duration::ZERO, |(_, arrived)| at.saturating_sub(arrived)),
                )
            }
            None => {
                self.last_request += 1;
                let waited = Duration::from_nanos(follow_on.unwrap_or(0));
                (self.last_request, waited.min(MOST_UNSEEN_WAIT))
            }
        };
        let grant = session.grant.clone();
        grant.note_use();
        self.sessions.note_use(session, at);
        self.policy
            .class(id.class())
            .started(id, request, grant.account.user.uid, at);
        let payer = if generic {
            shell.owner.clone()
        } else {
            grant.account.clone()
        };
        shell.conversation = Some(Conversation {
            id: request,
            session: session.id,
            grant,
            payer,
            started: at,
            queue_time,
            ended: None,
            interrupted: None,
        });
        if self.stopping.is_some() {
            let session = session.clone();
            self.close_session(&session);
        }
        Some(())
    }
}
