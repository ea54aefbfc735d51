//! The descriptors and mappings that start-up has left, and what each shell gets in their place.

use std::fs;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::path::Path;

use nix::errno::Errno;
use rustix::fs::{FileType, Mode, OFlags, SeekFrom, fcntl_getfl, fstat, major, seek};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType, sockopt};

use super::udp;

/// The C library's modules for SSSD and winbind keep a socket here, and open another after a fork.
const NSS_SOCKETS: [&str; 3] = [
    "/var/lib/sss/pipes/",
    "/run/samba/winbindd/",
    "/var/run/samba/winbindd/",
];
/// The major number of /dev/null, /dev/zero and /dev/urandom.
const MEMORY_DEVICES: u32 = 1;

#[derive(Debug)]
enum Treatment {
    /// All shells can safely use the one open file.
    Share,
    /// It is the template's output, and becomes the shell's.
    Redirect,
    /// The shell opens the file again, so that it has an offset and locks of its own.
    Reopen(OFlags, u64),
    /// The shell gets a new UDP socket, with this peer, so that no other shell receives its answers.
    NewSocket(Option<SocketAddr>),
    /// Its owner notices a fork, and connects again. The shell gets /dev/null.
    Disconnect,
}

/// The descriptors that a shell must not have as the template does.
#[derive(Debug)]
pub struct Inheritance(Vec<(RawFd, Treatment)>);

impl Inheritance {
    /// Fails with a description of each thing that shells can't share. The process must have one
    /// thread. `output` is the pipe behind its stdout, and `scheduler` the socket that clients use.
    pub fn survey(
        output: BorrowedFd<'_>,
        scheduler: &Path,
    ) -> io::Result<Result<Self, Vec<String>>> {
        let names = fs::read_dir("/proc/self/fd")?.map(|entry| Ok(entry?.file_name()));
        let names: Vec<_> = names.collect::<io::Result<_>>()?;
        let (mut treatments, mut obstacles) = (Vec::new(), shared_mappings()?);
        for number in names.iter().filter_map(|name| name.to_str()?.parse().ok()) {
            // The listing's own descriptor has been closed by now.
            let Ok(target) = fs::read_link(format!("/proc/self/fd/{number}")) else {
                continue;
            };
            // SAFETY: it is open, and there is no other thread to close it.
            let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
            if crate::private::is_private(descriptor) {
                continue;
            }
            match treatment(descriptor, &target, output, scheduler)? {
                Ok(Treatment::Share) => {}
                Ok(treatment) => treatments.push((number, treatment)),
                Err(what) => obstacles.push(format!("{what} (descriptor {number})")),
            }
        }
        crate::inherited::keep_from_programs();
        Ok(obstacles
            .is_empty()
            .then_some(Self(treatments))
            .ok_or(obstacles))
    }

    /// Call this in a monitor, while it still has the template's identity.
    pub fn take_over(&self, output: BorrowedFd<'_>) -> io::Result<()> {
        for &(number, ref treatment) in &self.0 {
            let path = format!("/proc/self/fd/{number}");
            match *treatment {
                Treatment::Share => {}
                Treatment::Redirect => replace(number, output)?,
                Treatment::Disconnect => replace(number, fs::File::open("/dev/null")?.as_fd())?,
                Treatment::NewSocket(peer) => {
                    // SAFETY: it has stayed open since the survey, and there is no other thread.
                    let socket = unsafe { BorrowedFd::borrow_raw(number) };
                    replace(number, udp::copy(socket, peer)?.as_fd())?;
                }
                Treatment::Reopen(flags, offset) => {
                    let file = rustix::fs::open(&path, flags, Mode::empty()).map_err(|error| {
                        let name = fs::read_link(&path).unwrap_or_default();
                        io::Error::other(format!("can't open {} again: {error}", name.display()))
                    })?;
                    seek(&file, SeekFrom::Start(offset))?;
                    replace(number, file.as_fd())?;
                }
            }
        }
        Ok(())
    }
}

fn replace(number: RawFd, with: BorrowedFd<'_>) -> io::Result<()> {
    let flags = match number {
        ..=libc::STDERR_FILENO => 0,
        _ => libc::O_CLOEXEC,
    };
    // SAFETY: the descriptor stays open for its owner, and only refers to another open file.
    Errno::result(unsafe { libc::dup3(with.as_raw_fd(), number, flags) })?;
    Ok(())
}

