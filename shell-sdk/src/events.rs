//! The descriptors and signals that a shell waits for beside its requests.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use multitrans_os::socket;
use rustix::event::{Timespec, epoll};
use signal_hook::SigId;

/// Names a watched descriptor or signal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u64);

#[derive(Debug)]
pub struct Events {
    epoll: OwnedFd,
    /// A signal's handler writes to the peer of its socket.
    signals: HashMap<Token, (i32, SigId, UnixStream)>,
    next_token: u64,
}

/// The signals that a template watched, and its next token.
pub struct WatchedSignals(Vec<(Token, i32)>, u64);

impl Events {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            signals: HashMap::new(),
            next_token: 0,
        })
    }

    pub fn watch_descriptor(&mut self, descriptor: BorrowedFd<'_>) -> io::Result<Token> {
        let token = Token(self.next_token);
        epoll::add(
            &self.epoll,
            descriptor,
            epoll::EventData::new_u64(token.0),
            epoll::EventFlags::IN,
        )?;
        self.next_token += 1;
        Ok(token)
    }

    pub fn unwatch_descriptor(&mut self, descriptor: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::delete(&self.epoll, descriptor)?)
    }

    pub fn watch_signal(&mut self, signal: i32) -> io::Result<Token> {
        if signal_hook::consts::FORBIDDEN.contains(&signal) {
            return Err(io::Error::other(format!(
                "signal {signal} can't be handled"
            )));
        }
        let (reader, writer) = UnixStream::pair()?;
        let handler = signal_hook::low_level::pipe::register(signal, writer)?;
        let token = self.watch_descriptor(reader.as_fd())?;
        self.signals.insert(token, (signal, handler, reader));
        Ok(token)
    }

    /// Closes the descriptors, which a template's shells must not share.
    pub fn close(self) -> WatchedSignals {
        let signals = self
            .signals
            .into_iter()
            .map(|(token, (signal, handler, _))| {
                signal_hook::low_level::unregister(handler);
                (token, signal)
            });
        WatchedSignals(signals.collect(), self.next_token)
    }

    /// Watches the signals under their old tokens.
    pub fn watch_again(
        &mut self,
        WatchedSignals(signals, next_token): WatchedSignals,
    ) -> io::Result<()> {
        for (token, signal) in signals {
            self.next_token = token.0;
            self.watch_signal(signal)?;
        }
        self.next_token = next_token;
        Ok(())
    }

    /// Does not wait. The kernel hands out ready descriptors in rotation, so none starves.
    pub fn next(&mut self) -> io::Result<Option<Token>> {
        let mut ready = [std::mem::MaybeUninit::uninit(); 1];
        let (ready, _) = epoll::wait(&self.epoll, &mut ready, Some(&Timespec::default()))?;
        let token = ready.first().map(|event| Token(event.data.u64()));
        if let Some((.., signal)) = token.and_then(|token| self.signals.get(&token)) {
            socket::drain_wakeups(signal);
        }
        Ok(token)
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
