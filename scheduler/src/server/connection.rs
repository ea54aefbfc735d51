//! One connection, from its accept to its hello's answer.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use multitrans_daemon::read_body;
use multitrans_operator_protocol::Command;
use multitrans_os::socket;
use multitrans_protocol::control::{Hello, MAX_HELLO, Origin};
use multitrans_protocol::link::Secret;
use multitrans_protocol::message::{self, PREFIX_SIZE};
use multitrans_protocol::{Error, ErrorKind, Result};
use multitrans_store_protocol::{Peer, Service};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::net::unix::UCred;
use tokio::time::timeout;

use super::Server;
use super::audit::Attempt;
use super::handshakes::Handshake;
use super::operate::Answer;
use crate::admission::{AllocateRequest, Doubt, Via};
use crate::connections::ConnectionPermit;
use crate::dispatcher::{AdmittedConnection, Message};
use crate::store::without_secrets;

/// How long a peer may take to say hello, or to read an answer.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a command waits for the account's earlier ones.
const TURN_TIMEOUT: Duration = Duration::from_secs(60);

struct Connection {
    stream: UnixStream,
    peer: UCred,
    permit: ConnectionPermit,
    /// Root and trusted accounts have no limits, and wait for no turn.
    is_exempt: bool,
    handshake: Option<Handshake>,
}

impl Server {
    /// Comes before a connection gets a task, so that no account can have more tasks than permits.
    pub(super) fn accept(self: &Arc<Self>, stream: UnixStream) {
        let Ok(peer) = stream.peer_cred() else { return };
        let is_exempt = self.admission.is_exempt(peer.uid());
        let (permit, handshake) = match self.permits(peer.uid(), is_exempt) {
            Ok(permits) => permits,
            // A connection without a permit gets no time either.
            Err(error) => {
                self.audit_refusal(peer.uid(), &Attempt::connect(), &error);
                return drop(socket::send(
                    &stream,
                    &message::encode(&Err::<(), _>(error)),
                    &[],
                ));
            }
        };
        let server = self.clone();
        let attend = move |handshake| async move {
            server
                .attend(Connection {
                    stream,
                    peer,
                    permit,
                    is_exempt,
                    handshake,
                })
                .await
        };
        match handshake {
            Some(handshake) => self
                .handshakes
                .spawn(handshake, |handshake| attend(Some(handshake))),
            None => drop(tokio::spawn(attend(None))),
        }
    }

    fn permits(&self, uid: u32, is_exempt: bool) -> Result<(ConnectionPermit, Option<Handshake>)> {
        if is_exempt {
            return Ok((self.connections.open(uid, usize::MAX)?, None));
        }
        let limit = self.admission.config().max_sessions_per_user as usize;
        Ok((
            self.connections.open(uid, limit)?,
            Some(self.handshakes.begin(uid)?),
        ))
    }

    async fn attend(&self, mut connection: Connection) {
        let mut prefix = [0; PREFIX_SIZE];
        let stream = &mut connection.stream;
        let hello = async {
            stream.read_exact(&mut prefix).await?;
            read_body(stream, message::body_length(prefix, MAX_HELLO)?).await
        };
        let Ok(hello) = timeout(PEER_TIMEOUT, hello).await else {
            return;
        };
        let Connection {
            mut stream,
            peer,
            permit,
            is_exempt,
            mut handshake,
        } = connection;
        let attempt = (hello.as_ref()).map_or_else(
            |_| Attempt::connect(),
            |hello| Attempt::of(hello, is_exempt),
        );
        let outcome = match hello {
            Ok(Hello::Session {
                target,
                principal,
                from_shell,
                origin,
            }) => {
                let host = origin.as_ref().and_then(Origin::host).map(str::to_owned);
                // A nested call must not be diverted for having cleared its environment.
                let may_be_nested = from_shell || self.admission.has_diversions(peer.uid());
                let parent =
                    (peer.pid()).and_then(|pid| self.supervisor.shell_of(pid, may_be_nested));
                let admitted = async {
                    let request = AllocateRequest {
                        peer: peer.uid(),
                        target,
                        principal,
                        origin: self.admission.origin(peer.uid(), host)?,
                        doubt: Doubt::Refuse,
                        via: parent.map_or(Via::Caller, |_| Via::Shell),
                    };
                    let grant = self.admission.admit(request).await?;
                    let pid = peer.pid().filter(|_| from_shell);
                    let parent = self.parent_for(&grant, pid, parent)?;
                    Ok((grant, parent))
                };
                match admitted.await {
                    Ok((grant, parent)) => {
                        let Ok(socket) = stream.into_std().map(OwnedFd::from) else {
                            return;
                        };
                        let turn = match is_exempt {
                            true => None,
                            false => Some(permit.turn_to_open().await),
                        };
                        return self.dispatcher.send(Message::OpenSession(
                            AdmittedConnection {
                                socket,
                                audit: self.session_event(peer.uid(), &attempt, &grant),
                                grant,
                                parent,
                                permit,
                            },
                            turn,
                        ));
                    }
                    Err(error) => Err(error),
                }
            }
            Ok(Hello::Operate(command)) => {
                self.run_command(&mut stream, permit, &mut handshake, command)
                    .await
            }
            Ok(Hello::Queue { shell }) => self.join_queue(&stream, permit, is_exempt, shell).await,
            Ok(Hello::Diversion(hello)) => {
                self.attend_developer(&mut stream, permit, &mut handshake, hello)
                    .await
            }
            Err(error) => Err(error),
        };
        if let Err(error) = outcome {
            tracing::debug!(uid = peer.uid(), "refused: {error}");
            self.audit_refusal(peer.uid(), &attempt, &error);
            let _ = timeout(
                PEER_TIMEOUT,
                stream.write_all(&message::refuse(prefix, error)),
            )
            .await;
        }
    }

