//! Recovery's helper, which the scheduler starts for each scan of a database. It also carries out
//! `multitrans check --connect`.

fn main() -> std::process::ExitCode {
    // It would be a number, after the descriptor that the scheduler starts it by.
    let _ = rustix::thread::set_name(c"multitrans-recovery");
    multitrans_daemon::exit_with(multitrans_recovery::run())
}
