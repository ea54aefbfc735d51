//! The resource limits of this process.

use rustix::process::{Pid, Resource, Rlimit, prlimit, setrlimit};
use serde::{Deserialize, Serialize};

/// Linux ignores the two that are left out, `Rss` and `Locks`.
const RESOURCES: [Resource; 14] = {
    use Resource::*;
    [
        As, Core, Cpu, Data, Fsize, Memlock, Msgqueue, Nice, Nofile, Nproc, Rtprio, Rttime,
        Sigpending, Stack,
    ]
};

/// The soft and the hard limit of each resource.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Limits([[Option<u64>; 2]; RESOURCES.len()]);

impl Limits {
    pub fn capture() -> Self {
        Self((RESOURCES.map(getrlimit)).map(|limit| [limit.current, limit.maximum]))
    }

    fn iter(&self) -> impl Iterator<Item = (Resource, Rlimit)> {
        let limits = self.0.map(|[current, maximum]| Rlimit { current, maximum });
        RESOURCES.into_iter().zip(limits)
    }

    /// Changes one of these values, and not the process's limit.
    pub fn change(&mut self, resource: Resource, to: impl Fn(Rlimit) -> Rlimit) {
        let each = self.0.iter_mut().zip(RESOURCES);
        for ([current, maximum], _) in each.filter(|(_, it)| *it == resource) {
            Rlimit {
                current: *current,
                maximum: *maximum,
            } = to(Rlimit {
                current: *current,
                maximum: *maximum,
            });
        }
    }

    /// Gives another process those limits that are above our own hard ones, if we have
    /// `CAP_SYS_RESOURCE`.
    pub(crate) fn raise_for(&self, process: Pid) {
        for (resource, limit) in self.iter() {
            if at_most(limit, getrlimit(resource).maximum) != limit {
                let _ = prlimit(Some(process), resource, limit);
            }
        }
    }

    /// Takes over what a program has changed from `before` to `after`, within these hard limits.
    pub(crate) fn keep_changes(&mut self, before: &Self, after: &Self) {
        for ((resource, before), (_, after)) in before.iter().zip(after.iter()) {
            self.change(resource, |mut limit| {
                if after.current != before.current {
                    limit.current = at_most(after, limit.maximum).current;
                }
                match after.maximum == before.maximum {
                    true => limit,
                    false => at_most(limit, after.maximum),
                }
            });
        }
    }

    /// Whether any of the process's hard limits is below the one here.
    pub(crate) fn is_any_lowered(&self) -> bool {
        (self.iter()).any(|(resource, limit)| at_most(limit, getrlimit(resource).maximum) != limit)
    }

    /// Sets the limits, each no higher than the present hard one.
    pub fn set_as_far_as_allowed(&self) -> rustix::io::Result<()> {
        self.iter().try_for_each(|(resource, limit)| {
            setrlimit(resource, at_most(limit, getrlimit(resource).maximum))
        })
    }

    /// Fails if a hard limit has been lowered, but restores the others all the same.
    pub fn restore(&self) -> rustix::io::Result<()> {
        let mut result = Ok(());
        for (resource, limit) in self.iter() {
            // A hard limit of zero can't have changed.
            if limit.maximum != Some(0) && getrlimit(resource) != limit {
                result = result.and(setrlimit(resource, limit));
            }
        }
        result
    }
}

/// Lowers both limits to `bound`. `None` is no limit.
pub fn at_most(limit: Rlimit, bound: Option<u64>) -> Rlimit {
    let lower = |value: Option<u64>| value.into_iter().chain(bound).min();
    Rlimit {
        current: lower(limit.current),
        maximum: lower(limit.maximum),
    }
}

/// Libraries use `prlimit`, which takes twice as long as this older call.
fn getrlimit(resource: Resource) -> Rlimit {
    let mut raw = [0u64; 2];
    // SAFETY: the call stores two 64-bit numbers.
    if unsafe { libc::syscall(libc::SYS_getrlimit, resource as u32, raw.as_mut_ptr()) } != 0 {
        return rustix::process::getrlimit(resource);
    }
    let [current, maximum] = raw.map(|limit| (limit != libc::RLIM_INFINITY).then_some(limit));
    Rlimit { current, maximum }
}
