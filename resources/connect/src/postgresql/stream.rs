//! Starts TLS on a new TCP connection, and limits the time of the login.
//!
//! tokio-postgres would limit only the TCP handshake, so a server that hangs would keep a client
//! from ever trying the next one.

use std::io;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::Sleep;
use tokio_postgres::Socket;
use tokio_postgres::tls::{ChannelBinding, MakeTlsConnect, TlsConnect, TlsStream};
use tokio_rustls::TlsConnector;

use super::certificate::Certificate;
use super::{Login, tls};
use crate::error;

/// PostgreSQL's SSLRequest: its length, and its code.
const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];

#[derive(Clone, Copy, PartialEq)]
pub enum Encryption {
    Off,
    IfOffered,
    Required,
}

#[derive(Default)]
pub struct Progress {
    began_tls: AtomicBool,
    login_has_ended: AtomicBool,
}

impl Progress {
    pub fn began_tls(&self) -> bool {
        self.began_tls.load(Ordering::Relaxed)
    }

    /// Lifts the time limit.
    pub fn end_login(&self) {
        self.login_has_ended.store(true, Ordering::Relaxed);
    }
}

pub fn timed_out() -> io::Error {
    error("the server did not answer within `connect_timeout`")
}

#[derive(Clone)]
pub struct Connector {
    tls: Option<Arc<rustls::ClientConfig>>,
    encryption: Encryption,
    /// Whether TLS starts without PostgreSQL's request for it.
    is_direct: bool,
    timeout: Option<Duration>,
    host: String,
    progress: Arc<Progress>,
    filter: Option<Filter>,
    /// The Unix socket to use in place of the connection that tokio-postgres has made.
    pub instead: Option<PathBuf>,
}

impl Connector {
    pub fn new(login: &Login, encryption: Encryption) -> Self {
        Self {
            tls: login.tls.clone().filter(|_| encryption != Encryption::Off),
            encryption,
            is_direct: login.string.get("sslnegotiation") == Some("direct"),
            timeout: login.timeout(),
            host: String::new(),
            progress: Arc::default(),
            filter: login.filter.clone(),
            instead: None,
        }
    }

    pub fn progress(&self) -> Arc<Progress> {
        self.progress.clone()
    }

    async fn negotiate(self, socket: Socket) -> io::Result<Stream> {
        let socket: Box<dyn Duplex> = match &self.instead {
            Some(path) => Box::new(tokio::net::UnixStream::connect(path).await?),
            None => Box::new(socket),
        };
        let mut socket = Limited {
            socket,
            limit: self.timeout.map(|time| Box::pin(tokio::time::sleep(time))),
            progress: self.progress.clone(),
        };
        let Some(config) = self.tls else {
            return Ok(Stream(Box::new(socket), None));
        };
        if !self.is_direct {
            socket.write_all(&SSL_REQUEST).await?;
            // Exactly one byte is read, so nothing that was sent in the clear can pass for encrypted.
            match (socket.read_u8().await?, self.encryption) {
                (b'S', _) => {}
                (b'N', Encryption::IfOffered) => return Ok(Stream(Box::new(socket), None)),
                (b'N', _) => return Err(error(crate::NO_TLS)),
                _ => return Err(error("the server gave no answer to the request for TLS")),
            }
        }
        self.progress.began_tls.store(true, Ordering::Relaxed);
        let name = ServerName::try_from(self.host).map_err(io::Error::other)?;
        let handshake = TlsConnector::from(config).connect(name, socket);
        let stream = handshake.await.map_err(tls::describe)?;
        let presented = stream.get_ref().1.peer_certificates().unwrap_or_default();
        let binding =
            (presented.first()).and_then(|der| Certificate::parse(der)?.binding_hash(der));
        Ok(Stream(Box::new(stream), binding))
    }
}

impl MakeTlsConnect<Socket> for Connector {
    type Stream = Stream;
    type TlsConnect = Self;
    type Error = io::Error;

    fn make_tls_connect(&mut self, host: &str) -> io::Result<Self> {
        Ok(Self {
            host: host.to_owned(),
            ..self.clone()
        })
    }
}

impl TlsConnect<Socket> for Connector {
    type Stream = Stream;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<Stream>> + Send>>;

    fn connect(self, socket: Socket) -> Self::Future {
        Box::pin(async move {
            let filter = self.filter.clone();
            let Stream(stream, binding) = self.negotiate(socket).await?;
            Ok(match filter {
                Some(filter) => Stream(filter(stream), binding),
                None => Stream(stream, binding),
            })
        })
    }
}

/// Wraps each new connection, on the clear side of TLS.
pub type Filter = Arc<dyn Fn(Box<dyn Duplex>) -> Box<dyn Duplex> + Send + Sync>;

pub trait Duplex: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Duplex for T {}

/// A TCP connection to PostgreSQL, with or without TLS, and the hash that binds a login to it.
pub struct Stream(Box<dyn Duplex>, Option<Vec<u8>>);

impl TlsStream for Stream {
    fn channel_binding(&self) -> ChannelBinding {
        (self.1.clone()).map_or_else(ChannelBinding::none, ChannelBinding::tls_server_end_point)
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

/// A socket whose reads fail once the login has taken too long.
struct Limited {
    socket: Box<dyn Duplex>,
    limit: Option<Pin<Box<Sleep>>>,
    progress: Arc<Progress>,
}

impl AsyncRead for Limited {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.progress.login_has_ended.load(Ordering::Relaxed) {
            self.limit = None;
        }
        if (self.limit.as_mut()).is_some_and(|limit| limit.as_mut().poll(context).is_ready()) {
            return Poll::Ready(Err(timed_out()));
        }
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

macro_rules! write_to {
    ($stream:ty, $field:tt) => {
        impl AsyncWrite for $stream {
            fn poll_write(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.$field).poll_write(context, bytes)
            }

            fn poll_flush(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                Pin::new(&mut self.$field).poll_flush(context)
            }

            fn poll_shutdown(
                mut self: Pin<&mut Self>,
                context: &mut Context<'_>,
            ) -> Poll<io::Result<()>> {
                Pin::new(&mut self.$field).poll_shutdown(context)
            }
        }
    };
}

write_to!(Stream, 0);
write_to!(Limited, socket);
