//! Reads a TOML file key by key, and gathers every mistake in it with its place.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::OpenOptions;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::Problem;
use crate::value::{Mistake, Parsed, Value, closest};

/// The size of the largest configuration file or profile.
pub const MAX_FILE_BYTES: u64 = 4 << 20;
const MAX_PROBLEMS_PER_FILE: usize = 20;

/// A file's text.
pub(crate) struct Source {
    pub path: PathBuf,
    pub text: String,
}

impl Source {
    pub fn read(path: &Path) -> Result<Self, Problem> {
        let mut source = Self::read_verbatim(path)?;
        // The parser would keep a CRLF inside a multi-line string, such as a script for `sh -c`.
        source.text = source
            .text
            .trim_start_matches('\u{feff}')
            .replace("\r\n", "\n");
        Ok(source)
    }

    pub fn read_verbatim(path: &Path) -> Result<Self, Problem> {
        let problem = |message: &str, help| Problem::in_file(path, message, help);
        let unreadable = |error: io::Error| {
            problem(
                &format!("can't read the file: {error}"),
                "check its path and its permissions",
            )
        };
        // Without O_NONBLOCK, opening a FIFO would wait for a writer.
        let file = OpenOptions::new()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)
            .map_err(unreadable)?;
        if !file.metadata().map_err(unreadable)?.is_file() {
            return Err(problem(
                "this is not a regular file",
                "put a TOML file in its place",
            ));
        }
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES + 1)
            .read_to_end(&mut bytes)
            .map_err(unreadable)?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(problem(
                &format!("the file is larger than {} MiB", MAX_FILE_BYTES >> 20),
                "shorten it; a group can stand for a long list of users",
            ));
        }
        match String::from_utf8(bytes) {
            Ok(text) => Ok(Self {
                path: path.to_owned(),
                text,
            }),
            Err(error) => {
                let at = error.utf8_error().valid_up_to();
                Err(problem(
                    "the file is not UTF-8 text",
                    "save it with the encoding UTF-8",
                )
                .marking(&String::from_utf8_lossy(error.as_bytes()), at..at))
            }
        }
    }

    /// Where this file's relative paths start.
    pub fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(Path::new("/"))
    }

    pub fn parse(&self) -> Result<DeTable<'_>, Problem> {
        if self.text.trim().is_empty() {
            let help = "finish writing it; a main file with only a comment takes every default";
            return Err(Problem::in_file(&self.path, "the file is empty", help).marking("", 0..0));
        }
        DeTable::parse(&self.text).map(Spanned::into_inner).map_err(|error| {
            let message = format!("invalid TOML: {}", error.message());
            let help = r#"write each key once, as key = "text", key = ["a", "b"] or key = 1, with straight quotes"#;
            self.problem(Mistake::new(error.span().unwrap_or(0..0), message, help))
        })
    }

    /// The place of a dotted key's value.
    pub fn span_of(&self, key: &str) -> Option<Range<usize>> {
        let root = self.parse().ok()?;
        let mut parts = key.split('.');
        let first = root.get(parts.next()?)?;
        Some(
            parts
                .try_fold(first, |value, part| value.get_ref().get(part))?
                .span(),
        )
    }

    /// Lets `read` take the keys that it knows. Any other key is a mistake.
    pub fn check<T>(&self, read: impl FnOnce(&mut Table<'_>) -> T) -> Result<T, Vec<Problem>> {
        let root = self.parse().map_err(|problem| vec![problem])?;
        let findings = RefCell::default();
        let value = Table::visit(Some(&root), 0..0, TOP.into(), &findings, read);
        let mistakes = findings.into_inner().into_mistakes();
        if mistakes.is_empty() {
            return Ok(value);
        }
        Err(mistakes
            .into_iter()
            .map(|mistake| self.problem(mistake))
            .collect())
    }

    fn problem(&self, mistake: Mistake) -> Problem {
        Problem::in_file(&self.path, mistake.message, mistake.help)
            .marking(&self.text, mistake.span)
    }
}

