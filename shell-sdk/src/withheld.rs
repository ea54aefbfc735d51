//! Keeps the parts of a database's error that can quote other users' rows from the caller.
//!
//! Callers can read what a TP prints during their own conversations. So the whole text is printed
//! after the conversation, where only operators see it.

use std::borrow::Cow;
use std::io::Write;
use std::sync::{Mutex, PoisonError};

use multitrans_protocol::text::printable;

/// The most texts that one conversation leaves for the log, and the most bytes of each.
const MAX_TEXTS: usize = 8;
const MAX_LENGTH: usize = 4000;
/// Where such parts start in PostgreSQL's errors, as libpq and the `postgres` crate write them.
const DETAILS: [&str; 4] = ["\nDETAIL:", "\nCONTEXT:", "\nQUERY:", ", detail: Some("];
/// MariaDB has the value in the middle of its message.
const DUPLICATE: [&str; 2] = ["Duplicate entry '", "' for key '"];

static WITHHELD: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// Returns `text` as the caller may see it. What is left out goes to the log.
pub fn redact(text: &str) -> Cow<'_, str> {
    let (public, first_cut) = without_details(text);
    let mut withheld = WITHHELD.lock().unwrap_or_else(PoisonError::into_inner);
    if public != text && withheld.len() < MAX_TEXTS {
        let line_start = text[..first_cut].rfind('\n').map_or(0, |at| at + 1);
        let rest = &text[line_start..];
        withheld.push(printable(&rest[..rest.floor_char_boundary(MAX_LENGTH)]));
    }
    public
}

/// Also returns where the first cut is.
fn without_details(text: &str) -> (Cow<'_, str>, usize) {
    let starts = DETAILS.iter().filter_map(|label| text.find(label));
    let text = &text[..starts.min().unwrap_or(text.len())];
    let Some(value) = text.find(DUPLICATE[0]).map(|at| at + DUPLICATE[0].len()) else {
        return (text.into(), text.len());
    };
    let rest = text[value..]
        .rfind(DUPLICATE[1])
        .map_or("", |at| &text[value + at..]);
    (format!("{}...{rest}", &text[..value]).into(), value)
}

/// What has been withheld since the last call.
pub fn take() -> Vec<String> {
    std::mem::take(&mut *WITHHELD.lock().unwrap_or_else(PoisonError::into_inner))
}

pub fn print(texts: &[String]) {
    for text in texts {
        let _ = writeln!(std::io::stderr(), "withheld from the last caller: {text}");
    }
}

#[cfg(test)]
mod tests {
    use super::without_details;

    #[test]
    fn rows_are_left_out_and_the_cause_stays() {
        for (text, public) in [
            ("no such item\nHINT: look", "no such item\nHINT: look"),
            (
                "violates check\nDETAIL:  Failing row contains (a\nb).",
                "violates check",
            ),
            ("bad input\nCONTEXT: COPY t: \"x\"\nDETAIL: y", "bad input"),
            (
                "1062: Duplicate entry 'a' for key 'b' for key 'k'",
                "1062: Duplicate entry '...' for key 'k'",
            ),
            ("Duplicate entry 'cut sho", "Duplicate entry '..."),
        ] {
            assert_eq!(without_details(text).0, public);
        }
    }
}
