//! Follows the messages between the `postgres` crate and the server, and adds ours. It does no I/O.
//!
//! Only here can we see the errors of a TP's statements, and send our own statements in the TP's
//! round trips.

use std::collections::{HashMap, VecDeque};
use std::io;

use multitrans_postgresql::{SqlError, SqlRow};

/// The room that a buffer keeps, in bytes.
pub const BUFFER: usize = 16 << 10;
/// A message's type and length.
const HEADER: usize = 5;
/// The statements that could end a transaction. SAVEPOINT is among them, since a rollback to one
/// would take a later guard away.
const TRANSACTION_CONTROL: [&str; 6] =
    ["abort", "commit", "end", "prepare", "rollback", "savepoint"];

/// What the server has yet to answer.
#[derive(Clone, Copy, PartialEq)]
enum Awaited {
    /// Messages of the client's, whose answer ends with ReadyForQuery.
    Client,
    /// One of our statements, whose answer ends with CommandComplete.
    Statement,
    /// The guard, whose answer ends with ReadyForQuery. If it fails, so has the transaction.
    Guard,
}

/// One connection's state.
#[derive(Default)]
pub struct Wire {
    has_started_up: bool,
    /// The start of a message whose end has not come yet, in each direction.
    partly_sent: Vec<u8>,
    partly_received: Vec<u8>,
    awaited: VecDeque<Awaited>,
    /// Our messages, which go ahead of the client's next statement, and how many statements they run.
    ahead: Vec<u8>,
    statements_ahead: usize,
    /// The names under which the server knows our statements.
    prepared: HashMap<String, String>,
    is_copying: bool,
    /// The client's next Sync belongs to a COPY, and gets no answer of its own.
    ends_copy: bool,
    /// The statement to send ahead of the first that could end the transaction.
    pub guard: Option<&'static str>,
    /// Once it has, each transaction needs one, since the client may have prepared that statement.
    pub has_needed_guard: bool,
    pub has_written: bool,
    pub failure: Option<SqlError>,
    /// The last row that one of our statements has returned.
    pub last_row: SqlRow,
    pub backend_pid: i32,
}

impl Wire {
    /// Runs `sql` ahead of the client's next statement. If it fails, the server skips that
    /// statement, and the connection is lost.
    pub fn send_ahead(&mut self, sql: &str, parameters: &[&str]) {
        if !self.prepared.contains_key(sql) {
            let name = format!("multitrans_{}\0", self.prepared.len());
            write(&mut self.ahead, b'C', &[b"S", name.as_bytes()]);
            let parse = [name.as_bytes(), sql.as_bytes(), b"\0\0\0"];
            write(&mut self.ahead, b'P', &parse);
            self.prepared.insert(sql.to_owned(), name);
        }
        let mut values = Vec::from((parameters.len() as u16).to_be_bytes());
        for parameter in parameters {
            values.extend((parameter.len() as u32).to_be_bytes());
            values.extend(parameter.as_bytes());
        }
        // The portal has no name, and values go as text in both directions.
        let name = self.prepared[sql].as_bytes();
        write(
            &mut self.ahead,
            b'B',
            &[b"\0", name, b"\0\0", &values, b"\0\0"],
        );
        write(&mut self.ahead, b'E', &[b"\0\0\0\0\0"]);
        self.statements_ahead += 1;
    }

    /// Takes bytes from the client, and appends what is to go to the server.
    pub fn send(&mut self, bytes: &[u8], to_server: &mut Vec<u8>) {
        let mut unread = std::mem::take(&mut self.partly_sent);
        unread.extend_from_slice(bytes);
        let mut rest = &unread[..];
        // The first message has no type.
        if !self.has_started_up
            && let Some(length) = length_at(rest, 0)
            && let Some(message) = rest.split_off(..length)
        {
            self.has_started_up = true;
            self.awaited.push_back(Awaited::Client);
            to_server.extend_from_slice(message);
        }
        while self.has_started_up
            && let Some(message) = next_message(&mut rest)
        {
            if self.before_sending(message[0], &message[HEADER..], to_server) {
                to_server.extend_from_slice(message);
            }
        }
        let read = unread.len() - rest.len();
        self.partly_sent = without_start(unread, read);
    }

