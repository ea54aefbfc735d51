//! Under `preload`, makes the process that has run start-up fork the TP's shells.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;

use multitrans_client::default_socket;
use multitrans_os::private::PrivateFd;
use multitrans_os::socket::{self, Receiver};
use multitrans_os::template::inheritance::Inheritance;
use multitrans_os::template::{
    Cloned, InitialVariable, Monitor, Settings, Template, exit, privilege,
};
use multitrans_protocol::link::{Report, SHELL_VARIABLE, Schedule, ShellConfig};
use multitrans_protocol::message;
use multitrans_protocol::template::{ForkPlan, MAX_PLAN, Started};
use rustix::io::Errno;

use crate::reporter::Reporter;
use crate::{ErrorKind, Result, code_paths};

/// An interpreter's own `fork`, which returns what the C library's does.
pub type Fork<'a> = &'a dyn Fn() -> io::Result<i32>;

const REMEDY: &str = "Close or stop each before the first Get_Transaction, or make it after \
    `end_preload` (MTENDPRE in C and COBOL), which returns once in each shell. For a WSGI \
    application use `--preload LIBRARIES`. For a library's threads, see \"Common libraries\" in \
    docs/preload.md. Or remove `preload` from the profile";
/// The reason for a failed start shows only the last lines of output.
const MAX_NAMED: usize = 6;

/// The state of the process at the end of start-up.
struct Preloaded {
    inheritance: Inheritance,
    settings: Settings,
    marker: Option<InitialVariable>,
}

/// Keeps the power to change identity from start-up, and from all that it runs.
pub fn hold_back_privilege(config: &ShellConfig) -> Result<()> {
    if !privilege::is_held() {
        return Err(ErrorKind::State.because(
            "`preload` needs a capability that was lost when one program ran another; name the TP's own program in the profile",
        ));
    }
    // Under a ceiling the capability is worth no more than it is to any multi-trans shell.
    if !privilege::hold_back()? && config.schedule != Schedule::MultiTrans {
        return Err(ErrorKind::State.because(
            "a program was run before the SDK was loaded, and so got the capability that `preload` needs; name the TP's own program in the profile, and no script that wraps it",
        ));
    }
    Ok(())
}

/// Follows the scheduler's orders. It returns only in a new shell, with that shell's link and
/// lifeline. A failure ends the process, since no program could go on after it.
pub fn serve(orders: PrivateFd, reporter: &mut Reporter, fork: Option<Fork<'_>>) -> [OwnedFd; 2] {
    let mut serve = |orders| {
        let (template, preloaded) = prepare(reporter.output.as_fd())?;
        reporter.report_overhead();
        reporter.report(Report::Ready);
        let (monitor, channel) = clone_on_order(&template, &preloaded.settings, orders)?;
        start_shell(monitor, &channel, &preloaded, fork)
    };
    serve(orders).unwrap_or_else(|error| {
        let _ = writeln!(io::stderr(), "{error}");
        exit(1)
    })
}

fn prepare(output: BorrowedFd<'_>) -> io::Result<(Template, Preloaded)> {
    code_paths::check_libraries()?;
    let refuse = |things: &[String]| {
        let named = things[..things.len().min(MAX_NAMED)].join("\n- ");
        io::Error::other(format!(
            "with `preload`, start-up must leave nothing that forked shells would share or lose, but it left:\n- {named}\n{REMEDY}"
        ))
    };
    let template = Template::new()?.map_err(|name| refuse(&[format!("the thread `{name}`")]))?;
    let inheritance = Inheritance::survey(output, &default_socket())?;
    let preloaded = Preloaded {
        inheritance: inheritance.map_err(|things| refuse(&things))?,
        settings: Settings::capture(),
        marker: InitialVariable::find(SHELL_VARIABLE)?,
    };
    Ok((template, preloaded))
}

