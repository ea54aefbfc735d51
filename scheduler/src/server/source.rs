//! Where a scheduler's settings come from.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use multitrans_profiles::{Config, Settings, Trust};
use multitrans_protocol::control::private_socket;

use crate::admission::own_account;

const SYSTEM_CONFIG: &str = "/etc/multitrans/multitrans.toml";

#[derive(Clone, Debug)]
pub struct Source {
    /// `None` for the built-in settings.
    pub file: Option<PathBuf>,
    /// Overrides the settings' socket.
    socket: Option<PathBuf>,
}

impl Source {
    /// Without a `file`: root's is the system's, and a user's is in their configuration directory.
    pub fn find(file: Option<PathBuf>, socket: Option<PathBuf>) -> std::io::Result<Self> {
        let usual = match rustix::process::geteuid().is_root() {
            true => Some(SYSTEM_CONFIG.into()),
            false => {
                let directory = std::env::var_os("XDG_CONFIG_HOME")
                    .map(PathBuf::from)
                    .or_else(|| Some(std::env::home_dir()?.join(".config")));
                directory.map(|directory| directory.join("multitrans/multitrans.toml"))
            }
        };
        let file = file.or(usual.filter(|path: &PathBuf| path.exists()));
        Ok(Self {
            file: file.map(std::path::absolute).transpose()?,
            socket: socket.map(std::path::absolute).transpose()?,
        })
    }

    /// May block.
    pub fn load(&self) -> anyhow::Result<Settings> {
        let own = own_account()?;
        let mut settings = match &self.file {
            Some(file) => {
                let trust = if own.is_some() {
                    Trust::Anyone
                } else {
                    Trust::RootOnly
                };
                let describe = |problems: Vec<_>| {
                    anyhow!(
                        problems
                            .iter()
                            .map(ToString::to_string)
                            .collect::<Vec<_>>()
                            .join("\n")
                    )
                };
                multitrans_profiles::load(file, trust).map_err(describe)?
            }
            None => {
                let Config {
                    socket, state_dir, ..
                } = Config::default();
                multitrans_profiles::built_in(
                    socket,
                    state_dir,
                    own.as_ref().map(|own| own.user.name.as_str()),
                )
            }
        };
        // The system's places are for the system's scheduler. Any other keeps to its own.
        let (config, system) = (&mut settings.config, Config::default());
        if let Some(socket) = &self.socket {
            config.socket = socket.clone();
        } else if let Some(own) = own.as_ref().filter(|_| config.socket == system.socket) {
            config.socket = private_socket(own.user.uid);
        }
        if config.state_dir == system.state_dir
            && (own.is_some() || (self.file.is_none() && config.socket != system.socket))
        {
            config.state_dir = beside(&config.socket, "state");
        }
        Ok(settings)
    }
}

pub fn beside(socket: &Path, ending: &str) -> PathBuf {
    socket.with_added_extension(ending)
}