    async fn run_command(
        &self,
        stream: &mut UnixStream,
        permit: ConnectionPermit,
        handshake: &mut Option<Handshake>,
        command: Command,
    ) -> Result<()> {
        let busy = |_| {
            ErrorKind::TryLater
                .because("this account's earlier commands have not ended; end some, or try again")
        };
        let is_listing = matches!(
            command,
            Command::Usage(_)
                | Command::Records { .. }
                | Command::Audit(_)
                | Command::Logs { .. }
                | Command::Queue
        );
        let (is_exempt, mut listing, mut _turn) = (handshake.is_none(), None, None);
        // Only an account gets turns and shares, since one user can have thousands of uids.
        self.admission.rights(permit.uid()).await?;
        if is_listing && !is_exempt {
            let turn = timeout(TURN_TIMEOUT, permit.turn_to_list())
                .await
                .map_err(busy)?;
            listing = Some((turn, self.connections.listing(permit.uid())?));
        }
        if !is_exempt {
            // An answer can be large, and is held until it is read.
            _turn = Some(
                timeout(TURN_TIMEOUT, permit.turn_to_operate())
                    .await
                    .map_err(busy)?,
            );
        }
        // A command must not be ended half-way, and from here on its turn bounds it.
        *handshake = None;
        let frame = match self.operate(permit.uid(), command).await? {
            Answer::Frame(frame) => frame,
            Answer::Reloaded(reloaded) => message::encode(&Ok::<_, Error>(reloaded)),
            Answer::FromStore(query) => {
                let (service, guard) = (Service::Listing(query), (permit, listing));
                return self.store.serve(stream.as_fd(), service, guard).await;
            }
        };
        let _ = timeout(PEER_TIMEOUT, stream.write_all(&frame)).await;
        Ok(())
    }

    async fn join_queue(
        &self,
        stream: &UnixStream,
        permit: ConnectionPermit,
        is_exempt: bool,
        secret: Option<Secret>,
    ) -> Result<()> {
        let peer = match secret {
            // A shell speaks as its own user, whichever caller it was running as when it connected.
            Some(secret) => {
                let shell = self
                    .dispatcher
                    .ask(|reply| Message::FindShell(secret, reply))
                    .await?;
                let (uid, spec) = shell
                    .ok_or(ErrorKind::NotAllowed.because("no running shell has this secret"))?;
                Peer {
                    uid,
                    shell: Some(Arc::new(without_secrets(&spec.profile))),
                }
            }
            // One user can have thousands of subordinate uids, but not accounts.
            None => Peer {
                uid: self.admission.rights(permit.uid()).await?.uid,
                shell: None,
            },
        };
        // Shells and callers have shares of their own, so that callers can't keep out transactions.
        let share = match (is_exempt, &peer.shell) {
            (true, _) => None,
            (false, Some(_)) => Some(self.connections.queue_of_shell(peer.uid)?),
            (false, None) => Some(self.connections.queue(peer.uid)?),
        };
        self.store
            .serve(stream.as_fd(), Service::Queue(peer), (permit, share))
            .await
    }
}