const TOP: &str = "above the first [table] heading";

#[derive(Default)]
struct Findings {
    mistakes: Vec<Mistake>,
    /// Each key that was asked for, with the place where it belongs.
    homes: BTreeMap<&'static str, String>,
    /// Each key that nobody asked for, with the keys that its table has.
    unknown: Vec<(Spanned<String>, Vec<&'static str>)>,
}

impl Findings {
    /// Unknown keys come first, since a misspelt key often explains the other mistakes.
    fn into_mistakes(mut self) -> Vec<Mistake> {
        self.unknown.sort_by_key(|(key, _)| key.span().start);
        self.mistakes.sort_by_key(|mistake| mistake.span.start);
        let unknown = self.unknown.iter().map(|(key, known)| {
            let name = key.get_ref().as_str();
            let help = match (self.homes.get(name), closest(name, known.iter().copied())) {
                (Some(home), _) => format!("`{name}` belongs {home}"),
                (None, Some(near)) => format!("did you mean `{near}`?"),
                (None, None) => format!("the keys here are {}", known.join(", ")),
            };
            Mistake::new(key.span(), format!("unknown key `{name}`"), help)
        });
        unknown
            .chain(self.mistakes)
            .take(MAX_PROBLEMS_PER_FILE)
            .collect()
    }
}

/// One table of a file. A value with a mistake is recorded, and then reads as absent.
pub(crate) struct Table<'a> {
    entries: Option<&'a DeTable<'a>>,
    heading: Range<usize>,
    place: String,
    known: Vec<&'static str>,
    findings: &'a RefCell<Findings>,
}

impl<'a> Table<'a> {
    fn visit<T>(
        entries: Option<&'a DeTable<'a>>,
        heading: Range<usize>,
        place: String,
        findings: &'a RefCell<Findings>,
        read: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let mut table = Self {
            entries,
            heading,
            place,
            known: Vec::new(),
            findings,
        };
        let value = read(&mut table);
        for key in entries.into_iter().flat_map(|entries| entries.keys()) {
            if !table.known.contains(&key.get_ref().as_ref()) {
                let key = Spanned::new(key.span(), key.get_ref().to_string());
                findings
                    .borrow_mut()
                    .unknown
                    .push((key, table.known.clone()));
            }
        }
        value
    }

