//! The dispatcher's end of each shell: its link, its sessions, its start and its end.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use multitrans_os::socket;
use multitrans_protocol::bell::Mark;
use multitrans_protocol::control;
use multitrans_protocol::gate::{Generation, Phase, Standby};
use multitrans_protocol::link::{
    Attachment, Briefing, DispatcherLink, Metering, Order, Secret, SessionId,
};
use multitrans_protocol::{Error, ErrorKind};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use super::output::Output;
use super::reports::Conversation;
use super::sessions::Session;
use super::{Dispatcher, Source};
use crate::admission::{Account, Blueprint};
use crate::policy::{Kind, Pool, RequestId, ShellId, Time};
use crate::supervisor::{Exit, Job, Process, Standing};

/// Each session that a shell holds costs it a descriptor.
const MOST_ATTACHED: usize = 256;

pub struct Shell {
    pub id: ShellId,
    pub blueprint: Arc<Blueprint>,
    /// The generic ID, or the user that the shell belongs to.
    pub owner: Arc<Account>,
    pub secret: Secret,
    pub link: DispatcherLink,
    pub socket: OwnedFd,
    pub output: Output,
    /// Word of it can come after the shell has spoken, so nothing is read until then.
    pub process: Option<Process>,
    kill: Option<oneshot::Sender<()>>,
    pub attached: FxHashMap<SessionId, Attached>,
    /// Offers that the shell has yet to answer, in the order that it will.
    pub tickets: VecDeque<Ticket>,
    pub conversation: Option<Conversation>,
    pub last_payer: Option<Arc<Account>>,
    pub has_asked_for_work: bool,
    /// Of a shared shell, when it first did.
    pub standing: Option<Standing>,
    /// It has broken the protocol, so nothing more that it says is read.
    pub discredited: bool,
    pub cpu_billed: Duration,
    /// It has run since the kernel was last asked what it used.
    pub has_run: bool,
    pub mark: Mark,
    /// While it is among the attended: when it was last heard from or spoken to.
    pub attended: Option<Time>,
}

pub struct Attached {
    pub session: Rc<Session>,
    /// False from the order to detach on.
    in_force: bool,
    /// How many times it has been attached, less the shell's reports of detaching it.
    pub copies: u32,
    /// Of the last offer that the shell took here. It may be standing by for the next request.
    pub served: Option<Generation>,
}

pub struct Ticket {
    pub session: Rc<Session>,
    pub generation: Generation,
    /// `None` once it has been recalled.
    pub request: Option<RequestId>,
}

impl Shell {
    pub fn is_shared(&self) -> bool {
        self.blueprint.tp.kind == Kind::Shared
    }

    pub fn order(&mut self, order: Order) {
        match self.link.send(&order) {
            Ok(_) if order == Order::Attach => {}
            Ok(_) if self.link.peer_bell().ring() => socket::wake(&self.socket),
            Ok(_) => {}
            Err(_) => self.kill(),
        }
    }

    pub fn kill(&mut self) {
        if let Some(kill) = self.kill.take() {
            let _ = kill.send(());
        }
    }

    pub fn attach(&mut self, session: &Rc<Session>) -> io::Result<()> {
        if self
            .attached
            .get(&session.id)
            .is_some_and(|attached| attached.in_force)
        {
            return Ok(());
        }
        if self.attached.len() >= MOST_ATTACHED {
            let held = self
                .attached
                .values()
                .filter(|attached| attached.in_force)
                .map(|attached| &attached.session);
            if let Some(oldest) = held.min_by_key(|session| session.last_used.get()).cloned() {
                oldest.shells.borrow_mut().retain(|&shell| shell != self.id);
                self.detach(oldest.id);
            }
        }
        let user = (!session.grant.anonymous).then(|| session.grant.account.user.clone());
        let packet = control::encode(&Attachment {
            session: session.id,
            user,
        });
        session.with_descriptors(|descriptors| socket::send(&self.socket, &packet, descriptors))?;
        self.order(Order::Attach);
        let attached = self.attached.entry(session.id).or_insert_with(|| Attached {
            session: session.clone(),
            in_force: true,
            copies: 0,
            served: None,
        });
        attached.in_force = true;
        attached.copies += 1;
        session.shells.borrow_mut().push(self.id);
        Ok(())
    }

