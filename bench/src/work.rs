//! TPs that do more than echo.

use std::time::Duration;

use multitrans_resources::Postgres;
use multitrans_resources::postgres::types::Type;
use multitrans_sdk::Shell;
use multitrans_sdk::syncpoint::Syncpoint;
use nix::time::ClockId;

pub const COMPUTING: Duration = Duration::from_millis(1);
pub const NAP: Duration = Duration::from_millis(200);
/// A request filled with this byte is slow now and then.
pub const DROWSY: u8 = b'z';
const CALLS_PER_NAP: u8 = 32;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Work {
    /// Uses [`COMPUTING`] of CPU time for each request.
    Compute,
    /// Sleeps for [`NAP`] over some [`DROWSY`] requests. The quick ones between them earn their
    /// caller whatever short cuts a scheduler gives.
    Nap,
    /// Inserts each request into PostgreSQL, in a global transaction.
    Insert,
    /// Only echoes, but has a second thread, which every switch of identity must reach.
    Threaded,
}

pub fn compute() -> nix::Result<()> {
    let used = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
    let end = used()? + COMPUTING;
    while used()? < end {}
    Ok(())
}

pub fn serve(work: Work) -> multitrans_sdk::Result<()> {
    let shell = Shell::start()?;
    let mut syncpoint = Syncpoint::new(&shell);
    if let Work::Threaded = work {
        std::thread::spawn(|| {
            loop {
                std::thread::park()
            }
        });
    }
    shell.serve(|transaction| {
        let request = transaction.receive_all()?;
        match (work, &request[..]) {
            (Work::Compute, _) => compute()?,
            (Work::Nap, [number, .., DROWSY]) if number % CALLS_PER_NAP == 0 => {
                std::thread::sleep(NAP);
            }
            (Work::Nap | Work::Threaded, _) => {}
            (Work::Insert, _) => {
                let mut work = syncpoint.begin(transaction)?;
                let orders = work.resource::<Postgres>("orders")?;
                orders.execute_typed(
                    "INSERT INTO orders (body) VALUES ($1)",
                    &[(&request, Type::BYTEA)],
                )?;
                return Ok(work.commit_and_reply(&request)?);
            }
        }
        Ok(transaction.reply(&request)?)
    })
}
