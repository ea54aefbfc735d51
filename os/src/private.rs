//! Descriptors that a forked child does not get. Close-on-exec does not protect them from a child
//! that never execs.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use crate::fork::in_every_child;

/// A bit for each descriptor up to the kernel's usual limit. Only the pages in use take memory.
static PRIVATE: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static WORDS_IN_USE: AtomicUsize = AtomicUsize::new(0);

/// A descriptor that refers to /dev/null in a forked child.
#[derive(Debug)]
pub struct PrivateFd(OwnedFd);

/// The descriptor's word and bit.
fn place(descriptor: impl AsFd) -> (usize, u64) {
    let number = descriptor.as_fd().as_raw_fd() as usize;
    (number / 64, 1 << (number % 64))
}

pub(crate) fn is_private(descriptor: BorrowedFd<'_>) -> bool {
    let (word, bit) = place(descriptor);
    PRIVATE
        .get(word)
        .is_some_and(|it| it.load(SeqCst) & bit != 0)
}

impl From<OwnedFd> for PrivateFd {
    fn from(descriptor: OwnedFd) -> Self {
        static REGISTER: Once = Once::new();
        REGISTER.call_once(|| in_every_child(replace_with_dev_null));
        let private = Self(descriptor);
        let (word, bit) = place(&private);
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
        let (word, bit) = place(&self.0);
        PRIVATE[word].fetch_and(!bit, SeqCst);
    }
}

/// The descriptors are replaced and not closed, since their owners will still close them.
extern "C" fn replace_with_dev_null() {
    // SAFETY: the path is a live string, and only descriptors that are marked are replaced.
    unsafe {
        let dev_null = libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
        for number in 0..WORDS_IN_USE.load(SeqCst) * 64 {
            let is_private = PRIVATE[number / 64].load(SeqCst) >> (number % 64) & 1 != 0;
            if is_private && libc::dup3(dev_null, number as i32, libc::O_CLOEXEC) < 0 {
                libc::abort();
            }
        }
        libc::close(dev_null);
    }
}
