//! Makes each shell a UDP socket like the one that start-up has left, as syslog and statsd clients do.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, c_int};
use rustix::fs::{fcntl_getfl, fcntl_setfl};
use rustix::net::{self, SocketType, sockopt};

/// The options that matter to a sender.
const OPTIONS: [(c_int, c_int); 11] = [
    (SOL_SOCKET, libc::SO_BROADCAST),
    (SOL_SOCKET, libc::SO_RCVTIMEO),
    (SOL_SOCKET, libc::SO_SNDTIMEO),
    (IPPROTO_IP, libc::IP_MULTICAST_IF),
    (IPPROTO_IP, libc::IP_MULTICAST_TTL),
    (IPPROTO_IP, libc::IP_TOS),
    (IPPROTO_IP, libc::IP_TTL),
    (IPPROTO_IPV6, libc::IPV6_MULTICAST_HOPS),
    (IPPROTO_IPV6, libc::IPV6_MULTICAST_IF),
    (IPPROTO_IPV6, libc::IPV6_TCLASS),
    (IPPROTO_IPV6, libc::IPV6_V6ONLY),
];

/// Disconnects the socket, and returns the address that the program has bound it to. The kernel then
/// takes back whatever it chose itself when the socket first sent.
pub(super) fn disconnect(socket: BorrowedFd<'_>) -> io::Result<Option<SocketAddr>> {
    let address = || io::Result::Ok(SocketAddr::try_from(net::getsockname(socket)?)?);
    let before = address()?;
    net::connect_unspec(socket)?;
    let after = address()?;
    Ok((after.port() != 0 || !after.ip().is_unspecified()).then_some(before))
}

pub(super) fn copy(socket: BorrowedFd<'_>, peer: Option<SocketAddr>) -> io::Result<OwnedFd> {
    let (family, protocol) = (
        sockopt::socket_domain(socket)?,
        sockopt::socket_protocol(socket)?,
    );
    let copy = net::socket(family, SocketType::DGRAM, protocol)?;
    fcntl_setfl(&copy, fcntl_getfl(socket)?)?;
    for (level, name) in OPTIONS {
        let mut value = [0u64; 2];
        let (mut length, value) = (
            size_of_val(&value) as libc::socklen_t,
            value.as_mut_ptr().cast(),
        );
        // SAFETY: `value` has room for `length` bytes. An option of the other family only fails.
        unsafe {
            if libc::getsockopt(socket.as_raw_fd(), level, name, value, &mut length) == 0 {
                libc::setsockopt(copy.as_raw_fd(), level, name, value, length);
            }
        }
    }
    if let Some(peer) = peer {
        net::connect(&copy, &peer)?;
    }
    Ok(copy)
}