/// Returns only in a monitor, with its socket to the scheduler. `orders` is closed by then, so that
/// no shell can see another's.
fn clone_on_order<'a>(
    template: &'a Template,
    settings: &Settings,
    orders: PrivateFd,
) -> io::Result<(Monitor<'a>, UnixStream)> {
    loop {
        let mut receiver = Receiver {
            socket: orders.as_fd(),
            descriptors: Vec::new(),
        };
        if io::Read::read(&mut receiver, &mut [0])? == 0 {
            exit(0);
        }
        settings.restore_limits()?;
        let mut descriptors = receiver.descriptors.into_iter();
        let channel = UnixStream::from(descriptors.next().ok_or(io::ErrorKind::InvalidData)?);
        let cgroup = descriptors.next();
        match template.clone_monitor(cgroup.as_ref().map(AsFd::as_fd)) {
            Ok(Cloned::Monitor(monitor)) => return Ok((monitor, channel)),
            Ok(Cloned::Template { monitor }) => answer(&channel, Ok(monitor.as_raw_pid())),
            Err(error) => answer(&channel, Err(&error)),
        }
    }
}

fn answer(channel: &UnixStream, pid: Result<i32, &io::Error>) {
    let started: Started = pid.map_err(|error| {
        let errno = Errno::from_io_error(error).unwrap_or(Errno::INVAL);
        errno.raw_os_error()
    });
    // A scheduler that no longer listens has given up on this shell.
    let _ = socket::send(channel, &message::encode(&started), &[]);
}

/// Runs in the monitor, and returns in the shell.
fn start_shell(
    monitor: Monitor<'_>,
    channel: &UnixStream,
    preloaded: &Preloaded,
    fork: Option<Fork<'_>>,
) -> io::Result<[OwnedFd; 2]> {
    let mut receiver = Receiver {
        socket: channel.as_fd(),
        descriptors: Vec::new(),
    };
    let plan = message::read::<ForkPlan>(&mut receiver, MAX_PLAN);
    let descriptors = <[OwnedFd; 3]>::try_from(receiver.descriptors);
    let (Ok(mut plan), Ok([output, link, lifeline])) = (plan, descriptors) else {
        exit(1);
    };
    rustix::process::setsid()?;
    preloaded.inheritance.take_over(output.as_fd())?;
    monitor.reseed()?;
    set_variables(&monitor, &plan);
    // Without cgroups, the scheduler finds a shell's processes by the marker that /proc shows.
    if let Some((marker, own)) = preloaded
        .marker
        .as_ref()
        .zip(std::env::var_os(SHELL_VARIABLE))
    {
        monitor.overwrite(marker, own.as_bytes());
    }
    if let Some((user, login)) = &mut plan.user {
        privilege::become_user(user, login)?;
        // Until now, the generic ID's processes could lower the monitor's limits too.
        preloaded.settings.require_hard_limits()?;
        preloaded
            .settings
            .keep_changes(&plan.template_settings, login);
        login.take_on()?;
    }
    let shell = monitor.fork_shell(fork);
    if let Some(shell) = shell.inspect_err(|error| answer(channel, Err(error)))? {
        answer(channel, Ok(shell.as_raw_pid()));
        monitor.follow(shell, lifeline.as_fd());
    }
    if let Some(directory) = &plan.directory {
        directory.enter().map_err(|error| {
            io::Error::other(format!("cannot enter {}: {error}", directory.description()))
        })?;
        // Entering the directory can hang, so the scheduler is told when it is done.
        socket::wake(&link);
    }
    Ok([link, lifeline])
}

fn set_variables(monitor: &Monitor<'_>, plan: &ForkPlan) {
    for (name, value) in &plan.template_variables {
        if std::env::var_os(name).as_ref() == Some(value) {
            monitor.set_variable(name, None);
        }
    }
    for (name, value) in &plan.default_variables {
        if std::env::var_os(name).is_none() {
            monitor.set_variable(name, Some(value));
        }
    }
    for (name, value) in &plan.variables {
        monitor.set_variable(name, Some(value));
    }
}
