//! Receive: fills a program's buffer by record, by logical record or to the brim.

use multitrans_sdk::{ErrorKind, Piece, State, Status};

use crate::conversation::Conversation;
use crate::failure::{Result, code, fail};
use crate::logical_records::Place;

/// The values of `data_received`.
#[derive(Clone, Copy, PartialEq)]
pub enum Data {
    None = 0,
    Stream = 1,
    Complete = 2,
    Incomplete = 3,
}

pub struct Arrival {
    pub data: Data,
    pub length: usize,
    status: Option<Status>,
}

impl Arrival {
    /// The partner's normal end is a return code, with which data may still come.
    pub fn status_received(&self) -> Result<i32> {
        match self.status {
            None => Ok(0),
            Some(Status::Send) => Ok(1),
            Some(Status::Confirm) => Ok(2),
            Some(Status::ConfirmSend) => Ok(3),
            Some(Status::ConfirmDeallocate) => Ok(4),
            Some(Status::Deallocate) => fail(
                code::DEALLOCATED_NORMAL,
                "the partner has ended the conversation",
            ),
        }
    }
}

impl Conversation {
    pub fn receive(&mut self, buffer: &mut [u8]) -> Result<Arrival> {
        let wait = !self.characteristics.receive_immediately;
        self.require(match wait {
            true => |state| !state.owes_confirmation(),
            false => |state| state == State::Receive,
        })?;
        let by_length = self.characteristics.basic && !self.characteristics.fill_buffer;
        let mut arrival = Arrival {
            data: Data::None,
            length: 0,
            status: None,
        };
        loop {
            let room = &mut buffer[arrival.length..];
            let most = if by_length {
                self.incoming.stride()
            } else {
                room.len()
            };
            let most = most.min(room.len());
            let received = match self.run(wait, |it| it.receive_piece(&mut room[..most])) {
                Ok(received) => received,
                Err(failure) if arrival.data == Data::None => return Err(failure),
                Err(failure) => {
                    // What came before the failure is delivered before it.
                    if failure.code != code::UNSUCCESSFUL {
                        self.defer(failure, State::Receive);
                    }
                    return Ok(arrival);
                }
            };
            arrival.length += received.length;
            arrival.status = received.status;
            if self.characteristics.basic {
                self.follow_lengths(&room[..received.length], received.status)?;
            }
            arrival.data = match received.piece {
                None => arrival.data,
                Some(Piece::Record) if !self.characteristics.basic => Data::Complete,
                Some(_) if !self.characteristics.basic => Data::Incomplete,
                // An empty record, from a partner that is not basic, adds nothing to the stream.
                Some(_) if received.length == 0 && most > 0 => arrival.data,
                Some(_) if !by_length => Data::Stream,
                Some(_) if self.incoming == Place::Boundary && most > 0 => Data::Complete,
                Some(_) => Data::Incomplete,
            };
            let is_full = arrival.length == buffer.len();
            if is_full || arrival.data == Data::Complete || arrival.status.is_some() {
                return Ok(arrival);
            }
        }
    }

    fn follow_lengths(&mut self, bytes: &[u8], status: Option<Status>) -> Result {
        match self.incoming.after(bytes) {
            Some(place) if place == Place::Boundary || status.is_none() => {
                self.incoming = place;
                Ok(())
            }
            _ => {
                let reason = "the conversation is basic, and what was sent is not logical records";
                self.abend(reason);
                Err(ErrorKind::Protocol.because(reason).into())
            }
        }
    }
}