    /// Reads a key that may be absent.
    pub fn get<T>(
        &mut self,
        key: &'static str,
        parse: impl Fn(&Value<'_>) -> Parsed<T>,
    ) -> Option<T> {
        let value = self.take(key)?;
        self.record(parse(value))
    }

    /// Overwrites the default in `field`, if the key is there.
    pub fn set<T>(
        &mut self,
        field: &mut T,
        key: &'static str,
        parse: impl Fn(&Value<'_>) -> Parsed<T>,
    ) {
        if let Some(value) = self.get(key, parse) {
            *field = value;
        }
    }

    /// Reads a key that must be there. `example` is a value to suggest.
    pub fn require<T>(
        &mut self,
        key: &'static str,
        example: &str,
        parse: impl Fn(&Value<'_>) -> Parsed<T>,
    ) -> Option<T> {
        if !self.has(key) {
            let help = format!("add a line such as `{key} = {example}` {}", self.place);
            self.reject(key, format!("`{key}` is missing"), help);
        }
        self.get(key, parse)
    }

    /// Reads `[key]`. An absent table reads as an empty one.
    pub fn table<T>(&mut self, key: &'static str, read: impl FnOnce(&mut Self) -> T) -> T {
        let entries = self.take(key).and_then(|value| self.as_table(value, key));
        Self::visit(
            entries,
            self.span_of(key),
            format!("under [{key}]"),
            self.findings,
            read,
        )
    }

    /// Reads each `[key.NAME]`, in the order of the names.
    pub fn named_tables<T>(
        &mut self,
        key: &'static str,
        parse_name: impl Fn(&Value<'_>) -> Parsed<String>,
        mut read: impl FnMut(&mut Self) -> T,
    ) -> BTreeMap<String, T> {
        let heading = format!("{key}.NAME");
        let place = format!("under [{heading}]");
        // Learns the table's keys even if the file has no such table, to place a stray one.
        let reported = self.findings.borrow().mistakes.len();
        Self::visit(None, 0..0, place.clone(), self.findings, &mut read);
        self.findings.borrow_mut().mistakes.truncate(reported);

        let mut tables = BTreeMap::new();
        for (name, value) in self.entries_of(key, &heading) {
            let Some(entries) = self.as_table(value, &heading) else {
                continue;
            };
            let table = Self::visit(
                Some(entries),
                name.span(),
                place.clone(),
                self.findings,
                &mut read,
            );
            if let Some(parsed) = self.record(parse_name(&name))
                && tables.insert(parsed.clone(), table).is_some()
            {
                let message = format!("{key} `{parsed}` is defined twice");
                self.report(Mistake::new(
                    name.span(),
                    message,
                    "letter case makes no difference here; keep one",
                ));
            }
        }
        tables
    }

    /// Reads `[key]`, whose keys are the user's own. Call it after the file's other keys are read.
    pub fn map<T>(
        &mut self,
        key: &'static str,
        parse_name: impl Fn(&Value<'_>) -> Parsed<String>,
        parse: impl Fn(&Value<'_>) -> Parsed<T>,
    ) -> BTreeMap<String, T> {
        let mut map = BTreeMap::new();
        for (name, value) in self.entries_of(key, key) {
            let Some(parsed) = self.record(parse_name(&name)) else {
                continue;
            };
            // A line added at the end of the file lands in the last table.
            let home = self.findings.borrow().homes.get(parsed.as_str()).cloned();
            if let Some(home) = home {
                let message = format!("`{parsed}` is a setting, but stands under [{key}]");
                self.report(Mistake::new(
                    name.span(),
                    message,
                    format!("`{parsed}` belongs {home}"),
                ));
            } else if let Some(value) = self.record(parse(value)) {
                map.insert(parsed, value);
            }
        }
        map
    }

    pub fn has(&self, key: &str) -> bool {
        self.value(key).is_some()
    }

    /// Records a contradiction, at the value of `key`.
    pub fn reject(&self, key: &str, message: impl Into<String>, help: impl Into<String>) {
        self.report(Mistake::new(self.span_of(key), message, help));
    }

    fn span_of(&self, key: &str) -> Range<usize> {
        self.value(key).map_or(self.heading.clone(), Spanned::span)
    }

    fn value(&self, key: &str) -> Option<&'a Value<'a>> {
        self.entries?.get(key)
    }

    fn take(&mut self, key: &'static str) -> Option<&'a Value<'a>> {
        self.known.push(key);
        let homes = &mut self.findings.borrow_mut().homes;
        homes.entry(key).or_insert_with(|| self.place.clone());
        self.value(key)
    }

    /// The entries of `[key]`, with each name as a value that a parser can take.
    fn entries_of(&mut self, key: &'static str, heading: &str) -> Vec<(Value<'a>, &'a Value<'a>)> {
        let entries = self
            .take(key)
            .and_then(|value| self.as_table(value, heading));
        entries
            .into_iter()
            .flatten()
            .map(|(name, value)| {
                (
                    Spanned::new(name.span(), DeValue::String(name.get_ref().clone())),
                    value,
                )
            })
            .collect()
    }

    fn as_table(&self, value: &'a Value<'a>, heading: &str) -> Option<&'a DeTable<'a>> {
        let help = format!("write the heading [{heading}], with its keys below it");
        self.record(
            value
                .get_ref()
                .as_table()
                .ok_or_else(|| Mistake::expected(value, "a table", help)),
        )
    }

    fn record<T>(&self, parsed: Parsed<T>) -> Option<T> {
        parsed.map_err(|mistake| self.report(mistake)).ok()
    }

    fn report(&self, mistake: Mistake) {
        self.findings.borrow_mut().mistakes.push(mistake);
    }
}
