//! Carries out what the policy decides.

use multitrans_protocol::link::Order;
use multitrans_protocol::{Error, ErrorKind};

use super::Dispatcher;
use super::shells::Ticket;
use crate::policy::{Action, RequestId, ShellId};

impl Dispatcher {
    /// Some actions are events in their turn, so this goes on until the policy has nothing to add.
    pub(super) fn act(&mut self) {
        let mut actions = std::mem::take(&mut self.actions);
        loop {
            while let Some(session) = self.passed_on.pop() {
                self.look_at(session);
            }
            self.policy.advance(self.now, &mut actions);
            if actions.is_empty() {
                break;
            }
            for action in actions.drain(..) {
                self.carry_out(action);
            }
        }
        self.actions = actions;
    }

    fn carry_out(&mut self, action: Action) -> Option<()> {
        match action {
            Action::Start {
                shell,
                pool,
                for_request,
            } => self.start_shell(shell, pool, for_request),
            Action::Offer { shell, request } => self.offer(shell, request),
            Action::Recall { shell, request } => self.recall(shell, request),
            Action::Refuse { request, error } => self.refuse(request, &error),
            Action::Allow { shell, leave } => self.shells.get(&shell)?.link.set_leave(leave),
            Action::End(shell) => self.shells.get_mut(&shell)?.order(Order::End),
            Action::Kill(shell) => self.shells.get_mut(&shell)?.kill(),
            Action::Measure(shell) => {
                let process = self.shells.get(&shell)?.process.as_ref()?;
                self.policy.class(shell.class()).measured(
                    shell,
                    process.cpu()?,
                    process.resident()?,
                    self.now,
                );
            }
            Action::Interrupt { shell, error } => {
                let shell = self.shells.get_mut(&shell)?;
                let conversation = shell.conversation.as_mut()?;
                conversation.interrupted = Some(error.kind());
                tracing::info!(
                    tp = shell.blueprint.profile.name,
                    conversation = conversation.id,
                    "{error}"
                );
                let attached = shell.attached.get(&conversation.session)?;
                let (session, generation) = (attached.session.clone(), attached.served?);
                self.fail_conversation(&session, generation, &error);
            }
        }
        Some(())
    }

    fn offer(&mut self, id: ShellId, request: RequestId) {
        let session = self
            .pending
            .get(&request)
            .filter(|session| !session.closed.get());
        let attached = match (self.shells.get_mut(&id), session) {
            (Some(shell), Some(session)) => shell.attach(session).map(|()| {
                let generation = session.generation.get();
                shell.tickets.push_back(Ticket {
                    session: session.clone(),
                    generation,
                    request: Some(request),
                });
                shell.order(Order::Offer(session.id, generation));
            }),
            _ => Err(std::io::ErrorKind::NotFound.into()),
        };
        match attached {
            Ok(()) => self.attend(id),
            // The shell has died, and its exit is on the way here.
            Err(error)
                if matches!(
                    error.kind(),
                    std::io::ErrorKind::BrokenPipe | std::io::ErrorKind::ConnectionReset
                ) =>
            {
                self.policy.class(id.class()).unreachable(id, request);
                self.shells
                    .get_mut(&id)
                    .into_iter()
                    .for_each(|shell| shell.kill());
            }
            Err(error) => {
                self.policy.class(id.class()).skipped(id, request);
                self.refuse(
                    request,
                    &ErrorKind::TryLater.because(format!(
                        "the request could not be passed to a shell: {error}"
                    )),
                );
            }
        }
    }

    pub(super) fn recall(&mut self, id: ShellId, request: RequestId) {
        let mut tickets = self
            .shells
            .get_mut(&id)
            .into_iter()
            .flat_map(|shell| &mut shell.tickets);
        let Some(ticket) = tickets.find(|ticket| ticket.request == Some(request)) else {
            return;
        };
        let (session, generation) = (&ticket.session, ticket.session.next_generation());
        if !session.memory.gate().recall(ticket.generation, generation) {
            return;
        }
        session.generation.set(generation);
        ticket.request = None;
        if session.closed.get() {
            self.policy.class(id.class()).skipped(id, request);
            self.forget_request(request);
        } else {
            self.policy.class(id.class()).recalled(id, request);
        }
    }

    fn refuse(&mut self, request: RequestId, error: &Error) {
        let Some((session, arrived)) = self.forget_request(request) else {
            return;
        };
        session.memory.set_reason(error.detail());
        if session
            .memory
            .gate()
            .refuse(session.generation.get(), error.kind())
        {
            session.wake_caller();
            if let Some(blueprint) = self.blueprints.get(&session.pool.tp) {
                self.books.refusal(
                    blueprint,
                    &session.grant.account,
                    self.now.saturating_sub(arrived),
                    self.now,
                );
            }
        }
        if self.stopping.is_some() {
            self.close_session(&session);
        }
    }
}