    /// Takes bytes from the server, and appends what is to go to the client.
    pub fn receive(&mut self, bytes: &[u8], to_client: &mut Vec<u8>) -> io::Result<()> {
        let mut unread = std::mem::take(&mut self.partly_received);
        unread.extend_from_slice(bytes);
        let mut rest = &unread[..];
        while let Some(message) = next_message(&mut rest) {
            if self.on_received(message[0], &message[HEADER..])? {
                to_client.extend_from_slice(message);
            }
        }
        let read = unread.len() - rest.len();
        self.partly_received = without_start(unread, read);
        Ok(())
    }

    /// Returns whether the message is to be sent.
    fn before_sending(&mut self, kind: u8, body: &[u8], to_server: &mut Vec<u8>) -> bool {
        // Query, Parse and Bind.
        if matches!(kind, b'Q' | b'P' | b'B') {
            to_server.append(&mut self.ahead);
            let count = std::mem::take(&mut self.statements_ahead);
            (self.awaited).extend(std::iter::repeat_n(Awaited::Statement, count));
            let sql = strings(body).nth((kind == b'P').into()).unwrap_or_default();
            let is_needed = |_: &mut _| kind != b'B' && may_control_transaction(sql);
            if let Some(guard) = self.guard.take_if(is_needed) {
                self.has_needed_guard = true;
                write(to_server, b'Q', &[guard.as_bytes(), b"\0"]);
                self.awaited.push_back(Awaited::Guard);
            }
        }
        match kind {
            // CopyDone and CopyFail. The client sends the second even if its COPY was refused, and
            // would take the answer for that to its next statement.
            b'c' | b'f' => {
                self.ends_copy = true;
                return self.is_copying;
            }
            b'S' if std::mem::take(&mut self.ends_copy) => {
                return std::mem::take(&mut self.is_copying);
            }
            b'S' | b'Q' => self.awaited.push_back(Awaited::Client),
            _ => {}
        }
        true
    }

    /// Returns whether the message is for the client.
    fn on_received(&mut self, kind: u8, body: &[u8]) -> io::Result<bool> {
        let awaited = self.awaited.front().copied().unwrap_or(Awaited::Client);
        match (awaited, kind) {
            // A notification, a notice and a changed setting may come at any time.
            (_, b'A' | b'N' | b'S') => return Ok(true),
            (Awaited::Statement, b'D') => self.last_row = row(body).unwrap_or_default(),
            (Awaited::Statement, b'C') | (Awaited::Guard, b'Z') => _ = self.awaited.pop_front(),
            (Awaited::Statement, b'E' | b'Z') => {
                return Err(io::Error::other(error(body).message));
            }
            (Awaited::Client, b'Z') => {
                self.awaited.pop_front();
                // The transaction is sound, so a savepoint has made up for any error.
                self.failure.take_if(|_| body == b"T");
            }
            (Awaited::Client, b'E') => {
                let error = error(body);
                if !error.is_aftereffect() {
                    self.failure = Some(error);
                }
            }
            (Awaited::Client, b'C') => {
                let is_write = [b"INSERT", b"UPDATE", b"DELETE"].map(|verb| body.starts_with(verb));
                self.has_written |= is_write.contains(&true) && !body.ends_with(b" 0\0");
                if body.starts_with(b"DEALLOCATE") || body.starts_with(b"DISCARD ALL") {
                    self.prepared.clear();
                }
            }
            (Awaited::Client, b'G') => self.is_copying = true,
            (Awaited::Client, b'K') => self.backend_pid = length_at(body, 0).unwrap_or(0) as i32,
            _ => {}
        }
        Ok(awaited == Awaited::Client)
    }
}

/// Never false for text with such a statement, since each statement follows a semicolon or the
/// start. It is true for some other text, such as a statement that starts with a comment.
fn may_control_transaction(sql: &[u8]) -> bool {
    sql.split(|&byte| byte == b';').any(|piece| {
        let start = piece.iter().position(|&byte| byte > b' ');
        let piece = &piece[start.unwrap_or(piece.len())..];
        let word = piece.split(|byte| !byte.is_ascii_alphabetic()).next();
        let is_word = |keyword: &&str| {
            word.unwrap_or_default()
                .eq_ignore_ascii_case(keyword.as_bytes())
        };
        piece.starts_with(b"--")
            || piece.starts_with(b"/*")
            || TRANSACTION_CONTROL.iter().any(is_word)
    })
}

fn write(buffer: &mut Vec<u8>, kind: u8, parts: &[&[u8]]) {
    let length = 4 + parts.iter().map(|part| part.len()).sum::<usize>();
    buffer.push(kind);
    buffer.extend((length as u32).to_be_bytes());
    parts.iter().for_each(|part| buffer.extend_from_slice(part));
}

