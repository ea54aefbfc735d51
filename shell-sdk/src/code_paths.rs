//! Refuses a start that would load users' code into a process with more power or secrets than theirs.

use std::ffi::OsStr;
use std::fs;
use std::io::{
    self,
    ErrorKind::{NotADirectory, NotFound, PermissionDenied},
};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use multitrans_os::root_only::{self, Fault};
use multitrans_os::template::privilege;

const COBOL: &str = "COB_LIBRARY_PATH";
/// Each lists directories from which a library loads code whenever it needs some.
const SEARCH_PATHS: [&str; 7] = [
    "LD_LIBRARY_PATH",
    COBOL,
    "GCONV_PATH",
    "LTDL_LIBRARY_PATH",
    "OPENSSL_ENGINES",
    "OPENSSL_MODULES",
    "SASL_PATH",
];

/// For a process that will work in its callers' directories.
pub fn check_search_paths() -> io::Result<()> {
    for name in SEARCH_PATHS {
        let Some(value) = std::env::var_os(name).filter(|value| !value.is_empty()) else {
            continue;
        };
        let refuse = |why: &str| io::Error::other(format!("{name} is {value:?}, {why}"));
        let mut list = value.as_bytes();
        if name == COBOL {
            list = list.strip_suffix(b":.").ok_or_else(|| {
                refuse("so GnuCOBOL would look for modules in a user's directory first; end it with `:.`, which makes that the last place")
            })?;
        }
        for element in list.split(|byte| b":;".contains(byte)) {
            if element.starts_with(b"/") {
                require_root_only(Path::new(OsStr::from_bytes(element)))?;
            } else if !element.starts_with(b"$ORIGIN") && !element.starts_with(b"${ORIGIN}") {
                return Err(refuse(
                    "and an empty or relative element would load code from a user's directory; list only absolute paths, with no `:` to spare",
                ));
            }
        }
    }
    Ok(())
}

/// Checks the program and the libraries that it has loaded.
pub fn check_libraries() -> io::Result<()> {
    for line in fs::read("/proc/self/maps")?.split(|&byte| byte == b'\n') {
        let mut fields = line.splitn(6, |&byte| byte == b' ');
        let is_code = fields.nth(1).is_some_and(|access| access.contains(&b'x'));
        let name = fields.nth(3).unwrap_or_default().trim_ascii_start();
        // A just-in-time compiler keeps its code in a deleted file.
        if is_code && name.starts_with(b"/") && !name.ends_with(b" (deleted)") {
            require_root_only(Path::new(OsStr::from_bytes(name)))?;
        }
    }
    Ok(())
}

/// In a template that can become root, fails if anyone else can change or create `path`.
pub fn require_root_only(path: &Path) -> io::Result<()> {
    if !privilege::can_become_root() {
        return Ok(());
    }
    let mut result = root_only::check(path);
    // What is missing or out of reach is as safe as the directory above it.
    if let Err((part, Fault::Unreadable(error))) = &result
        && matches!(error.kind(), NotFound | NotADirectory | PermissionDenied)
        && let Some(parent) = part.parent()
    {
        result = root_only::check(parent);
    }
    result.map_err(|(part, fault)| {
        io::Error::other(format!(
            "with `preload`, start-up can become root, so only root may be able to change its code. It loads code from {path:?}, but {part:?} {fault}. Move the code to a place that only root can change, or remove `preload` from the profile"
        ))
    })
}
