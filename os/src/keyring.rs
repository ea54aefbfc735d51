//! The kernel's keyrings.

/// Joins a new session keyring, since whoever inherits one can use its keys. A failure is ignored,
/// because a kernel without keyrings has none to leak. One that users share is made read-only.
/// It is async-signal-safe.
pub fn leave_session(is_shared: bool) {
    const POSSESSOR_MAY_ONLY_LOOK: u32 = 0x0b00_0000;
    // SAFETY: the only pointer is a null, which asks for a new keyring without a name.
    unsafe {
        let keyring = libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0usize);
        if is_shared && keyring > 0 {
            libc::syscall(
                libc::SYS_keyctl,
                libc::KEYCTL_SETPERM,
                keyring,
                POSSESSOR_MAY_ONLY_LOOK,
            );
        }
    }
}

/// Links the user's keyring into the session's, as pam_keyinit does.
pub(crate) fn link_user() {
    let (user, session) = (libc::KEY_SPEC_USER_KEYRING, libc::KEY_SPEC_SESSION_KEYRING);
    // SAFETY: takes no pointer.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_LINK, user, session) };
}
