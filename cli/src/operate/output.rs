//! Writes to stdout and stderr. A reader that has left, as `head` does, is no failure.

use std::fmt::Display;
use std::io::{self, Write};

use anyhow::{Context, Result};
use multitrans_sdk::printable;
use serde_json::Value;

/// Prints `text` and a newline on stdout.
pub fn print(text: impl Display) -> Result<()> {
    write(format!("{text}\n").as_bytes())
}

pub fn write(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        other => other.context("can't write the output"),
    }
}

/// Prints a remark on stderr, where it stays out of a pipe.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

pub fn print_json(value: &Value) -> Result<()> {
    print(harmless_json(&format!("{value:#}")))
}

/// Prints one line of a JSON Lines stream.
pub fn print_json_line(value: &Value) -> Result<()> {
    print(harmless_json(&value.to_string()))
}

/// Several lines of the scheduler's, which may quote other people's text.
pub fn printable_lines(text: &str) -> String {
    let lines: Vec<_> = text.lines().map(printable).collect();
    lines.join("\n")
}

/// JSON escapes only the controls below space. Others act on a terminal too.
fn harmless_json(json: &str) -> String {
    let mut harmless = String::with_capacity(json.len());
    for character in json.chars() {
        let mut buffer = [0; 4];
        let text = &*character.encode_utf8(&mut buffer);
        if character <= '~' || printable(text) == text {
            harmless.push(character);
        } else {
            harmless.extend(text.encode_utf16().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    harmless
}

#[cfg(test)]
mod tests {
    #[test]
    fn json_keeps_its_value_and_loses_its_controls() {
        let value = serde_json::json!("é\x1b\x7f\u{9b}\u{202e}");
        let json = super::harmless_json(&value.to_string());
        assert_eq!(json, r#""é\u001b\u007f\u009b\u202e""#);
        assert_eq!(json.parse::<serde_json::Value>().unwrap(), value);
    }
}
