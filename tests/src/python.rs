//! The wheel, as `make test-python` has installed it in a clean virtual environment.

use std::path::PathBuf;
use std::process::Command;

use crate::{Finished, Host, built};

impl Host {
    /// The interpreter of a copy of that environment, which every user can reach.
    pub fn python(&self) -> PathBuf {
        let (source, copy) = (
            built("multitrans").with_file_name("python"),
            self.path("python"),
        );
        if !copy.exists() {
            assert!(
                source.exists(),
                "the wheel is not installed; run `make test-python` first"
            );
            let copied = Command::new("cp").arg("-r").arg(source).arg(&copy).output();
            copied.unwrap().succeeds();
        }
        copy.join("bin/python")
    }

    /// A profile, open to every ordinary account, that runs the Python program `source`.
    pub fn python_profile(&self, name: &str, schedule: &str, source: &str, more: &str) {
        let program = [self.python(), self.write(&format!("bin/{name}.py"), source)];
        let settings = format!("schedule = {schedule:?}\nprogram = {program:?}");
        self.profile(
            name,
            &format!("{settings}\ngeneric_id = \"generic\"\nallow_users = [\"*\"]\n{more}"),
        );
    }
}
