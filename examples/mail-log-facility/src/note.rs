//! One message: its bytes as stored, and what `list` and `search` need of it.

use std::borrow::Cow;
use std::panic::catch_unwind;

use mail_parser::{Addr, DateTime, MessageParser, MimeHeaders};
use multitrans_sdk::printable;
use unicode_normalization::UnicodeNormalization;

const MAX_MULTIPART_DEPTH: u32 = 8;
const MAX_FIELD_CHARS: usize = 200;
/// The last second of the year 9999.
const MAX_TIMESTAMP: i64 = 253_402_300_799;

pub struct Note {
    pub bytes: Vec<u8>,
    /// Time of delivery, sender and subject, between tabs. Safe to print.
    pub summary: String,
    /// The decoded sender, subject and text, after [`fold`].
    searchable: String,
}

impl Note {
    /// Any bytes are a note. What the parser can't make out is shown as `-`.
    pub fn new(bytes: Vec<u8>, delivered: i64) -> Self {
        // Anyone can send mail, and one note must not stop the loading of everyone's.
        let Decoded {
            from,
            subject,
            text,
        } = catch_unwind(|| decode(&with_line_feeds(without_bom(&bytes)))).unwrap_or_default();
        let delivered = DateTime::from_timestamp(delivered.clamp(0, MAX_TIMESTAMP)).to_rfc3339();
        Self {
            summary: format!("{delivered}\t{}\t{}", one_line(&from), one_line(&subject)),
            searchable: fold(&[from, subject, text].join("\n")),
            bytes,
        }
    }

    pub fn mentions(&self, folded_text: &str) -> bool {
        self.searchable.contains(folded_text)
    }
}

#[derive(Default)]
struct Decoded {
    from: String,
    subject: String,
    text: String,
}

fn decode(bytes: &[u8]) -> Decoded {
    let mut decoded = Decoded::default();
    if let Some(message) = MessageParser::default().parse_headers(bytes) {
        decoded.from = message
            .from()
            .and_then(|from| from.first())
            .map(sender)
            .unwrap_or_default();
        decoded.subject = message.subject().unwrap_or_default().to_owned();
    }
    gather_text(bytes, MAX_MULTIPART_DEPTH, &mut decoded.text);
    decoded
}

/// Gives the parser one text part at a time. Given a whole mail, it descends into attached
/// messages without limit, and one megabyte of those overflows the stack or fills the memory.
fn gather_text(part: &[u8], depth: u32, text: &mut String) {
    let parser = MessageParser::default();
    let head = parser.parse_headers(part);
    let kind = head.as_ref().and_then(MimeHeaders::content_type);
    if kind.is_none_or(|kind| kind.ctype() == "text") {
        let message = parser.parse(part);
        let body = message.as_ref().and_then(|message| message.body_text(0));
        *text += &body.unwrap_or_else(|| String::from_utf8_lossy(part));
        text.push('\n');
    } else if let Some(boundary) = kind.and_then(|kind| kind.attribute("boundary"))
        && depth > 0
    {
        let delimiter = format!("--{boundary}");
        let (mut start, mut at) = (None, 0);
        for line in part.split_inclusive(|byte| *byte == b'\n') {
            if let Some(b"" | b"--") = line.trim_ascii_end().strip_prefix(delimiter.as_bytes())
                && let Some(start) = start.replace(at + line.len())
            {
                gather_text(&part[start..at], depth - 1, text);
            }
            at += line.len();
        }
    }
}

fn sender(from: &Addr<'_>) -> String {
    match (from.name(), from.address()) {
        (Some(name), Some(address)) => format!("{name} <{address}>"),
        (name, address) => name.or(address).unwrap_or_default().to_owned(),
    }
}

/// Drops differences that a reader does not search by: letter case, composed accents, kinds of space.
pub fn fold(text: &str) -> String {
    match text.is_ascii() {
        true => text.to_ascii_lowercase(),
        false => text.nfkc().flat_map(char::to_lowercase).collect(),
    }
}

