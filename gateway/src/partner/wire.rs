//! The messages between a relay and a gateway. docs/remote-partners.md is their specification.

use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, BytesMut};
use multitrans_sdk::{Error, ErrorKind, Options};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::{Instant, Interval, MissedTickBehavior};

use crate::conversations::{REASONS, reason};
use crate::listen::{Stream, linger};

/// The ALPN name, which carries the version.
pub const PROTOCOL: &[u8] = b"multitrans/1";
/// How many bytes of frames are worth a message, and how many may wait to be written.
pub const ENOUGH: usize = 64 << 10;

const PREFIX: usize = 5;
const MOST_BODY: usize = 128 << 10;
const MOST_DETAIL: usize = 3072;
const READ_SIZE: usize = 16 << 10;
/// The keep-alive intervals of silence after which a peer counts as dead.
const MOST_SILENCE: u32 = 3;

#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    Ready,
    Allocate(Opening),
    Frames(Bytes),
    RequestToSend,
    /// Why the conversation is over, and a stdio program's exit status.
    End(Error, u8),
    Ping,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Opening {
    pub tp: String,
    pub user: Option<String>,
    pub options: Options,
    pub keepalive: Duration,
}

impl Message {
    fn encode(&self, out: &mut BytesMut) {
        let start = out.len();
        out.put_bytes(0, PREFIX);
        let put_name = |out: &mut BytesMut, name: &str| {
            out.put_u8(name.len() as u8);
            out.put_slice(name.as_bytes());
        };
        out[start] = match self {
            Self::Ready => 1,
            Self::Allocate(opening) => {
                let Options {
                    confirm,
                    basic,
                    duplex,
                    ..
                } = opening.options;
                out.put_u8(u8::from(confirm) | u8::from(basic) << 1 | u8::from(duplex) << 2);
                out.put_u16_le(opening.keepalive.as_millis().try_into().unwrap_or(u16::MAX));
                put_name(out, &opening.tp);
                out.put_slice(opening.user.as_deref().unwrap_or_default().as_bytes());
                2
            }
            Self::Frames(frames) => {
                out.put_slice(frames);
                3
            }
            Self::RequestToSend => 4,
            Self::End(verdict, exit_status) => {
                let detail = verdict.detail();
                out.put_u8(*exit_status);
                put_name(out, reason(verdict.kind()));
                out.put_slice(&detail.as_bytes()[..detail.floor_char_boundary(MOST_DETAIL)]);
                5
            }
            Self::Ping => 6,
        };
        let length = (out.len() - start - PREFIX) as u32;
        out[start + 1..start + PREFIX].copy_from_slice(&length.to_le_bytes());
    }

    /// Takes the first message out of `bytes`, if all of it is there.
    fn decode(bytes: &mut BytesMut) -> io::Result<Option<Self>> {
        let malformed = || io::Error::new(io::ErrorKind::InvalidData, "a malformed message came");
        let Some(&[kind, a, b, c, d]) = bytes.first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes([a, b, c, d]) as usize;
        if length > MOST_BODY {
            return Err(malformed());
        }
        if bytes.len() < PREFIX + length {
            return Ok(None);
        }
        bytes.advance(PREFIX);
        let body = bytes.split_to(length).freeze();
        Self::from_body(kind, body).map(Some).ok_or_else(malformed)
    }

    fn from_body(kind: u8, body: Bytes) -> Option<Self> {
        fn name_and_rest(length: u8, text: &[u8]) -> Option<(&str, &str)> {
            std::str::from_utf8(text)
                .ok()?
                .split_at_checked(length.into())
        }
        Some(match (kind, &body[..]) {
            (1, []) => Self::Ready,
            (2, &[flags @ 0..8, low, high, length, ref text @ ..]) => {
                let (tp, user) = name_and_rest(length, text)?;
                let milliseconds = u16::from_le_bytes([low, high]).max(100);
                Self::Allocate(Opening {
                    tp: tp.into(),
                    user: (!user.is_empty()).then(|| user.into()),
                    options: Options {
                        confirm: flags & 1 != 0,
                        basic: flags & 2 != 0,
                        duplex: flags & 4 != 0,
                        ..Options::default()
                    },
                    keepalive: Duration::from_millis(milliseconds.into()),
                })
            }
            (3, _) => Self::Frames(body),
            (4, []) => Self::RequestToSend,
            (5, &[exit_status, length, ref text @ ..]) => {
                let (name, detail) = name_and_rest(length, text)?;
                let known = REASONS.iter().find(|(_, known)| *known == name);
                let kind = known.map_or(ErrorKind::Abended, |(kind, _)| *kind);
                Self::End(kind.because(detail), exit_status)
            }
            (6, []) => Self::Ping,
            _ => return None,
        })
    }
}

/// A connection that reads and writes at once, and notices a dead peer.
pub struct Wire {
    stream: Stream,
    inbox: BytesMut,
    outbox: BytesMut,
    is_flushed: bool,
    ticks: Option<Interval>,
    silent_ticks: u32,
}