fn length_at(bytes: &[u8], offset: usize) -> Option<usize> {
    Some(u32::from_be_bytes(*bytes.get(offset..)?.first_chunk()?) as usize)
}

fn next_message<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    bytes.split_off(..HEADER.max(1 + length_at(bytes, 1)?))
}

/// Gives up the room that a large message has taken.
fn without_start(mut bytes: Vec<u8>, length: usize) -> Vec<u8> {
    if length > 0 {
        bytes.drain(..length);
        bytes.shrink_to(BUFFER);
    }
    bytes
}

fn strings(body: &[u8]) -> impl Iterator<Item = &[u8]> {
    body.split(|&byte| byte == 0)
}

fn row(body: &[u8]) -> Option<SqlRow> {
    let (mut rest, mut row) = (body.get(2..)?, Vec::new());
    while let Some(length) = rest.split_off(..4) {
        row.push(match length_at(length, 0)? {
            0xffff_ffff => None,
            length => Some(String::from_utf8_lossy(rest.split_off(..length)?).into_owned()),
        });
    }
    Some(row)
}

fn error(body: &[u8]) -> SqlError {
    let field = |code: u8| {
        let value = strings(body).find_map(|field| field.strip_prefix(&[code]))?;
        Some(String::from_utf8_lossy(value).into_owned())
    };
    SqlError::of_server(
        field(b'C'),
        &field(b'M').unwrap_or_default(),
        field(b'D').as_deref(),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn message(kind: u8, body: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        write(&mut bytes, kind, &[body]);
        bytes
    }

    fn kinds(mut bytes: &[u8]) -> String {
        std::iter::from_fn(|| next_message(&mut bytes).map(|message| message[0] as char)).collect()
    }

    proptest! {
        #[test]
        fn the_client_gets_its_own_answers_alone_however_the_bytes_are_cut(size in 1..90usize) {
            let (mut wire, mut sent, mut received) = (Wire::default(), Vec::new(), Vec::new());
            wire.send_ahead("SELECT $1", &["alice"]);
            wire.guard = Some("guard");
            let start_up = [0, 0, 0, 8, 0, 3, 0, 0];
            let asked = [(b'C', "Ss0\0"), (b'S', ""), (b'Q', "SELECT 1; Commit\0")];
            let asked = asked.map(|(kind, body)| message(kind, body.as_bytes())).concat();
            for piece in [&start_up, &asked[..]].concat().chunks(size) {
                wire.send(piece, &mut sent);
            }
            prop_assert_eq!(kinds(&sent[start_up.len()..]), "CSCPBEQQ");

            let answers: [(u8, &[u8]); 15] = [
                (b'K', b"\0\0\0\x07...."), (b'Z', b"I"),
                (b'3', b""), (b'Z', b"I"),
                (b'3', b""), (b'1', b""), (b'2', b""), (b'S', b"a\0b\0"),
                (b'D', b"\0\x02\0\0\0\x01a\xff\xff\xff\xff"), (b'C', b"SELECT 1\0"),
                (b'C', b"DECLARE CURSOR\0"), (b'Z', b"T"),
                (b'C', b"INSERT 0 10\0"), (b'E', b"C40001\0Mlost\0\0"), (b'Z', b"E"),
            ];
            for piece in answers.map(|(kind, body)| message(kind, body)).concat().chunks(size) {
                wire.receive(piece, &mut received).unwrap();
            }
            prop_assert_eq!(kinds(&received), "KZ3ZSCEZ");
            prop_assert_eq!(&wire.last_row, &[Some("a".to_owned()), None]);
            prop_assert_eq!(wire.failure.unwrap().state.unwrap(), "40001");
            prop_assert!(wire.has_written && wire.backend_pid == 7 && wire.awaited.is_empty());
        }

        #[test]
        fn no_spelling_of_a_commit_goes_unguarded(
            sql in r"(SELECT ';[a-z]{0,3}';)?([ \t\n\r\x0b\x0c;]|--[a-z;]*\n|/\*[a-z;]*\*/){0,4}(?i-u:commit|end|abort|rollback)(| work|;|/\*\*/)"
        ) {
            prop_assert!(may_control_transaction(sql.as_bytes()));
        }
    }

    #[test]
    fn ordinary_statements_need_no_guard() {
        let sql = b"UPDATE commits SET state = CASE WHEN $1 THEN 'commit' END; SELECT 1;";
        assert!(!may_control_transaction(sql));
    }
}
