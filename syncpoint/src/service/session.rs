//! One connection: who may do what, and the waiting that the engine can't do.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use multitrans_profiles::{Connection, Profile, Schedule, fold_name};
use multitrans_protocol::syncpoint::{
    Answer, Call, Command, Error, ErrorKind, Filter, MAX_WAIT, Operation, RequestId, Scope,
    check_size, read_body, read_length, write_frame,
};

use super::accounts::Account;
use super::{Shared, lock};
use crate::catalog::resource_spec;
use crate::engine::{SessionId, Sweep};
use crate::host::{Caller, Peer};

const BACKUP_CHUNK: u64 = 1 << 20;

type Answered = Result<Answer, Error>;

pub struct Session {
    shared: Arc<Shared>,
    id: SessionId,
    stream: UnixStream,
    peer: Peer,
    account: Account,
}

impl Session {
    pub fn spawn(
        shared: Arc<Shared>,
        stream: UnixStream,
        peer: Peer,
        seat: impl Send + 'static,
    ) -> io::Result<()> {
        static SESSIONS: AtomicU64 = AtomicU64::new(0);
        let (account, share) = match shared.accounts.connect(peer.uid, peer.shell.is_some()) {
            Ok(granted) => granted,
            Err(refusal) => return send(&stream, &Err(refusal)),
        };
        let session = Self {
            shared,
            id: SESSIONS.fetch_add(1, Ordering::Relaxed),
            stream,
            peer,
            account,
        };
        thread::Builder::new()
            .name("queue-session".into())
            .spawn(move || {
                let Err(error) = session.serve();
                if error.kind() == io::ErrorKind::InvalidData {
                    tracing::debug!(uid = session.peer.uid, %error, "ended a queue session");
                }
                session
                    .shared
                    .tell(|engine| engine.close_session(session.id));
                drop((seat, share));
            })?;
        Ok(())
    }

    fn serve(&self) -> io::Result<std::convert::Infallible> {
        self.stream.set_nonblocking(false)?;
        let mut reader = BufReader::new(&self.stream);
        loop {
            let length = read_length(&mut reader)?;
            let room = self.account.make_room(length as usize);
            if let Err(refusal) = room {
                io::copy(&mut reader.by_ref().take(length.into()), &mut io::sink())?;
                send(&self.stream, &Err(refusal))?;
                continue;
            }
            let Call { user, command } = read_body(&mut reader, length)?;
            let answered = !matches!(command, Command::Finish(_));
            let answer = self.answer(user.as_deref(), command);
            let size = match &answer {
                Ok(Answer::Request(contents)) => contents.bytes.as_ref().map_or(0, Vec::len),
                Ok(Answer::Page { requests, .. }) => requests
                    .iter()
                    .map(|info| size_of_val(info) + info.error.as_ref().map_or(0, String::len))
                    .sum(),
                _ => 0,
            };
            match self.account.make_room(size) {
                Ok(_room) if answered => send(&self.stream, &answer)?,
                Ok(_) => {}
                Err(refusal) => {
                    drop(answer);
                    send(&self.stream, &Err(refusal))?;
                }
            }
        }
    }

    fn answer(&self, user: Option<&str>, command: Command) -> Answered {
        let (shared, session) = (&self.shared, self.id);
        match command {
            Command::Operate(scope, operation) => self.operate(user, scope, operation),
            Command::Get { id, wait } => self.get(user, id, wait.min(MAX_WAIT)),
            Command::Inspect(id) => {
                let caller = self.caller(user)?;
                shared
                    .call(|engine| engine.inspect(&caller, id))
                    .map(Answer::Request)
            }
            Command::List { filter, after } => {
                let caller = self.caller(user)?;
                let (requests, next) =
                    shared.call(|engine| engine.list(&caller, &filter, after))?;
                Ok(Answer::Page { requests, next })
            }
            Command::Retry(filter) => self.sweep(user, Sweep::Retry, &filter),
            Command::Purge(filter) => self.sweep(user, Sweep::Purge, &filter),
            Command::Backup => self.back_up(),

            Command::Resources => self.resources(),
            Command::Begin { tag } => {
                let profile = self.profile()?.clone();
                // Presumed abort: a transaction that has only begun needs nothing on disk.
                shared
                    .run(|engine| engine.begin(session, profile, tag))
                    .unsynced
            }
            Command::Decide { prepared, reply } => {
                check_size(reply.as_deref().unwrap_or_default())?;
                shared
                    .call(|engine| engine.decide(session, prepared, reply))
                    .map(|()| Answer::Done)
            }
            Command::Finish(report) => {
                let profile = self.profile()?;
                if let Some(error) = report.error.as_ref().filter(|_| report.outage) {
                    tracing::debug!(tp = profile.name, reason = ?error.message, "a transaction met an outage");
                }
                shared.tell(|engine| engine.finish(session, &report));
                Ok(Answer::Done)
            }

            Command::Xa(call) => {
                let account = shared.host.identify(self.peer.uid, None)?.owner;
                shared.call(|engine| engine.xa(session, &account, call))
            }
            Command::InDoubt => {
                let caller = self.caller(user)?;
                shared.call(|engine| Ok(Answer::InDoubt(engine.in_doubt(&caller))))
            }
            Command::Settle { name, settlement } => {
                let caller = self.caller(user)?;
                if !caller.operator {
                    return Err(ErrorKind::NotAllowed.because(
                        "only root and the operators' group may settle a transaction by hand",
                    ));
                }
                shared.call(|engine| engine.settle(&name, settlement))?;
                tracing::warn!(
                    operator = caller.owner.name,
                    name,
                    ?settlement,
                    "settled by hand"
                );
                Ok(Answer::Done)
            }
        }
    }

