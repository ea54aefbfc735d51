//! Passes a connection's bytes through its [`Wire`].

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::wire::{BUFFER, Wire};

#[derive(Clone, Default)]
pub struct SharedWire(Arc<Mutex<Wire>>);

impl SharedWire {
    pub fn lock(&self) -> MutexGuard<'_, Wire> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts afresh, on a connection that has yet to log in.
    pub fn follow<S>(&self, stream: S) -> Filtered<S> {
        *self.lock() = Wire::default();
        Filtered {
            stream,
            wire: self.clone(),
            to_server: Backlog::default(),
            to_client: Backlog::default(),
        }
    }
}

#[derive(Default)]
struct Backlog {
    bytes: Vec<u8>,
    delivered: usize,
}

impl Backlog {
    fn rest(&self) -> &[u8] {
        &self.bytes[self.delivered..]
    }

    fn advance(&mut self, length: usize) {
        self.delivered += length;
        if self.rest().is_empty() {
            self.delivered = 0;
            self.bytes.clear();
            self.bytes.shrink_to(BUFFER);
        }
    }
}

pub struct Filtered<S> {
    stream: S,
    wire: SharedWire,
    to_server: Backlog,
    to_client: Backlog,
}

impl<S: AsyncWrite + Unpin> Filtered<S> {
    fn poll_drain(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.to_server.rest().is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, self.to_server.rest()))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                length => self.to_server.advance(length),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Filtered<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (this, start) = (self.get_mut(), buffer.filled().len());
        while this.to_client.rest().is_empty() {
            ready!(Pin::new(&mut this.stream).poll_read(context, buffer))?;
            let read = &buffer.filled()[start..];
            if read.is_empty() {
                return Poll::Ready(Ok(()));
            }
            this.wire.lock().receive(read, &mut this.to_client.bytes)?;
            buffer.set_filled(start);
        }
        let length = this.to_client.rest().len().min(buffer.remaining());
        buffer.put_slice(&this.to_client.rest()[..length]);
        this.to_client.advance(length);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Filtered<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_drain(context))?;
        this.wire.lock().send(bytes, &mut this.to_server.bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(context))?;
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_drain(context))?;
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
