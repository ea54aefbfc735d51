//! What a caller can ask.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, bail, ensure};

use crate::note::{one_line, without_bom};

const USAGE: &str = "the requests are `list`, `read N`, `search TEXT`, and `send USER` with the message on the next lines";

#[derive(Debug, PartialEq)]
pub enum Request<'a> {
    List,
    Read(NonZeroUsize),
    Search(&'a str),
    Send { to: &'a str, message: &'a [u8] },
}

impl<'a> Request<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        let mut parts = without_bom(bytes)
            .trim_ascii_start()
            .splitn(2, |byte| *byte == b'\n');
        let (line, rest) = (
            parts.next().unwrap_or_default(),
            parts.next().unwrap_or_default(),
        );
        let line = str::from_utf8(line)
            .ok()
            .with_context(|| format!("the request is not UTF-8 text; {USAGE}"))?
            .trim();
        let (verb, argument) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let more_lines = !rest.trim_ascii().is_empty();
        let request = match (verb.to_ascii_lowercase().as_str(), argument.trim()) {
            ("list", "") => Self::List,
            ("read", number) => Self::Read(
                number
                    .parse()
                    .ok()
                    .context("`read` takes a note's number, from 1, as `list` shows it")?,
            ),
            ("search", text) if !text.is_empty() => Self::Search(text),
            ("send", to) if !to.is_empty() => {
                ensure!(
                    more_lines,
                    "there is no message; put it on the lines after `send USER`"
                );
                return Ok(Self::Send { to, message: rest });
            }
            ("", _) => bail!("the request is empty; {USAGE}"),
            _ => bail!("can't understand `{}`; {USAGE}", one_line(line)),
        };
        ensure!(
            !more_lines,
            "only `send` takes more than one line; make one call for each request"
        );
        Ok(request)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Request<'_>> {
        Request::parse(text.as_bytes())
    }

    #[test]
    fn line_endings_and_letter_case_make_no_difference() {
        for text in ["list", "LIST\n", "List\r\n", "\u{feff} list \n\n"] {
            assert_eq!(parse(text).unwrap(), Request::List);
        }
        assert_eq!(
            parse("Read\t 12\r\n").unwrap(),
            Request::Read(12.try_into().unwrap())
        );
        assert_eq!(
            parse("SEARCH Two words\n").unwrap(),
            Request::Search("Two words")
        );
        assert_eq!(
            parse("Send john\r\n\nHi\r\n").unwrap(),
            Request::Send {
                to: "john",
                message: b"\nHi\r\n"
            }
        );
    }

    #[test]
    fn a_bad_request_is_told_what_would_work() {
        for (text, advice) in [
            ("", "the requests are"),
            ("list janet", "the requests are"),
            ("search", "the requests are"),
            ("read 0", "from 1"),
            ("read ../janet/1", "from 1"),
            ("send john\n", "no message"),
            ("list\nread 1", "one call for each"),
            ("\x1b[2J", "`\\u{1b}[2J`"),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(advice), "{text:?}: {error}");
        }
    }
}
