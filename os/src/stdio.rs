//! Buffered standard output.

use std::io::Write;

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

/// Writes out what `print!`, `printf` and their like have buffered.
pub fn flush_output() {
    let _ = std::io::stdout().flush();
    // SAFETY: libc keeps `stdout` valid for the life of the process, and `fflush` locks it.
    unsafe { libc::fflush(stdout) };
}