/// The parser would read a note whose lines end in CR alone as one header.
fn with_line_feeds(bytes: &[u8]) -> Cow<'_, [u8]> {
    let feed = |byte: &u8| if *byte == b'\r' { b'\n' } else { *byte };
    match bytes.contains(&b'\n') {
        true => bytes.into(),
        false => bytes.iter().map(feed).collect(),
    }
}

pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// Shortens someone else's text to one field that can't steer a terminal or start a line.
pub fn one_line(text: &str) -> String {
    match text.trim() {
        "" => "-".to_owned(),
        text => {
            let spaced = |c: char| if c.is_whitespace() { ' ' } else { c };
            printable(
                &text
                    .chars()
                    .take(MAX_FIELD_CHARS)
                    .map(spaced)
                    .collect::<String>(),
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn line_ends_accents_and_spaces_may_be_spelled_otherwise() {
        let mail = "From: z@example.org\rSubject: Noon\r\rAt\u{a0}the cafe\u{301}\r";
        let note = Note::new(mail.into(), 0);
        assert_eq!(note.summary, "1970-01-01T00:00:00Z\tz@example.org\tNoon");
        assert!(note.mentions(&fold("at the CAFÉ")));
    }

    #[test]
    fn encoded_headers_and_text_are_decoded() {
        let mail = "\u{feff}From: =?iso-8859-1?q?Zo=EB?= <z@example.org>\r\nSubject: two\r\n lines\r\n\
                    Content-Transfer-Encoding: base64\r\n\r\nTHVuY2ggYXQgbm9vbg==\r\n";
        let note = Note::new(mail.into(), 86_400);
        assert_eq!(
            note.summary,
            "1970-01-02T00:00:00Z\tZoë <z@example.org>\ttwo lines"
        );
        assert!(note.mentions("lunch at") && note.mentions("zoë") && !note.mentions("base64"));
    }

    #[test]
    fn text_is_found_in_every_part_but_attachments() {
        let mail = "Content-Type: Multipart/Mixed; boundary=\"b\"\n\n--b\n\nbare\n\
                    --b\nContent-Type: multipart/alternative; boundary=bb\n\n\
                    --bb\nContent-Type: TEXT/html; charset=latin1\nContent-Transfer-Encoding: quoted-printable\n\n\
                    <p>caf=E9 <b>noir</b></p>\n--bb--\n--b\nContent-Type: image/png\n\npixels\n--b--\n";
        for mail in [mail.to_owned(), mail.replace('\n', "\r\n")] {
            let note = Note::new(mail.into(), 0);
            assert!(
                note.mentions("bare") && note.mentions("café noir") && !note.mentions("pixels")
            );
        }
        assert!(Note::new("No headers at all".into(), 0).mentions("no headers"));
    }

    #[test]
    fn a_hostile_subject_stays_in_its_field() {
        let note = Note::new(
            "Subject: =?utf-8?q?a=0A2=09b=1B[2J=C2=9B=E2=80=AE?=\n\n".into(),
            -1,
        );
        assert_eq!(
            note.summary,
            "1970-01-01T00:00:00Z\t-\ta 2 b\\u{1b}[2J\\u{9b}\\u{202e}"
        );
        let long = Note::new(
            format!("Subject: {}\n\n", "é".repeat(5000)).into(),
            i64::MAX,
        );
        assert_eq!(
            long.summary,
            format!("9999-12-31T23:59:59Z\t-\t{}", "é".repeat(200))
        );
    }

    #[test]
    fn deep_nesting_is_survived() {
        let attached = "Content-Type:message/rfc822\n";
        let layers = format!("{attached}\n").repeat(50_000);
        let encoded = format!("{attached}Content-Transfer-Encoding: quoted-printable\n\n{layers}");
        let multipart =
            (0..20_000).map(|n| format!("Content-Type: multipart/mixed; boundary={n}\n\n--{n}\n"));
        let closings = (0..20_000).rev().map(|n| format!("--{n}--\n"));
        for mail in [layers, encoded, multipart.chain(closings).collect()] {
            let note = Note::new(format!("Subject: deep\n{mail}").into(), 0);
            assert!(note.summary.ends_with("\tdeep"));
        }
    }
}