    fn operate(&self, user: Option<&str>, scope: Scope, operation: Operation) -> Answered {
        let (shared, session) = (&self.shared, self.id);
        match operation {
            Operation::Put { tp, key, data } => {
                check_size(&data)?;
                let (uid, user) = self.principal(user)?;
                let admitted = shared.host.admit(uid, user, &tp)?;
                let tp = fold_name(&admitted.profile.name);
                return shared
                    .call(|engine| engine.put(session, scope, admitted.owner, tp, key, data))
                    .map(Answer::Put);
            }
            Operation::Take { tp, wait } => {
                return self.take(user, scope, &fold_name(&tp), wait.min(MAX_WAIT));
            }
            Operation::Cancel(id) => {
                let caller = self.caller(user)?;
                shared.call(|engine| engine.cancel(session, scope, &caller, id))?;
                tracing::info!(id, by = caller.owner.name, "cancelled a durable request");
            }
            Operation::Complete { id, reply } => {
                check_size(&reply)?;
                shared.call(|engine| engine.answer_taken(session, scope, id, Ok(reply)))?;
            }
            Operation::Fail { id, reason } => {
                shared.call(|engine| engine.answer_taken(session, scope, id, Err(reason)))?
            }
        }
        Ok(Answer::Done)
    }

    fn get(&self, user: Option<&str>, id: RequestId, wait: Duration) -> Answered {
        let (shared, session, owner) = (&self.shared, self.id, self.caller(user)?.owner);
        if !wait.is_zero() {
            let (waiter, news) = mpsc::sync_channel(1);
            let first = shared.run(|engine| engine.get(session, &owner, id, Some(waiter)));
            if !first
                .unsynced
                .as_ref()
                .is_ok_and(|request| !request.info.state.is_final())
            {
                return first.synced().map(Answer::Request);
            }
            if let Ok(Some(ended)) = news.recv_timeout(wait) {
                return Ok(Answer::Request(ended));
            }
        }
        shared
            .call(|engine| engine.get(session, &owner, id, None))
            .map(Answer::Request)
    }

    fn take(&self, user: Option<&str>, scope: Scope, tp: &str, wait: Duration) -> Answered {
        let (shared, session, consumer) = (&self.shared, self.id, self.caller(user)?.owner);
        let deadline = Instant::now() + wait;
        loop {
            let (waiter, news) = mpsc::sync_channel(1);
            let left = deadline.saturating_duration_since(Instant::now());
            let waiter = (!left.is_zero()).then_some(waiter);
            let Some(request) =
                shared.call(|engine| engine.take(session, scope, &consumer, tp, waiter))?
            else {
                if left.is_zero() {
                    return Ok(Answer::Nothing);
                }
                let _ = news.recv_timeout(left);
                continue;
            };
            let id = request.info.id;
            let taken = match shared.readmit(&request.info.owner, tp) {
                Err(refusal) if refusal.kind == ErrorKind::NotAllowed => {
                    shared
                        .call(|engine| engine.return_unseen(session, id, Some(&refusal.message)))?;
                    continue;
                }
                Ok(_) if scope != Scope::Alone => {
                    shared.call(|engine| engine.take_within(session, scope, id))
                }
                admitted => admitted.map(drop),
            };
            if taken.is_err() {
                shared.tell(|engine| engine.return_unseen(session, id, None));
            }
            return taken.map(|()| Answer::Request(request));
        }
    }

