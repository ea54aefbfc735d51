//! Finds the scheduler's socket, connects to it, and exchanges the first two messages.
//!
//! The SDKs and the command line are built on this. It is not meant for users' programs.
#![forbid(unsafe_code)]

pub mod diversion;
pub mod interruption;

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use multitrans_os::{clock, socket};
use multitrans_protocol::control::{self, Hello, MAX_HELLO, MAX_REPLY};
use multitrans_protocol::message::{self, PREFIX_SIZE};
use multitrans_protocol::{Error, ErrorKind, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// `MULTITRANS_SOCKET`; else this user's own scheduler, if there is one; else the system's.
pub fn default_socket() -> PathBuf {
    if let Some(path) = std::env::var_os(control::SOCKET_VARIABLE).filter(|path| !path.is_empty()) {
        return path.into();
    }
    let uid = rustix::process::geteuid().as_raw();
    let private = control::private_socket(uid);
    // Anyone can make a directory in /tmp, and wait there for our requests.
    let ours = |path: &Path| {
        path.symlink_metadata()
            .is_ok_and(|entry| entry.uid() == uid)
    };
    if ours(&private) && private.parent().is_some_and(ours) {
        private
    } else {
        control::SYSTEM_SOCKET.into()
    }
}

/// A connection that the scheduler has accepted.
#[derive(Debug)]
pub struct Greeted<T> {
    /// The connection, in blocking mode.
    pub stream: UnixStream,
    /// What the scheduler said.
    pub answer: T,
    /// What came with the answer.
    pub descriptors: Vec<OwnedFd>,
}

/// Connects, says `hello`, and reads the `Result<T>` that answers it. `deadline` is on the
/// monotonic clock.
pub fn greet<T: DeserializeOwned>(
    path: &Path,
    hello: &Hello<impl Serialize>,
    deadline: Option<Duration>,
) -> Result<Greeted<T>> {
    let frame = message::encode(hello);
    if frame.len() > MAX_HELLO {
        return Err(
            ErrorKind::Parameter.because(format!("names may take {MAX_HELLO} bytes in all"))
        );
    }
    let stream = connect(path, deadline)?;
    // A scheduler that refuses at once may have closed already, and its answer is still there.
    let _ = socket::send_waiting(&stream, &frame);
    let mut descriptors = Vec::new();
    let mut prefix = [0; PREFIX_SIZE];
    fill(&stream, &mut prefix, &mut descriptors, deadline)?;
    let mut body = vec![0; message::body_length(prefix, MAX_REPLY)?];
    fill(&stream, &mut body, &mut descriptors, deadline)?;
    let answer = message::decode_body::<Result<T>>(&body)??;
    Ok(Greeted {
        stream,
        answer,
        descriptors,
    })
}

/// Waits while the socket's backlog is full.
fn connect(path: &Path, deadline: Option<Duration>) -> Result<UnixStream> {
    let unreachable = |error: Errno| {
        ErrorKind::Unreachable.because(format!(
            "{}: {error}; start `multitrans serve`, or name its socket in {}",
            path.display(),
            control::SOCKET_VARIABLE
        ))
    };
    let address = SocketAddrUnix::new(path).map_err(unreachable)?;
    let socket = net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    );
    let stream = UnixStream::from(socket.map_err(unreachable)?);
    loop {
        if let Some(left) = time_left(deadline, "the scheduler did not accept the connection")? {
            stream.set_write_timeout(Some(left))?;
        }
        match net::connect(&stream, &address) {
            Ok(()) => break,
            Err(Errno::INTR | Errno::AGAIN) => interruption::check()?,
            Err(error) => return Err(unreachable(error)),
        }
    }
    if deadline.is_some() {
        stream.set_write_timeout(None)?;
    }
    Ok(stream)
}

/// The scheduler closed the connection before it answered, as one that is stopping does.
pub fn unanswered() -> Error {
    ErrorKind::Unreachable.because("it closed the connection without an answer")
}

fn fill(
    stream: &UnixStream,
    mut buffer: &mut [u8],
    descriptors: &mut Vec<OwnedFd>,
    deadline: Option<Duration>,
) -> Result<()> {
    while !buffer.is_empty() {
        match socket::receive(stream, buffer, descriptors) {
            Ok(0) => return Err(unanswered()),
            Ok(length) => buffer = &mut buffer[length..],
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {
                return Err(unanswered());
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                interruption::check()?;
                let left = time_left(deadline, "the scheduler did not answer")?;
                socket::poll(&mut [PollFd::new(stream, PollFlags::IN)], left)?;
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// When `timeout` will have passed, on the monotonic clock.
pub fn deadline_after(timeout: Option<Duration>) -> Option<Duration> {
    clock::now().checked_add(timeout?)
}

/// The time until `deadline`. Once it has passed, the error says that `what` happened.
pub fn time_left(deadline: Option<Duration>, what: &str) -> Result<Option<Duration>> {
    let left = deadline.map(|deadline| deadline.saturating_sub(clock::now()));
    if left == Some(Duration::ZERO) {
        return Err(ErrorKind::TimedOut.because(format!("{what} before the deadline")));
    }
    Ok(left)
}
