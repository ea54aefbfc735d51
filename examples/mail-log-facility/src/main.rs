//! The mail log facility: one warm shell that serves every user's mail from memory.
//!
//! This file is the multi-trans shell, and `conversation.rs` is what runs as each caller.

mod compose;
mod conversation;
mod directory;
mod mailbox;
mod maildir;
mod note;
mod notices;
mod request;
mod spool;
mod watcher;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use multitrans_sdk::{Outcome, Shell};

use crate::spool::Spool;

/// The mail log facility. Name it as the `program` of a multi-trans profile.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// Holds one Maildir for each user, at DIR/USER/. It belongs to the generic ID
    #[arg(long, value_name = "DIR")]
    spool: PathBuf,
}

fn main() -> ExitCode {
    match run(&Arguments::parse().spool) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("mlf: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(spool: &Path) -> Result<()> {
    // Initialization, under the generic ID.
    let mut shell = Shell::start()?;
    let spool = Spool::load(spool)?;
    let (notes, maildirs) = spool.counts();
    eprintln!("mlf: loaded {notes} notes from {maildirs} Maildirs");
    // With `preload = true`, the above runs once for all shells, and the rest in each.
    let mut spool = spool.share(|| shell.end_preload())?;
    shell.watch_descriptor(&spool)?;

    loop {
        match shell.get_transaction()? {
            // The process now runs as the caller, who pays.
            Outcome::Request(mut transaction) => {
                if let Err(error) = conversation::serve(&mut transaction, &mut spool) {
                    transaction.abend(&format!("{error:#}"));
                }
                if spool.has_backlog() {
                    shell.return_transaction()?;
                    spool.refresh_all()?;
                }
            }
            // The generic ID is back in force.
            Outcome::Event(_) => spool.refresh_all()?,
            Outcome::NoWork => {}
            Outcome::MustEnd => break,
        }
    }

    // Termination, under the generic ID. The last notes' owners still get their notices.
    spool.refresh_all()?;
    let swept = spool.clean_up()?;
    eprintln!("mlf: ended, and removed {swept} unfinished deliveries");
    Ok(())
}