    /// Page by page, so that a large sweep holds nobody else up.
    fn sweep(&self, user: Option<&str>, sweep: Sweep, filter: &Filter) -> Answered {
        let caller = self.caller(user)?;
        let (mut total, mut position) = (0, Some(0));
        while let Some(after) = position {
            let count;
            (count, position) = self
                .shared
                .call(|engine| engine.sweep(&caller, sweep, filter, after))?;
            total += count;
        }
        tracing::info!(
            by = caller.owner.name,
            ?sweep,
            ?filter,
            total,
            "changed durable requests"
        );
        Ok(Answer::Count(total))
    }

    fn back_up(&self) -> Answered {
        if self.peer.uid != self.shared.own_uid {
            return Err(ErrorKind::NotAllowed.because("a backup holds everyone's replies, so only the scheduler's own account may make one"));
        }
        let failed = |error: &dyn std::fmt::Display| {
            ErrorKind::Unavailable.because(format!("the backup failed: {error}"))
        };
        let snapshot = self.shared.call(|engine| Ok(engine.snapshot()))?;
        let snapshot = snapshot.ok_or_else(|| {
            ErrorKind::Invalid.because("the store is in PostgreSQL; back it up with pg_dump")
        })?;
        let one_at_a_time = lock(&self.shared.backup);
        let mut copy = snapshot().map_err(|error| failed(&error))?;
        drop(one_at_a_time);
        loop {
            let mut chunk = Vec::new();
            if Read::by_ref(&mut copy)
                .take(BACKUP_CHUNK)
                .read_to_end(&mut chunk)
                .map_err(|error| failed(&error))?
                == 0
            {
                return Ok(Answer::Done);
            }
            send(&self.stream, &Ok(Answer::Chunk(chunk))).map_err(|error| failed(&error))?;
        }
    }

    fn resources(&self) -> Answered {
        let (profile, catalog) = (self.profile()?, self.shared.core.catalog());
        let specs = profile.transactions.resources.iter().map(|(name, retry)| {
            // The configuration may have changed since this shell's profile was checked.
            let usable = catalog.resources.get(name).filter(|resource| {
                profile.schedule == Schedule::MultiTrans
                    || matches!(resource.connection, Connection::Public(_))
            });
            let unavailable =
                |why: &str| ErrorKind::Unavailable.because(format!("the resource {name} {why}"));
            let resource = usable.ok_or_else(|| unavailable("is no longer open to this TP"))?;
            resource_spec(name, resource, &resource.connection, *retry)
                .map_err(|error| unavailable(&format!("can't be used: {error}")))
        });
        specs.collect::<Result<_, _>>().map(Answer::Resources)
    }

    fn profile(&self) -> Result<&Arc<Profile>, Error> {
        let refusal = || ErrorKind::NotAllowed.because("only a TP can run a global transaction");
        self.peer.shell.as_ref().ok_or_else(refusal)
    }

    /// The uid whose rights count, and whom it acts for.
    ///
    /// A multi-trans shell may name the users of its own TP, whose identity it can take anyway.
    fn principal<'a>(&'a self, user: Option<&'a str>) -> Result<(u32, Option<&'a str>), Error> {
        let own_uid = self.shared.own_uid;
        match (&self.peer.shell, user) {
            (Some(profile), Some(name))
                if profile.schedule == Schedule::MultiTrans && self.peer.uid != own_uid =>
            {
                let admitted = self.shared.host.admit(own_uid, user, &profile.name)?;
                if admitted.profile.path != profile.path {
                    return Err(ErrorKind::NotAllowed
                        .because(format!("{name} is not a caller of this profile")));
                }
                Ok((own_uid, user))
            }
            (Some(_), _) => Ok((self.peer.uid, None)),
            (None, _) => Ok((self.peer.uid, user)),
        }
    }

    fn caller(&self, user: Option<&str>) -> Result<Caller, Error> {
        let (uid, user) = self.principal(user)?;
        let caller = self.shared.host.identify(uid, user)?;
        Ok(Caller {
            operator: caller.operator && user.is_none(),
            ..caller
        })
    }
}

fn send(mut stream: &UnixStream, answer: &Answered) -> io::Result<()> {
    write_frame(|frame| stream.write_all(frame), answer)
}
