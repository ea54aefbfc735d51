//! The shell, and the users that it serves.

use std::os::fd::{IntoRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use multitrans_sdk::syncpoint::Syncpoint;
use multitrans_sdk::{ErrorKind, Outcome, Transaction};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};
use rustix::event::epoll;

use crate::channel::Channel;
use crate::errors::{Failure, Result, claim, duration};

/// A Unix account, as the scheduler found it in the directory.
#[pyclass(frozen, eq, module = "multitrans")]
pub struct User {
    account: multitrans_sdk::User,
    /// The variables that the SDK sets for this user, as `os.environb` holds them.
    #[pyo3(get)]
    _variables: Py<PyDict>,
}

impl User {
    fn new(py: Python<'_>, account: &multitrans_sdk::User) -> PyResult<Py<Self>> {
        let variables = PyDict::new(py);
        for (name, value) in multitrans_sdk::user_variables(account) {
            let [name, value] = [name.as_bytes(), value.as_bytes()].map(|b| PyBytes::new(py, b));
            variables.set_item(name, value)?;
        }
        let (account, _variables) = (account.clone(), variables.unbind());
        Py::new(
            py,
            Self {
                account,
                _variables,
            },
        )
    }
}

impl PartialEq for User {
    fn eq(&self, other: &Self) -> bool {
        self.account == other.account
    }
}

#[pymethods]
impl User {
    #[getter]
    fn name(&self) -> &str {
        &self.account.name
    }

    #[getter]
    fn uid(&self) -> u32 {
        self.account.uid
    }

    #[getter]
    fn gid(&self) -> u32 {
        self.account.gid
    }

    #[getter]
    fn groups<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.account.groups)
    }

    #[getter]
    fn home(&self) -> &Path {
        &self.account.home
    }

    #[getter]
    fn shell(&self) -> &Path {
        &self.account.shell
    }

    fn __hash__(&self) -> u32 {
        self.account.uid
    }

    fn __repr__(&self) -> String {
        format!("<User {} ({})>", self.account.name, self.account.uid)
    }
}

/// The shell, and how many requests it has had. The count keeps an old request's objects from
/// reaching the next caller.
pub struct Serving {
    /// It comes first, so that it backs out while the shell is still there.
    syncpoint: Syncpoint,
    shell: multitrans_sdk::Shell,
    requests: u64,
    /// The scheduler groups one user's requests, so the next is often for the same.
    last_caller: Py<User>,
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

    fn caller(&mut self, py: Python<'_>) -> PyResult<Option<Py<User>>> {
        let transaction = self.shell.transaction();
        let Some(account) = transaction.as_ref().and_then(Transaction::user) else {
            return Ok(None);
        };
        if self.last_caller.get().account != *account {
            self.last_caller = User::new(py, account)?;
        }
        Ok(Some(self.last_caller.clone_ref(py)))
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
    Request(Channel, u64, Option<Py<User>>),
    Other(&'static str),
}

#[pymethods]
impl Shell {
    #[new]
    fn new(py: Python<'_>) -> PyResult<Self> {
        let shell = py.detach(multitrans_sdk::Shell::start);
        let shell = shell.map_err(Failure::from)?;
        let own_user = User::new(py, shell.own_user())?;
        Ok(Self {
            tp: shell.tp().to_owned(),
            schedule: shell.schedule().word(),
            serving: Arc::new(Mutex::new(Serving {
                syncpoint: Syncpoint::new(&shell),
                shell,
                requests: 0,
                last_caller: own_user.clone_ref(py),
            })),
            own_user,
        })
    }

    fn wait(&self, py: Python<'_>, timeout: Option<f64>, generic: bool) -> PyResult<Found> {
        let timeout = duration(timeout)?.unwrap_or(Duration::MAX);
        let mut found = py.detach(|| {
            let mut serving = claim(&self.serving, "shell")?;
            let (shell, requests) = serving.between_requests();
            let outcome = match generic {
                true => shell.accept_within(timeout)?,
                false => shell.get_transaction_within(timeout)?,
            };
            Result::<_>::Ok(match outcome {
                Outcome::Request(_) => {
                    *requests += 1;
                    let channel = Channel::for_tp(self.serving.clone(), *requests);
                    Found::Request(channel, *requests, None)
                }
                Outcome::Event(_) => Found::Other("event"),
                Outcome::NoWork => Found::Other("no work"),
                Outcome::MustEnd => Found::Other("must end"),
            })
        })?;
        if let Found::Request(_, _, user) = &mut found {
            *user = claim(&self.serving, "shell")?.caller(py)?;
        }
        Ok(found)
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
