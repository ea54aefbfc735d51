//! A variable in the environment that the program was started with, which is the one that /proc shows.

use std::{fs, io, ptr, slice};

/// The number of `env_start` among the fields of /proc/PID/stat that follow the name.
const ENVIRONMENT_FIELD: usize = 47;

/// Where the value lies in memory.
#[derive(Debug)]
pub struct InitialVariable {
    pub(super) value: *mut u8,
    pub(super) length: usize,
}

impl InitialVariable {
    /// Finds nothing if the program has reused that memory, as `setproctitle` does.
    pub fn find(name: &str) -> io::Result<Option<Self>> {
        let stat = fs::read("/proc/self/stat")?;
        let stat = String::from_utf8_lossy(&stat);
        let fields = stat
            .rsplit(')')
            .next()
            .unwrap_or_default()
            .split_whitespace();
        let mut addresses = fields.skip(ENVIRONMENT_FIELD).flat_map(str::parse::<usize>);
        let (Some(start @ 1..), Some(end)) = (addresses.next(), addresses.next()) else {
            return Ok(None);
        };
        // SAFETY: the kernel has put the environment there, on the stack, which stays mapped.
        let block: &[u8] = unsafe {
            slice::from_raw_parts(
                ptr::with_exposed_provenance(start),
                end.saturating_sub(start),
            )
        };
        let mut entries = block.split(|&byte| byte == 0);
        let value = entries.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        Ok(value.map(|value| Self {
            value: ptr::with_exposed_provenance_mut(value.as_ptr().addr()),
            length: value.len(),
        }))
    }
}
