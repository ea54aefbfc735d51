//! The certificates and keys that a connection string names, or that libpq looks for at home.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::unistd::{User, geteuid};

use crate::string::invalid;
use crate::{ConnectionString, SslMode, error};

/// Opens a file for reading.
pub type Open<'a> = &'a dyn Fn(&Path) -> io::Result<File>;

pub struct Opened {
    pub path: PathBuf,
    pub file: File,
}

pub struct TlsFiles {
    pub roots: Option<Opened>,
    /// The client's certificate and its key.
    pub identity: Option<(Opened, Opened)>,
}

/// Puts the name of the process's account in `user`, if that is missing, and returns its home.
pub fn default_to_own_account(string: &mut ConnectionString) -> Option<PathBuf> {
    let account = User::from_uid(geteuid()).ok()??;
    string.set_default("user", &account.name);
    Some(account.dir)
}

impl TlsFiles {
    /// A file that the string names must be readable. libpq would go on without it, and so
    /// without the check that it was meant for.
    pub fn open(
        string: &ConnectionString,
        home: Option<&Path>,
        open: Open<'_>,
    ) -> io::Result<Self> {
        let find = |keyword: &str, at_home: &str| match string.get(keyword).map(PathBuf::from) {
            Some(path) if path.is_relative() => Err(invalid(keyword, "an absolute path")),
            Some(path) => match open(&path) {
                Ok(file) => Ok(Some(Opened { path, file })),
                Err(cause) => Err(unreadable(keyword, &path, &cause)),
            },
            None => Ok(home.and_then(|home| {
                let path = home.join(".postgresql").join(at_home);
                let file = open(&path).ok()?;
                Some(Opened { path, file })
            })),
        };
        let roots = find("sslrootcert", "root.crt")?;
        if roots.is_none() && string.ssl_mode() >= SslMode::VerifyCa {
            return Err(error(
                "nothing says who may sign the server's certificate; add sslrootcert=FILE, or sslrootcert=system for a public one",
            ));
        }
        // libpq reads this list whichever file has the roots.
        let revoked = home.map(|home| home.join(".postgresql/root.crl"));
        if let Some(list) = revoked.filter(|list| roots.is_some() && open(list).is_ok()) {
            let message = format!(
                "only libpq can honour the revocation list {}, and recovery and Rust TPs don't use it; \
                 remove the file, or run them under an account that has none",
                list.display()
            );
            return Err(io::Error::new(io::ErrorKind::Unsupported, message));
        }
        let certificate = match string.get("sslcertmode") {
            Some("disable") => None,
            _ => find("sslcert", "postgresql.crt")?,
        };
        let identity = match certificate {
            Some(certificate) => {
                let key = find("sslkey", "postgresql.key")?;
                let key = key.ok_or_else(|| invalid("sslkey", "set, to go with `sslcert`"))?;
                check_private(&key)?;
                Some((certificate, key))
            }
            None => None,
        };
        Ok(Self { roots, identity })
    }
}

fn unreadable(keyword: &str, path: &Path, cause: &io::Error) -> io::Error {
    let remedy = match cause.kind() {
        io::ErrorKind::PermissionDenied => "; let the account that connects read it",
        _ => "",
    };
    let path = path.display();
    error(format!("can't read `{keyword}` {path}: {cause}{remedy}"))
}

/// libpq's rule, so that a key that serves one language serves all.
fn check_private(Opened { path, file }: &Opened) -> io::Result<()> {
    let metadata = file.metadata()?;
    let forbidden = if metadata.uid() == 0 { 0o037 } else { 0o077 };
    match metadata.mode() & forbidden {
        0 => Ok(()),
        _ => Err(error(format!(
            "others can read `sslkey` {}; give it mode 600, or 640 if root owns it",
            path.display()
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Dialect;

    #[test]
    fn a_revocation_list_that_libpq_would_read_is_never_ignored() {
        let string = ConnectionString::parse("host=db", Dialect::Postgresql).unwrap();
        let with = |names: &[&str]| {
            let open = |path: &Path| match names.iter().any(|name| path.ends_with(name)) {
                true => File::open("/dev/null"),
                false => Err(io::ErrorKind::NotFound.into()),
            };
            TlsFiles::open(&string, Some("/home/a".as_ref()), &open).err()
        };
        assert!(with(&["root.crt"]).is_none() && with(&["root.crl"]).is_none());
        let refusal = with(&["root.crt", "root.crl"]).unwrap().to_string();
        assert!(refusal.contains("/home/a/.postgresql/root.crl"));
    }
}
