//! What a command line shows about a TP: its name, its files and its language.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use multitrans_process::programs::{self, TP};
use multitrans_profiles::{fold_name, is_tp_name};

use super::process::Command;

const DEBUGGERS: [&str; 7] = ["gdb", "rust-gdb", "cgdb", "lldb", "rust-lldb", "rr", "dlv"];
/// An argument with another extension may be a file that the TP writes.
const SCRIPTS: [&str; 10] = ["py", "pyz", "sh", "rb", "pl", "js", "lua", "php", "R", "jl"];
const MAX_NAME: usize = 64;

pub struct Program {
    executable: PathBuf,
    words: Vec<OsString>,
}

fn is_executable(path: &Path) -> bool {
    (path.metadata()).is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

fn script_extension(path: &Path) -> Option<&'static str> {
    let extension = path.extension()?;
    SCRIPTS.into_iter().find(|known| extension == *known)
}

impl Program {
    /// Finds the executable as a shell would. `words` is not empty.
    pub fn find(words: Vec<OsString>) -> Result<Self> {
        let name = Path::new(&words[0]);
        let executable = if name.as_os_str().as_encoded_bytes().contains(&b'/') {
            (name.metadata()).with_context(|| format!("can't run {}", name.display()))?;
            ensure!(
                is_executable(name),
                "{} is not executable; name its interpreter first, as in `python3 tp.py`",
                name.display()
            );
            name.to_owned()
        } else {
            let path = std::env::var_os("PATH").unwrap_or_default();
            let mut candidates = std::env::split_paths(&path).map(|it| it.join(name));
            candidates.find(|it| is_executable(it)).with_context(|| {
                let name = name.display();
                format!("{name} is not found in PATH; for a file here write ./{name}, or its interpreter first")
            })?
        };
        Ok(Self {
            executable: std::path::absolute(executable)?,
            words,
        })
    }

    fn is_one_of(&self, names: &[&str]) -> bool {
        (self.executable.file_name()).is_some_and(|own| names.iter().any(|name| own == *name))
    }

    /// A debugger starts the TP itself, as often as its user says.
    pub fn is_debugger(&self) -> bool {
        self.is_one_of(&DEBUGGERS)
    }

    pub fn is_web_application(&self) -> bool {
        self.words.iter().any(|word| word == "multitrans.wsgi")
    }

    /// The scripts and programs among the arguments.
    fn named_files(&self) -> impl Iterator<Item = &Path> {
        let paths = self.words[1..].iter().map(Path::new);
        paths.filter(|path| script_extension(path).is_some() || is_executable(path))
    }

    /// The files that are known to be part of the TP.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.named_files().chain([&*self.executable])
    }

    pub fn scripts(&self) -> impl Iterator<Item = &Path> {
        self.files().filter(|file| script_extension(file).is_some())
    }

    /// The extensions of further source files, where nothing tells which of them are used.
    pub fn source_extensions(&self) -> Vec<&'static str> {
        match self.is_one_of(&["cargo"]) {
            true => vec!["rs", "toml"],
            false => Vec::from_iter(
                self.files()
                    .filter_map(script_extension)
                    .filter(|it| *it != "py"),
            ),
        }
    }

    pub fn tp_name(&self) -> String {
        let words = || self.words.iter().filter_map(|word| word.to_str());
        let after = |option| words().skip_while(move |word| *word != option).nth(1);
        let application = || words().filter_map(|word| word.split_once(':')).next_back();
        let directory = std::env::current_dir().unwrap_or_default();
        let name = if self.is_web_application() {
            application().map(|(module, _)| module.as_ref())
        } else if self.is_one_of(&["cargo", "make"])
            || (self.is_one_of(&["sh", "bash"]) && after("-c").is_some())
        {
            let named = after("--bin").or(after("--example")).or(after("-p"));
            named.map(OsStr::new).or(directory.file_name())
        } else {
            let file = self.named_files().last().and_then(Path::file_stem);
            file.or(after("-m").map(OsStr::new))
        };
        let name = name.or(self.executable.file_stem()).unwrap_or_default();
        let is_allowed = |c: char| is_tp_name(c.encode_utf8(&mut [0; 4]));
        let name = name.to_string_lossy().replace(|c| !is_allowed(c), "_");
        fold_name(&name[..name.len().min(MAX_NAME)])
    }

    /// With `stdio`, the launcher holds the conversations, as it does in production.
    pub fn command(&self, stdio: bool, variables: &[(&str, OsString)]) -> Result<Command> {
        if !stdio {
            return Command::new(&self.executable, &self.words, variables);
        }
        let first = ["multitrans", "tp", "stdio"].map(OsString::from);
        let words = [&first[..], &[self.executable.clone().into()], &self.words].concat();
        Command::new(&programs::find(TP)?, &words, variables)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tp_is_named_after_what_the_developer_wrote() {
        for (line, name) in [
            ("python3 -u app/greet.py --log out.txt", "GREET"),
            ("python3 -m pdb greet.py", "GREET"),
            ("python3 -m shop.orders", "SHOP.ORDERS"),
            (
                "python3 -m multitrans.wsgi --threads 2 portal:app",
                "PORTAL",
            ),
            ("cargo run --bin orders", "ORDERS"),
            ("gdb --args /bin/cat -n", "CAT"),
            ("target/debug/orders", "ORDERS"),
            ("python3 grüße.py", "GR__E"),
        ] {
            let words = Vec::from_iter(line.split(' ').map(OsString::from));
            let executable = words[0].clone().into();
            assert_eq!(Program { executable, words }.tp_name(), name, "{line}");
        }
    }
}
