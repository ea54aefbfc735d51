//! wrk in front of an HTTP server, which makes one [`Side`] of a row.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use multitrans_os::clock;

use crate::compare::{Sample, Side};
use crate::lab::{self, Account, Lab};
use crate::resources;

pub const CONNECTIONS: usize = 16;

#[derive(Clone)]
pub enum Door {
    Port(u16),
    Socket(PathBuf),
}

/// One wrk thread, which runs as [`Lab::proxy`].
pub struct Wrk<'a> {
    pub lab: &'a Lab,
    pub name: String,
    /// The processes whose CPU time, with their descendants', is the server's.
    pub pids: Vec<u32>,
    pub door: Door,
    pub path: &'a str,
    pub keep_alive: bool,
    /// They take turns in the user header.
    pub users: &'a [Account],
}

impl Side for Wrk<'_> {
    fn name(&self) -> String {
        self.name.clone()
    }

    fn measure(&mut self, time: Duration) -> Result<Sample> {
        let lab = self.lab;
        lab.need("/usr/bin/wrk", "wrk")?;
        let script = lab.directory("wrk")?.join("echo.lua");
        lab::write(&script, include_str!("wrk.lua"))?;
        let mut wrk = lab.command_as(&lab.proxy(), "wrk");
        let port = match &self.door {
            Door::Port(port) => *port,
            Door::Socket(path) => {
                let source = include_str!("../c/connect_unix.c");
                let library =
                    lab.compile("connect_unix.so", source, &["-shared", "-fPIC", "-w"])?;
                wrk.env("LD_PRELOAD", library).env("WRK_SOCKET", path);
                80
            }
        };
        wrk.arg(format!("-d{}s", time.as_secs().max(1)))
            .args(["-t1", &format!("-c{CONNECTIONS}"), "--timeout=20s", "-s"])
            .arg(script)
            .arg(format!("http://127.0.0.1:{port}{}", self.path))
            .arg(if self.keep_alive {
                "keep-alive"
            } else {
                "close"
            })
            .args(self.users.iter().map(|user| &user.name));

        let cpu_used = || anyhow::Ok(resources::cpu(&self.pids)? + clock::cpu_used());
        let cpu_before = cpu_used()?;
        let output = lab::output(&mut wrk)?;
        let cpu = cpu_used()?.saturating_sub(cpu_before);
        let figures: [f64; 6] = serde_json::from_str(output.lines().last().unwrap_or_default())?;
        let [requests, failed, microseconds, p50_us, p99_us, longest_us] = figures;
        ensure!(
            requests > 0.0 && failed == 0.0,
            "{} failed: {output}",
            self.name
        );
        Ok(Sample {
            per_second: requests / microseconds * 1e6,
            p50_us,
            p99_us,
            longest_us,
            cpu_us: cpu.as_secs_f64() * 1e6 / requests,
            least_share: None,
        })
    }

    fn audit(&self) -> Result<()> {
        Ok(())
    }
}
