//! The C library's buffered output.

unsafe extern "C" {
    static stdout: *mut libc::FILE;
}

/// Writes out what `printf` and its like have buffered.
pub fn flush_output() {
    // SAFETY: libc keeps `stdout` valid for the life of the process, and `fflush` locks it.
    unsafe { libc::fflush(stdout) };
}
