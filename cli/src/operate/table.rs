//! The one kind of table that commands print.
//!
//! In a terminal that is too narrow, long text loses its middle and optional columns go. A figure
//! is never cut, and a pipe gets everything.

use std::fmt::Display;
use std::io;

use anyhow::Result;
use multitrans_sdk::printable;
use unicode_truncate::UnicodeTruncateStr;
use unicode_width::UnicodeWidthStr;

use super::output;

const GAP: &str = "  ";
/// Text keeps this width for as long as an optional column can go instead.
const READABLE: usize = 16;
/// Text keeps this width even if the lines then wrap.
const LEAST: usize = 7;

/// Built column by column: `Table::of(&shells).text("TP", |shell| &shell.tp).print()`.
pub struct Table<'a, Row> {
    rows: &'a [Row],
    columns: Vec<Column>,
}

struct Column {
    /// The heading, then one for each row.
    cells: Vec<String>,
    width: usize,
    is_figure: bool,
    is_optional: bool,
}

impl<'a, Row> Table<'a, Row> {
    pub fn of(rows: &'a [Row]) -> Self {
        Self {
            rows,
            columns: Vec::new(),
        }
    }

    /// Adds a column of anyone's text, aligned to the left.
    pub fn text<T: Display>(self, heading: &str, cell: impl Fn(&'a Row) -> T) -> Self {
        self.column(heading, cell, false)
    }

    /// Adds a column that is aligned to the right, and never cut.
    pub fn figure<T: Display>(self, heading: &str, cell: impl Fn(&'a Row) -> T) -> Self {
        self.column(heading, cell, true)
    }

    /// Lets a narrow terminal go without the column just added. The rightmost goes first.
    pub fn optional(mut self) -> Self {
        if let Some(column) = self.columns.last_mut() {
            column.is_optional = true;
        }
        self
    }

    pub fn print(&self) -> Result<()> {
        let terminal = rustix::termios::tcgetwinsize(io::stdout()).ok();
        let width = terminal.map(|size| usize::from(size.ws_col));
        let width = width.filter(|&width| width > 0).unwrap_or(usize::MAX);
        output::print(self.lines(width).join("\n"))
    }

    /// Like [`Self::print`], but a table without rows is only a remark on stderr.
    pub fn print_or(&self, remark: impl Display) -> Result<()> {
        if self.rows.is_empty() {
            output::note(remark);
            return Ok(());
        }
        self.print()
    }

    /// The headings, then a line for each row, fitted to `room` columns.
    pub fn lines(&self, room: usize) -> Vec<String> {
        let mut shown: Vec<_> = self.columns.iter().collect();
        while total_width(&shown, READABLE) > room
            && let Some(last) = shown.iter().rposition(|column| column.is_optional)
        {
            shown.remove(last);
        }
        let widest = shown.iter().map(|column| column.width).max().unwrap_or(0);
        let most_text = (LEAST..=widest.min(room))
            .rfind(|&most_text| total_width(&shown, most_text) <= room)
            .unwrap_or(LEAST);
        let line = |index| {
            let cells: Vec<_> = shown.iter().map(|it| it.cell(index, most_text)).collect();
            cells.join(GAP).trim_end().to_owned()
        };
        (0..=self.rows.len()).map(line).collect()
    }

    fn column<T: Display>(
        mut self,
        heading: &str,
        cell: impl Fn(&'a Row) -> T,
        is_figure: bool,
    ) -> Self {
        let mut cells = vec![heading.to_owned()];
        cells.extend(self.rows.iter().map(|it| printable(&cell(it).to_string())));
        self.columns.push(Column {
            width: cells.iter().map(|cell| cell.width()).max().unwrap_or(0),
            cells,
            is_figure,
            is_optional: false,
        });
        self
    }
}

impl Column {
    fn width_within(&self, most_text: usize) -> usize {
        if self.is_figure {
            self.width
        } else {
            self.width.min(most_text)
        }
    }

    fn cell(&self, index: usize, most_text: usize) -> String {
        let width = self.width_within(most_text);
        let text = shorten(&self.cells[index], width);
        let padding = " ".repeat(width.saturating_sub(text.width()));
        if self.is_figure {
            padding + &text
        } else {
            text + &padding
        }
    }
}

fn total_width(columns: &[&Column], most_text: usize) -> usize {
    let cells: usize = columns.iter().map(|it| it.width_within(most_text)).sum();
    cells + GAP.len() * columns.len().saturating_sub(1)
}

/// Keeps both ends, since long names often differ only at one of them.
fn shorten(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let (start, used) = text.unicode_truncate(width / 2);
    let (end, _) = text.unicode_truncate_start(width - used - 1);
    format!("{start}…{end}")
}

#[cfg(test)]
mod tests {
    use super::Table;

    fn lines(room: usize) -> Vec<String> {
        Table::of(&[("a-long-name-that-ends-in-1", 7), ("日本\x1b", 1234567890)])
            .text("NAME", |row| row.0)
            .figure("COUNT", |row| row.1)
            .text("NOTE", |_| "spare")
            .optional()
            .lines(room)
    }

    #[test]
    fn aligns_wide_characters_and_escapes_controls() {
        let expected = [
            "NAME                             COUNT  NOTE",
            "a-long-name-that-ends-in-1           7  spare",
            r"日本\u{1b}                  1234567890  spare",
        ];
        assert_eq!(lines(usize::MAX), expected);
    }

    #[test]
    fn cuts_text_then_drops_columns_and_never_cuts_a_figure() {
        assert_eq!(lines(35)[1], "a-long-n…ds-in-1           7  spare");
        assert_eq!(lines(34)[1], "a-long-name…-ends-in-1           7");
        for room in 0..50 {
            let lines = lines(room);
            assert!(lines[2].contains("1234567890"));
            assert!(lines[1].chars().count() <= room.max(19));
        }
    }
}