impl Wire {
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            inbox: BytesMut::new(),
            outbox: BytesMut::new(),
            is_flushed: true,
            ticks: None,
            silent_ticks: 0,
        }
    }

    /// With an interval, this side pings, and expects to hear from the other.
    pub fn keep_alive(&mut self, interval: Option<Duration>) {
        self.silent_ticks = 0;
        self.ticks = interval.map(|interval| {
            let mut ticks = tokio::time::interval_at(Instant::now() + interval, interval);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            ticks
        });
    }

    /// The message leaves during a later wait.
    pub fn send(&mut self, message: &Message) {
        message.encode(&mut self.outbox);
        self.is_flushed = false;
    }

    pub fn has_room(&self) -> bool {
        self.outbox.len() < ENOUGH
    }

    /// A message that has been read already.
    pub fn next(&mut self) -> io::Result<Option<Message>> {
        Message::decode(&mut self.inbox)
    }

    pub async fn receive(&mut self) -> io::Result<Message> {
        loop {
            match self.next()? {
                Some(message) => return Ok(message),
                None => self.progress(true).await?,
            }
        }
    }

    /// Keeps the connection alive without reading, until it fails.
    pub async fn stand_by(&mut self) -> io::Error {
        loop {
            if let Err(error) = self.progress(false).await {
                return error;
            }
        }
    }

    /// Resolves when bytes have come, when there is room again, or at a keep-alive tick.
    pub async fn progress(&mut self, reading: bool) -> io::Result<()> {
        poll_fn(|context| {
            let had_room = self.has_room();
            // What the peer said before it closed comes first: it may say why.
            let written = self.poll_write(context);
            if reading && self.poll_read(context)?.is_ready() {
                return Poll::Ready(Ok(()));
            }
            if let Poll::Ready(result) = written {
                result?;
            }
            if self.has_room() != had_room {
                return Poll::Ready(Ok(()));
            }
            self.poll_tick(context, reading)
        })
        .await
    }

    /// Whether the peer has neither spoken nor closed since the last conversation.
    pub async fn is_quiet(&mut self) -> bool {
        // The runtime has not looked at its sockets while the shell waited for work.
        tokio::task::yield_now().await;
        let mut context = Context::from_waker(Waker::noop());
        self.inbox.is_empty() && self.poll_read(&mut context).is_pending()
    }

    pub async fn close(mut self) {
        if self.stream.write_all(&self.outbox).await.is_ok() {
            linger(&mut self.stream).await;
        }
    }

    fn poll_write(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut stream = Pin::new(&mut self.stream);
        while !self.outbox.is_empty() {
            match std::task::ready!(stream.as_mut().poll_write(context, &self.outbox))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                length => self.outbox.advance(length),
            }
        }
        if !self.is_flushed {
            std::task::ready!(stream.poll_flush(context))?;
            self.is_flushed = true;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.inbox.reserve(READ_SIZE);
        let read = pin!(self.stream.read_buf(&mut self.inbox)).poll(context);
        self.silent_ticks *= u32::from(read.is_pending());
        Poll::Ready(match std::task::ready!(read) {
            Ok(1..) => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
            _ => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "it closed the connection",
            )),
        })
    }

    fn poll_tick(&mut self, context: &mut Context<'_>, reading: bool) -> Poll<io::Result<()>> {
        let Some(ticks) = &mut self.ticks else {
            return Poll::Pending;
        };
        std::task::ready!(ticks.poll_tick(context));
        // While our own program is not reading, the peer's pings can't get through.
        self.silent_ticks = if reading { self.silent_ticks + 1 } else { 0 };
        if self.silent_ticks > MOST_SILENCE {
            let message = format!("it has been silent for {:?}", ticks.period() * MOST_SILENCE);
            return Poll::Ready(Err(io::Error::new(io::ErrorKind::TimedOut, message)));
        }
        if self.outbox.is_empty() {
            self.send(&Message::Ping);
        }
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn examples() -> [(Message, &'static [u8]); 6] {
        let opening = Opening {
            tp: "MLF".into(),
            user: Some("jo".into()),
            options: Options {
                confirm: true,
                duplex: true,
                ..Options::default()
            },
            keepalive: Duration::from_secs(5),
        };
        [
            (Message::Ready, b"\x01\0\0\0\0"),
            (
                Message::Allocate(opening),
                b"\x02\x09\0\0\0\x05\x88\x13\x03MLFjo",
            ),
            (Message::Frames("ab".into()), b"\x03\x02\0\0\0ab"),
            (Message::RequestToSend, b"\x04\0\0\0\0"),
            (
                Message::End(ErrorKind::Abended.because("no"), 3),
                b"\x05\x0b\0\0\0\x03\x07abendedno",
            ),
            (Message::Ping, b"\x06\0\0\0\0"),
        ]
    }

    #[test]
    fn version_1_has_these_bytes() {
        for (message, bytes) in examples() {
            let mut encoded = BytesMut::new();
            message.encode(&mut encoded);
            assert_eq!(encoded, bytes);
            for cut in 0..bytes.len() {
                assert_eq!(Message::decode(&mut bytes[..cut].into()).unwrap(), None);
            }
            assert_eq!(Message::decode(&mut encoded).unwrap(), Some(message));
        }
    }

    #[test]
    fn a_long_message_is_refused_before_it_is_read() {
        assert!(Message::decode(&mut b"\x03\x01\0\x02\0"[..].into()).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn whatever_decodes_can_be_sent_on(example in 0..6usize, changes: Vec<(usize, u8)>) {
            let mut bytes = BytesMut::from(examples()[example].1);
            for (at, byte) in changes.into_iter().take(2) {
                let at = at % bytes.len();
                bytes[at] = byte;
            }
            if let Ok(Some(message)) = Message::decode(&mut bytes) {
                let mut encoded = BytesMut::new();
                message.encode(&mut encoded);
                prop_assert_eq!(Message::decode(&mut encoded).unwrap(), Some(message));
            }
        }
    }
}