fn treatment(
    descriptor: BorrowedFd<'_>,
    target: &Path,
    output: BorrowedFd<'_>,
    scheduler: &Path,
) -> io::Result<Result<Treatment, String>> {
    let (file, output, flags) = (fstat(descriptor)?, fstat(output)?, fcntl_getfl(descriptor)?);
    let (name, access) = (target.display(), flags & OFlags::RWMODE);
    if let Some(kind) = target
        .to_str()
        .and_then(|it| it.strip_prefix("anon_inode:"))
    {
        return Ok(Err(format!(
            "an {} instance",
            kind.trim_matches(['[', ']'])
        )));
    }
    let reopen = |flags| {
        let kept =
            OFlags::RWMODE | OFlags::APPEND | OFlags::NONBLOCK | OFlags::DIRECT | OFlags::SYNC;
        seek(descriptor, SeekFrom::Current(0)).map(|at| Ok(Treatment::Reopen(flags & kept, at)))
    };
    Ok(match FileType::from_raw_mode(file.st_mode) {
        _ if flags.contains(OFlags::PATH) => Ok(Treatment::Share),
        _ if (file.st_dev, file.st_ino) == (output.st_dev, output.st_ino) => {
            Ok(Treatment::Redirect)
        }
        FileType::RegularFile if access == OFlags::RDWR => Err(format!(
            "the file {name}, open for reading and writing as a database's is"
        )),
        // This is a log. Unless they append, shells overwrite each other's lines.
        FileType::RegularFile if access == OFlags::WRONLY => reopen(flags | OFlags::APPEND)?,
        FileType::RegularFile | FileType::Directory => reopen(flags)?,
        FileType::CharacterDevice if major(file.st_rdev) == MEMORY_DEVICES => Ok(Treatment::Share),
        FileType::Socket => socket_treatment(descriptor, scheduler)?,
        FileType::Fifo if target.is_absolute() => Err(format!("the pipe {name}")),
        FileType::Fifo => Err("a pipe".into()),
        _ => Err(format!("the device {name}")),
    })
}

fn socket_treatment(
    socket: BorrowedFd<'_>,
    scheduler: &Path,
) -> io::Result<Result<Treatment, String>> {
    let is_datagram = sockopt::socket_type(socket)? == SocketType::DGRAM;
    let peer = net::getpeername(socket).ok().flatten();
    let family = sockopt::socket_domain(socket)?;
    if family != AddressFamily::UNIX {
        let peer = peer.and_then(|it| SocketAddr::try_from(it).ok());
        if is_datagram && matches!(family, AddressFamily::INET | AddressFamily::INET6) {
            return Ok(match udp::disconnect(socket)? {
                Some(address) => Err(format!("a UDP socket that is bound to {address}")),
                None => Ok(Treatment::NewSocket(peer)),
            });
        }
        return Ok(Err(match peer {
            Some(address) => format!("a connection to {address}"),
            None => "a network socket".into(),
        }));
    }
    let is_bound = net::getsockname(socket)?.addr_len() as usize > size_of::<libc::sa_family_t>();
    let peer = peer.and_then(|peer| SocketAddrUnix::try_from(peer).ok());
    let path = peer.as_ref().and_then(SocketAddrUnix::path_bytes);
    let path = path.map(String::from_utf8_lossy).unwrap_or_default();
    let is_from_scheduler = sockopt::socket_peercred(socket)
        .is_ok_and(|peer| Some(peer.pid) == rustix::process::getppid());
    Ok(match &*path {
        _ if is_from_scheduler || Path::new(&*path) == scheduler => Ok(Treatment::Disconnect),
        path if NSS_SOCKETS.iter().any(|it| path.starts_with(it)) => Ok(Treatment::Disconnect),
        "" => Err("a Unix socket, such as an event loop has".into()),
        // Such as /dev/log. Without an address, it gets no answers.
        _ if is_datagram && !is_bound => Ok(Treatment::Share),
        path => Err(format!("a connection to {path}")),
    })
}

/// Describes the writable shared mappings that a child would inherit.
fn shared_mappings() -> io::Result<Vec<String>> {
    let text = fs::read("/proc/self/smaps")?;
    let (mut found, mut name) = (Vec::new(), "");
    let text = String::from_utf8_lossy(&text);
    for line in text.lines() {
        let (first, rest) = line.split_once(' ').unwrap_or_default();
        let has = |flag| rest.split(' ').any(|it| it == flag);
        match first {
            // `dc` marks a mapping that a fork leaves out.
            "VmFlags:" if has("wr") && has("sh") && !has("dc") => found.push(match name {
                "" | "/dev/zero (deleted)" => "a writable shared mapping".into(),
                name => format!("a writable shared mapping of {name}"),
            }),
            _ if first.ends_with(':') => {}
            _ => name = rest.splitn(5, ' ').nth(4).unwrap_or_default().trim(),
        }
    }
    Ok(found)
}
