//! The C library's allocator.

/// Has each large block go back to the system when it is freed. Left to itself, glibc comes to keep
/// them, in every thread's arena, and a process that runs for months holds its peak many times over.
pub fn return_large_blocks() {
    // SAFETY: takes no pointer, and changes only where later blocks come from.
    unsafe { libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10) };
}

/// Gives back the free pages amid small blocks, such as a closed database's cache, which only the
/// thread's arena that held it could use again.
pub fn trim() {
    // SAFETY: takes no pointer, and touches no block that is in use.
    unsafe { libc::malloc_trim(0) };
}