    fn detach(&mut self, session: SessionId) {
        if self
            .attached
            .get_mut(&session)
            .is_some_and(|attached| std::mem::take(&mut attached.in_force))
        {
            self.order(Order::Detach(session));
        }
    }
}

impl Dispatcher {
    pub(super) fn detach(&mut self, shell: ShellId, session: SessionId) {
        if let Some(shell) = self.shells.get_mut(&shell) {
            shell.detach(session);
        }
    }

    pub(super) fn start_shell(&mut self, id: ShellId, pool: Pool, for_request: Option<RequestId>) {
        let blueprint = self.blueprints.get(&pool.tp).cloned();
        let owner = match pool.owner {
            None => blueprint
                .as_ref()
                .and_then(|blueprint| blueprint.generic.clone()),
            Some(_) => {
                for_request.and_then(|id| Some(self.pending.get(&id)?.grant.account.clone()))
            }
        };
        let Some((blueprint, owner)) = blueprint.zip(owner) else {
            return self.policy.class(id.class()).never_started(id);
        };
        let name = blueprint.profile.name.clone();
        if let Err(error) = self.launch(id, blueprint, owner) {
            self.policy
                .class(id.class())
                .exited(id, false, &format!("{name}: {error}"), self.now);
        }
    }

    fn launch(
        &mut self,
        id: ShellId,
        blueprint: Arc<Blueprint>,
        owner: Arc<Account>,
    ) -> io::Result<()> {
        let (link, link_memory) = DispatcherLink::create()?;
        let (socket, their_socket) = socket::packet_pair()?;
        socket::refuse_descriptors(&socket);
        let (output, their_output) = Output::new()?;
        let mut secret = [0; 16];
        rustix::rand::getrandom(&mut secret, rustix::rand::GetRandomFlags::empty())?;
        let (profile, secret) = (&blueprint.profile, Secret(u128::from_ne_bytes(secret)));
        let briefing = Briefing {
            tp: profile.name.clone(),
            schedule: blueprint.profile.schedule,
            own_user: owner.user.clone(),
            switches: blueprint.ceiling.is_some(),
            working_directory: profile.working_directory.clone(),
            umask: profile.umask,
            metering: match blueprint.tp.kind {
                _ if profile.record_conversations => Metering::EachConversation,
                Kind::Shared => Metering::EachPayer,
                Kind::PerUser | Kind::OneShot | Kind::Launcher => Metering::Never,
            },
            has_resources: !profile.transactions.resources.is_empty(),
            secret,
        };
        socket::send(
            &socket,
            &control::encode(&briefing),
            &[link_memory.as_fd(), their_output.as_fd()],
        )?;
        let (kill, killed) = oneshot::channel();
        let job = Job {
            id,
            blueprint: blueprint.clone(),
            owner: owner.clone(),
            link: their_socket,
            output: their_output,
        };
        self.supervisor.run(job, killed, self.handle.clone());
        let shell = Shell {
            id,
            blueprint,
            owner,
            secret,
            link,
            socket,
            output,
            process: None,
            kill: Some(kill),
            attached: FxHashMap::default(),
            tickets: VecDeque::new(),
            conversation: None,
            last_payer: None,
            has_asked_for_work: false,
            standing: None,
            discredited: false,
            cpu_billed: Duration::ZERO,
            has_run: false,
            mark: Mark::default(),
            attended: None,
        };
        self.shells.insert(id, Box::new(shell));
        Ok(())
    }

