//! `multitrans serve`.

use std::path::PathBuf;
use std::process::ExitCode;

use multitrans_protocol::control::SOCKET_VARIABLE;
use multitrans_scheduler::Source;

#[derive(clap::Args)]
pub struct Serve {
    /// The main file [default: /etc/multitrans/multitrans.toml for root, else
    /// ~/.config/multitrans/multitrans.toml; without one, ECHO and WHOAMI are served]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Serve {
    pub fn run(self, socket: Option<PathBuf>) -> anyhow::Result<ExitCode> {
        if std::process::id() == 1 {
            return crate::init::run();
        }
        // A file that was named says where to listen, whichever scheduler the user's calls go to.
        let variable = std::env::var_os(SOCKET_VARIABLE)
            .filter(|path| !path.is_empty() && self.config.is_none());
        let source = Source::find(self.config, socket.or(variable.map(PathBuf::from)))?;
        let settings = source.load()?;
        crate::logging::start(settings.config.log_format)?;
        multitrans_scheduler::serve(source, settings)?;
        Ok(ExitCode::SUCCESS)
    }
}
