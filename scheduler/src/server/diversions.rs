//! The connections of a developer: the one that holds a diversion, and those of its processes.

use std::os::fd::AsFd;

use multitrans_daemon::read_message;
use multitrans_os::socket;
use multitrans_protocol::control::MAX_HELLO;
use multitrans_protocol::diversion::{DiversionHello, DiversionId, Notice, Registration};
use multitrans_protocol::{Error, ErrorKind, Result, message};
use tokio::net::UnixStream;

use super::Server;
use super::audit::Attempt;
use super::handshakes::Handshake;
use crate::connections::ConnectionPermit;
use crate::dispatcher::Message;
use crate::diversion::{Candidate, Diversion};
use crate::grant::Grant;
use crate::policy::{ShellId, Uid};
use crate::supervisor::is_within_shell;

impl Server {
    pub(super) async fn attend_developer(
        &self,
        stream: &mut UnixStream,
        permit: ConnectionPermit,
        handshake: &mut Option<Handshake>,
        hello: DiversionHello,
    ) -> Result<()> {
        // Once it has begun, a diversion must be ended in order. The limit on diversions bounds it.
        let uid = self.admission.rights(permit.uid()).await?.uid;
        *handshake = None;
        match hello {
            DiversionHello::Register(registration) => {
                self.hold_diversion(stream, uid, registration).await
            }
            DiversionHello::Accept(id) => {
                let diversion = self.admission.diversion(uid, id).ok_or_else(|| {
                    ErrorKind::NotScheduled.because(
                        "the `multitrans dev` that started this program has ended, or is another user's",
                    )
                })?;
                let candidate = Candidate {
                    connection: stream.as_fd().try_clone_to_owned()?,
                    pid: stream.peer_cred()?.pid().unwrap_or(0) as u32,
                    _permit: permit,
                };
                diversion.offer(candidate).then_some(()).ok_or_else(|| {
                    ErrorKind::LimitReached
                        .because("under `multitrans dev`, only one process at a time is the shell")
                })
            }
        }
    }

    async fn hold_diversion(
        &self,
        stream: &mut UnixStream,
        uid: Uid,
        registration: Registration,
    ) -> Result<()> {
        let (registered, diversion) = self.admission.divert(uid, registration).await?;
        let audit = |action| {
            let attempt = Attempt::on_tp(action, &registered.tp);
            self.audit_change(uid, false, &attempt, Ok(None));
        };
        audit("divert");
        self.tell_store_of_diversions().await;
        if socket::send(
            &*stream,
            &message::encode(&Ok::<_, Error>(&registered)),
            &[],
        )
        .is_ok()
        {
            tokio::select! {
                _ = self.follow_notices(stream, registered.id, &diversion) => {}
                () = diversion.ended() => {}
            }
        }
        self.admission.end_diversion(registered.id);
        audit("end diversion");
        self.tell_store_of_diversions().await;
        // The developer takes the connection's end to mean that sessions have been closed.
        let _ = self.dispatcher.ask(Message::Ping).await;
        Ok(())
    }

    async fn follow_notices(
        &self,
        stream: &mut UnixStream,
        id: DiversionId,
        diversion: &Diversion,
    ) -> Result<()> {
        loop {
            let notice: Notice = read_message(stream, MAX_HELLO).await?;
            let has_served = diversion.take_has_served().await;
            let has_failed = notice == Notice::Exited && !has_served;
            self.admission.set_diversion_failed(id, has_failed).await;
            socket::send(&*stream, &message::encode(&has_served), &[])?;
        }
    }

    /// A diversion has one process, so no call of it counts as nested, which would start another. A
    /// call from that process, which is `pid` or an ancestor of it, would wait for ever.
    pub(super) fn parent_for(
        &self,
        grant: &Grant,
        pid: Option<i32>,
        parent: Option<ShellId>,
    ) -> Result<Option<ShellId>> {
        match (self.admission).diversion(grant.account.user.uid, grant.tp.serial) {
            None => Ok(parent),
            Some(diversion) if pid.is_some_and(|pid| is_within_shell(&diversion, pid)) => {
                Err(ErrorKind::LimitReached.because(
                    "under `multitrans dev` a TP has one process, and so can't call itself",
                ))
            }
            Some(_) => Ok(None),
        }
    }

    /// Only a user's own scheduler diverts durable requests.
    async fn tell_store_of_diversions(&self) {
        if self.admission.only_user.is_some() {
            let _reloading = self.reloading.lock().await;
            self.configure_store().await;
        }
    }
}
