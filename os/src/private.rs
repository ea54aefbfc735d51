//! Descriptors that a forked child does not get. Close-on-exec does nothing for one that never execs.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use crate::fork::in_every_child;

/// A bit for each descriptor up to the kernel's usual limit. Only the pages in use take memory.
static PRIVATE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// In a forked child it refers to /dev/null.
#[derive(Debug)]
pub struct PrivateFd(OwnedFd);

impl PrivateFd {
    fn place(&self) -> (usize, u64) {
        let number = self.0.as_raw_fd() as usize;
        (number / 64, 1 << (number % 64))
    }
}

impl From<OwnedFd> for PrivateFd {
    fn from(descriptor: OwnedFd) -> Self {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| in_every_child(cover_all));
        let private = Self(descriptor);
        let (word, bit) = private.place();
        PRIVATE[word].fetch_or(bit, SeqCst);
        WORDS_IN_USE.fetch_max(word + 1, SeqCst);
        private
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        let (word, bit) = self.place();
        PRIVATE[word].fetch_and(!bit, SeqCst);
    }
}

/// They are covered and not closed, since their owners will still close them.
extern "C" fn cover_all() {
    // SAFETY: the path is a live string, and only descriptors that are marked are replaced.
    unsafe {
        let nothing = libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
        for number in 0..WORDS_IN_USE.load(SeqCst) * 64 {
            let is_private = PRIVATE[number / 64].load(SeqCst) >> (number % 64) & 1 != 0;
            if is_private && libc::dup3(nothing, number as i32, libc::O_CLOEXEC) < 0 {
                libc::abort();
            }
        }
        libc::close(nothing);
    }
}
