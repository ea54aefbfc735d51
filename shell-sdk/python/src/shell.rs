//! The shell, and the users that it serves.

use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use multitrans_sdk::syncpoint::Syncpoint;
use multitrans_sdk::{ErrorKind, Outcome, Schedule, Transaction};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};
use rustix::event::epoll;

use crate::channel::Channel;
use crate::errors::{Failure, Result, claim, duration};

/// A Unix account, as the scheduler found it in the directory.
#[pyclass(frozen, eq, module = "multitrans")]
#[derive(PartialEq)]
pub struct User(multitrans_sdk::User);

#[pymethods]
impl User {
    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    #[getter]
    fn uid(&self) -> u32 {
        self.0.uid
    }

    #[getter]
    fn gid(&self) -> u32 {
        self.0.gid
    }

    #[getter]
    fn groups<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.0.groups)
    }

    #[getter]
    fn home(&self) -> &Path {
        &self.0.home
    }

    #[getter]
    fn shell(&self) -> &Path {
        &self.0.shell
    }

    /// The variables that the SDK sets for this user, as `os.environb` holds them.
    fn _variables<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let variables = PyDict::new(py);
        for (name, value) in multitrans_sdk::user_variables(&self.0) {
            let [name, value] = [name.as_bytes(), value.as_bytes()].map(|b| PyBytes::new(py, b));
            variables.set_item(name, value)?;
        }
        Ok(variables)
    }

    fn __hash__(&self) -> u32 {
        self.0.uid
    }

    fn __repr__(&self) -> String {
        format!("<User {} ({})>", self.0.name, self.0.uid)
    }
}

/// The shell, and how many requests it has had. The count keeps an old request's objects from
/// reaching the next caller.
pub struct Serving {
    /// It comes first, so that it backs out while the shell is still there.
    syncpoint: Syncpoint,
    shell: multitrans_sdk::Shell,
    requests: u64,
}

impl Serving {
    pub fn transaction(&mut self, number: u64) -> Option<Transaction<'_>> {
        self.shell.transaction().filter(|_| number == self.requests)
    }

    pub fn in_hand(&mut self, number: u64) -> Result<(Transaction<'_>, &mut Syncpoint)> {
        match self.shell.transaction().filter(|_| number == self.requests) {
            Some(transaction) => Ok((transaction, &mut self.syncpoint)),
            None => Err(ErrorKind::State.because("the request is over").into()),
        }
    }

    fn between_requests(&mut self) -> (&mut multitrans_sdk::Shell, &mut u64) {
        self.syncpoint.back_out("the TP left its transaction open");
        (&mut self.shell, &mut self.requests)
    }
}

#[pyclass(frozen, module = "multitrans._native")]
pub struct Shell {
    pub serving: Arc<Mutex<Serving>>,
    #[pyo3(get)]
    tp: String,
    #[pyo3(get)]
    schedule: &'static str,
    #[pyo3(get)]
    own_user: Py<User>,
}

/// A request, or the name of another outcome.
#[derive(IntoPyObject)]
enum Found {
    Request(Channel, u64, Option<User>),
    Other(&'static str),
}

#[pymethods]
impl Shell {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        let shell = py.detach(multitrans_sdk::Shell::start);
        let shell = shell.map_err(Failure::from)?;
        Ok(Self {
            tp: shell.tp().to_owned(),
            schedule: match shell.schedule() {
                Schedule::Standard => "standard",
                Schedule::MultiTrans => "multi-trans",
                Schedule::PerUser => "per-user",
            },
            own_user: Py::new(py, User(shell.own_user().clone()))?,
            serving: Arc::new(Mutex::new(Serving {
                syncpoint: Syncpoint::new(&shell),
                shell,
                requests: 0,
            })),
        })
    }

    fn wait(&self, py: Python<'_>, timeout: Option<f64>, generic: bool) -> Result<Found> {
        let timeout = duration(timeout)?.unwrap_or(Duration::MAX);
        py.detach(|| {
            let mut serving = claim(&self.serving, "shell")?;
            let (shell, requests) = serving.between_requests();
            let outcome = match generic {
                true => shell.accept_within(timeout)?,
                false => shell.get_transaction_within(timeout)?,
            };
            Ok(match outcome {
                Outcome::Request(transaction) => {
                    *requests += 1;
                    let channel = Channel::for_tp(self.serving.clone(), *requests);
                    Found::Request(channel, *requests, transaction.user().cloned().map(User))
                }
                Outcome::Event(_) => Found::Other("event"),
                Outcome::NoWork => Found::Other("no work"),
                Outcome::MustEnd => Found::Other("must end"),
            })
        })
    }

    fn return_transaction(&self, py: Python<'_>) -> Result<()> {
        py.detach(|| {
            let mut serving = claim(&self.serving, "shell")?;
            let (shell, _) = serving.between_requests();
            Ok(shell.return_transaction()?)
        })
    }

    /// Has `wait` report when the epoll descriptor that this returns has an event.
    fn watch_events(&self) -> Result<RawFd> {
        let events = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|error| ErrorKind::System.because(error))?;
        claim(&self.serving, "shell")?
            .shell
            .watch_descriptor(&events)?;
        Ok(events.into_raw_fd())
    }

    fn as_generic<'py>(
        &self,
        number: u64,
        work: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let mut serving = claim(&self.serving, "shell")?;
        let (mut transaction, _) = serving.in_hand(number)?;
        transaction.as_generic(|| work.call0())
    }
}