    pub fn shell_spawned(&mut self, id: ShellId, process: Process) {
        let Some(shell) = self.shells.get_mut(&id) else {
            return;
        };
        shell.process = Some(process);
        let heard = (self.poller.add(&shell.socket, Source::Link(id)))
            .and_then(|()| self.poller.add(&shell.output, Source::Output(id)));
        if let Err(error) = heard {
            let tp = &shell.blueprint.profile.name;
            tracing::warn!(tp, "can't listen to a new shell: {error}");
            shell.kill();
        }
        self.attend(id);
    }

    pub fn shell_exited(&mut self, id: ShellId, exit: Exit) {
        self.read_reports(id);
        let offered = self
            .shells
            .get(&id)
            .into_iter()
            .flat_map(|shell| &shell.tickets);
        for request in offered
            .filter_map(|ticket| ticket.request)
            .collect::<Vec<_>>()
        {
            self.recall(id, request);
        }
        let Some(mut shell) = self.shells.remove(&id) else {
            return;
        };
        self.attended.retain(|&attended| attended != id);
        self.poller.remove(&shell.socket);
        self.poller.remove(&shell.output);
        for attached in shell.attached.values() {
            attached
                .session
                .shells
                .borrow_mut()
                .retain(|&shell| shell != id);
        }
        let account = self.settle_accounts(&mut shell, &exit);
        let tp = &shell.blueprint.profile.name;
        let error =
            ErrorKind::Abended.because(format!("{tp} {}; see `multitrans logs {tp}`", exit.how));
        // What could not be recalled had been taken, in the shell's last moment.
        for ticket in &shell.tickets {
            if let Some(request) = ticket.request {
                self.forget_request(request);
                self.fail_conversation(&ticket.session, ticket.generation, &error);
            }
        }
        for Attached {
            session, served, ..
        } in shell.attached.values()
        {
            if let &Some(generation) = served {
                self.fail_conversation(session, generation, &error);
                session.memory.gate().stand_by(generation, Standby::None);
                self.look_at(session.id);
            }
        }
        let class = self.policy.class(id.class());
        let expected = class.shell(id).is_some_and(|shell| !shell.is_live());
        let pid = shell.process.as_ref().map(|process| process.pid);
        match class.exited(id, exit.clean, &account, self.now) {
            Some(error) => {
                tracing::warn!(tp, pid, reason = ?error.detail(), "a shell failed to start")
            }
            None if exit.clean || expected => tracing::debug!(tp, pid, "a shell {}", exit.how),
            None => tracing::warn!(tp, pid, "a shell {}", exit.how),
        }
    }

    /// Bills and logs what is left. Returns what callers are told if the shell never served.
    fn settle_accounts(&mut self, shell: &mut Shell, exit: &Exit) -> String {
        let unbilled = exit.cpu.saturating_sub(shell.cpu_billed);
        shell.output.read_all(&shell.link);
        let last_words = shell.output.last_lines();
        if shell.conversation.is_some() {
            self.books
                .finish_conversation(shell, self.now, unbilled, u64::MAX);
        }
        self.books.settle_shell(shell, exit.cpu, self.now);
        let profile = &shell.blueprint.profile;
        let mut account = match shell.kill {
            None if !shell.has_asked_for_work => {
                let limit = humantime::format_duration(profile.limits.start_timeout);
                format!(
                    "{} did not ask for work within its `limits.start_timeout` of {limit}",
                    profile.name
                )
            }
            _ => format!("{} {} before it took a request", profile.name, exit.how),
        };
        if exit.clean && !shell.has_asked_for_work {
            account += "; a program that does not use the SDK needs `io = \"stdio\"`";
        }
        account + &last_words
    }

    /// Does nothing unless the conversation of that generation is still under way.
    pub(super) fn fail_conversation(
        &mut self,
        session: &Rc<Session>,
        generation: Generation,
        error: &Error,
    ) {
        let gate = session.memory.gate().load();
        if gate.phase == Phase::Taken && gate.generation == generation {
            if gate.fault.is_none() {
                session.memory.set_reason(error.detail());
            }
            session.memory.gate().fail(error.kind());
            socket::hang_up(&session.socket);
            self.close_session(session);
        }
    }
}
