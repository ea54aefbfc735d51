//! The developer's end of a diversion.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use multitrans_os::private::PrivateFd;
use multitrans_os::socket::{self, Receiver};
use multitrans_protocol::control::{Hello, MAX_HELLO};
use multitrans_protocol::diversion::{
    DiversionHello, DiversionId, Notice, Registered, Registration,
};
use multitrans_protocol::{ErrorKind, Result, message};

use crate::{Greeted, greet};

/// A user's requests for one TP are diverted for as long as this is open. Its descriptor becomes
/// readable if the scheduler goes away.
#[derive(Debug)]
pub struct Diversion {
    connection: PrivateFd,
    pub registered: Registered,
}

impl Diversion {
    pub fn register(socket: &Path, registration: Registration) -> Result<Self> {
        let hello: Hello = Hello::Diversion(DiversionHello::Register(registration));
        let Greeted { stream, answer, .. } = greet(socket, &hello, None)?;
        Ok(Self {
            connection: OwnedFd::from(stream).into(),
            registered: answer,
        })
    }

    /// Returns whether a process has taken a request since the last notice.
    pub fn notify(&self, notice: Notice) -> Result<bool> {
        socket::send_waiting(self, &message::encode(&notice))?;
        message::read(&mut self.receiver(), MAX_HELLO)
    }

    /// Returns once new requests go to the installed program again.
    pub fn end(self) {
        if rustix::net::shutdown(&self, rustix::net::Shutdown::Write).is_ok() {
            let _ = io::copy(&mut self.receiver(), &mut io::sink());
        }
    }

    fn receiver(&self) -> Receiver<'_> {
        Receiver {
            socket: self.as_fd(),
            descriptors: Vec::new(),
        }
    }
}

impl AsFd for Diversion {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}

/// Makes this process the shell of a diversion. Returns its link, and the connection that must
/// stay open for as long as it serves.
pub fn accept(socket: &Path, id: DiversionId) -> Result<(OwnedFd, PrivateFd)> {
    let hello: Hello = Hello::Diversion(DiversionHello::Accept(id));
    let mut greeted = greet::<()>(socket, &hello, None)?;
    let link = greeted.descriptors.pop();
    let link = link.ok_or_else(|| ErrorKind::Protocol.because("the scheduler sent no link"))?;
    Ok((link, OwnedFd::from(greeted.stream).into()))
}
