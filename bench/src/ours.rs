//! A multitrans scheduler, with default settings but for what a row names.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use multitrans_operator_protocol::{Command, Status, UsageQuery, UsageRow, operate, operate_rows};

use crate::caller::CallMethod;
use crate::load::{Calls, Service};
use crate::server::{Server, wait_until};
use crate::testbed::{self, Account, Testbed};

/// The name of the TP that is measured.
pub const TP: &str = "BENCH";

/// The text of a profile that every user may call. More keys can be appended.
pub fn profile(testbed: &Testbed, name: &str, schedule: &str, program: &[&str]) -> String {
    let service = &testbed.service.name;
    let allowed = if testbed.is_root() { "*" } else { service };
    let mut text = format!(
        "name = {name:?}\nschedule = {schedule:?}\nprogram = {program:?}\n\
         allow_users = [{allowed:?}]\n"
    );
    if schedule == "multi-trans" {
        text += &format!("generic_id = {service:?}\n");
    }
    text
}

/// The profile of the built-in echo TP.
pub fn echo(testbed: &Testbed, name: &str, schedule: &str) -> String {
    profile(testbed, name, schedule, &["multitrans", "tp", "echo"])
}

/// The profile of one of the TPs in [`crate::work`].
pub fn work_profile(testbed: &Testbed, work: &str) -> Result<String> {
    let program = testbed.own_program()?;
    let program = [&program.to_string_lossy(), "tp", work];
    Ok(profile(testbed, TP, "multi-trans", &program))
}

pub struct Scheduler {
    name: String,
    server: Server,
    socket: PathBuf,
    method: CallMethod,
}

impl Scheduler {
    /// `settings` is appended to the main file.
    pub fn start(testbed: &Testbed, settings: &str, profiles: &[String]) -> Result<Self> {
        Self::start_in(
            testbed,
            &testbed.directory("multitrans")?,
            settings,
            profiles,
        )
    }

    /// Like [`Self::start`], in a directory that may already have a `state` directory.
    pub fn start_in(
        testbed: &Testbed,
        directory: &Path,
        settings: &str,
        profiles: &[String],
    ) -> Result<Self> {
        let (config, socket) = (directory.join("multitrans.toml"), directory.join("socket"));
        let paths = "socket = \"socket\"\nstate_dir = \"state\"\n";
        testbed::write(&config, format!("{paths}{settings}"))?;
        fs::create_dir(directory.join("profiles"))?;
        for (index, profile) in profiles.iter().enumerate() {
            testbed::write(directory.join(format!("profiles/{index}.toml")), profile)?;
        }
        let mut command = Server::command(testbed, testbed.program("multitrans")?);
        command.args(["serve", "--config"]).arg(config);
        let is_ready = || operate::<Status>(&socket, Command::Status).is_ok();
        Ok(Self {
            name: "multitrans".into(),
            server: Server::start(testbed, &mut command, is_ready)?,
            method: CallMethod::Sdk {
                socket: socket.clone(),
                tp: TP.into(),
                kept: true,
            },
            socket,
        })
    }

    /// With the built-in echo as its one, multi-trans TP.
    pub fn echo(testbed: &Testbed) -> Result<Self> {
        Self::start(testbed, "", &[echo(testbed, TP, "multi-trans")])
    }

    /// For a row in which both sides are ours.
    pub fn named(self, name: &str) -> Self {
        let name = name.into();
        Self { name, ..self }
    }

    /// Has callers use `way` in place of the Rust SDK with a kept session.
    pub fn called_by(self, method: CallMethod) -> Self {
        Self { method, ..self }
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    pub fn status(&self) -> Result<Status> {
        Ok(operate(&self.socket, Command::Status)?)
    }

    pub fn billed(&self) -> Result<Calls> {
        let query = UsageQuery {
            tp: Some(TP.into()),
            by_user: true,
            ..UsageQuery::default()
        };
        let rows: Vec<UsageRow> =
            operate_rows(&self.socket, Command::Usage(query))?.collect::<Result<_, _>>()?;
        let calls = |row: UsageRow| (row.user.unwrap_or_default(), row.totals.succeeded);
        Ok(rows
            .into_iter()
            .map(calls)
            .filter(|row| row.1 > 0)
            .collect())
    }
}

impl Service for Scheduler {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn pids(&self) -> Vec<u32> {
        vec![self.server.pid()]
    }

    fn method(&self, _caller: usize, _user: &Account) -> CallMethod {
        self.method.clone()
    }

    fn audit(&self, calls: &Calls) -> Result<()> {
        audit_bills(std::slice::from_ref(self), calls)
    }

    fn log_tail(&self) -> String {
        self.server.log_tail()
    }
}

/// Each user must have been billed, by all of `schedulers` together, for exactly the calls that
/// they made.
pub fn audit_bills(schedulers: &[Scheduler], calls: &Calls) -> Result<()> {
    let billed = || {
        let mut total = Calls::new();
        for scheduler in schedulers {
            for (user, count) in scheduler.billed()? {
                *total.entry(user).or_default() += count;
            }
        }
        anyhow::Ok(total)
    };
    ensure!(
        wait_until(|| Ok(billed()? == *calls))?,
        "users made {calls:?} calls, but usage has {:?}",
        billed()?
    );
    Ok(())
}
