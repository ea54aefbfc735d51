//! Calls libpq. The library is loaded on first use, so a program without PostgreSQL does not need it.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use libloading::Library;

type Handle = *mut c_void;
type EventHandler = unsafe extern "C" fn(c_int, *mut c_void, *mut c_void) -> c_int;
/// The last error that the server has sent on a connection.
type LastError = Mutex<Option<Error>>;

const CONNECTION_OK: c_int = 0;
const COMMAND_OK: c_int = 1;
const TUPLES_OK: c_int = 2;
const FATAL_ERROR: c_int = 7;
const IN_TRANSACTION: c_int = 2;
const TERSE_ERRORS: c_int = 0;
const RESULT_CREATED: c_int = 3;
const SQLSTATE: c_int = b'C' as c_int;
const MESSAGE: c_int = b'M' as c_int;
const DETAIL: c_int = b'D' as c_int;
/// This SQLSTATE says only that an earlier statement has failed.
const TRANSACTION_HAS_FAILED: &str = "25P02";

macro_rules! functions {
    ($($name:ident: fn($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($parameter),*) $(-> $result)?,)*
            _library: Library,
        }

        fn load() -> Result<Functions, libloading::Error> {
            // SAFETY: libpq's start-up code is harmless, and these are its documented signatures.
            unsafe {
                let library = Library::new("libpq.so.5")?;
                Ok(Functions { $($name: *library.get(stringify!($name))?,)* _library: library })
            }
        }
    };
}

functions! {
    PQconnectdb: fn(*const c_char) -> Handle;
    PQstatus: fn(Handle) -> c_int;
    PQerrorMessage: fn(Handle) -> *const c_char;
    PQbackendPID: fn(Handle) -> c_int;
    PQtransactionStatus: fn(Handle) -> c_int;
    PQsetErrorVerbosity: fn(Handle, c_int) -> c_int;
    PQregisterEventProc: fn(Handle, EventHandler, *const c_char, *mut c_void) -> c_int;
    PQfinish: fn(Handle);
    PQexec: fn(Handle, *const c_char) -> Handle;
    PQresultStatus: fn(Handle) -> c_int;
    PQresultErrorField: fn(Handle, c_int) -> *const c_char;
    PQntuples: fn(Handle) -> c_int;
    PQnfields: fn(Handle) -> c_int;
    PQgetisnull: fn(Handle, c_int, c_int) -> c_int;
    PQgetvalue: fn(Handle, c_int, c_int) -> *const c_char;
    PQclear: fn(Handle);
}

static LIBPQ: LazyLock<Result<Functions, libloading::Error>> = LazyLock::new(load);

fn libpq() -> Result<&'static Functions, Error> {
    let missing = |error| Error::new(format!("install libpq.so.5: {error}"));
    LIBPQ.as_ref().map_err(missing)
}

/// A failed connection or statement.
#[derive(Clone, Debug)]
pub struct Error {
    /// The SQLSTATE, if the server sent one.
    pub state: Option<String>,
    pub message: String,
    pub detail: Option<String>,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        Self {
            state: None,
            message: message.into(),
            detail: None,
        }
    }

    /// Returns `None` unless the server sent it.
    ///
    /// # Safety
    /// `result` is null or a live `PGresult`.
    unsafe fn of(pq: &Functions, result: Handle) -> Option<Self> {
        // SAFETY: by this function's contract; the call returns null or a C string.
        let field = |code| unsafe { copied((pq.PQresultErrorField)(result, code)) };
        Some(Self {
            state: Some(field(SQLSTATE)?),
            message: field(MESSAGE)?,
            detail: field(DETAIL),
        })
    }
}

fn lock(last: &LastError) -> MutexGuard<'_, Option<Error>> {
    last.lock().unwrap_or_else(PoisonError::into_inner)
}

/// libpq calls this for each result, whoever has sent the statement.
///
/// # Safety
/// The arguments are libpq's, for a handler that was registered with a live [`LastError`].
unsafe extern "C" fn on_event(event: c_int, about: *mut c_void, last: *mut c_void) -> c_int {
    if event == RESULT_CREATED
        && let Ok(pq) = libpq()
    {
        // SAFETY: this event comes with the connection and the result, and so before PQfinish.
        // Other events, such as the freeing of a result, can come when `last` is gone.
        unsafe {
            let [_, result] = *about.cast::<[Handle; 2]>();
            if (pq.PQresultStatus)(result) == FATAL_ERROR
                && let Some(error) = Error::of(pq, result)
                && error.state.as_deref() != Some(TRANSACTION_HAS_FAILED)
            {
                *lock(&*last.cast()) = Some(error);
            }
        }
    }
    1
}

/// # Safety
/// `text` is null or a C string.
unsafe fn copied(text: *const c_char) -> Option<String> {
    // SAFETY: by this function's contract.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?;
    Some(text.to_string_lossy().trim_end_matches('\n').to_owned())
}

/// An open `PGconn`.
pub struct Connection {
    pq: &'static Functions,
    handle: NonNull<c_void>,
    /// libpq holds its address.
    last_of_server: Arc<LastError>,
}

// SAFETY: libpq lets a connection pass from thread to thread.
unsafe impl Send for Connection {}

impl Connection {
    /// The string must be well formed, or the error may quote its password.
    pub fn open(connection_string: &str) -> Result<Self, Error> {
        let pq = libpq()?;
        let text = CString::new(connection_string)
            .map_err(|_| Error::new("the connection string holds a NUL"))?;
        // SAFETY: the call gets a C string.
        let handle = NonNull::new(unsafe { (pq.PQconnectdb)(text.as_ptr()) });
        let handle = handle.ok_or_else(|| Error::new("libpq is out of memory"))?;
        let connection = Self {
            pq,
            handle,
            last_of_server: Arc::default(),
        };
        let (handle, last) = (handle.as_ptr(), Arc::as_ptr(&connection.last_of_server));
        // SAFETY: the connection is live, and is finished before `last` is freed.
        let is_ready = unsafe {
            // A program's own messages then lack the details, which can quote other users' rows.
            (pq.PQsetErrorVerbosity)(handle, TERSE_ERRORS);
            (pq.PQstatus)(handle) == CONNECTION_OK
                && (pq.PQregisterEventProc)(
                    handle,
                    on_event,
                    c"multitrans".as_ptr(),
                    last.cast_mut().cast(),
                ) != 0
        };
        match is_ready {
            true => Ok(connection),
            false => Err(connection.last_error()),
        }
    }

    pub fn backend_pid(&self) -> i32 {
        // SAFETY: the connection is live.
        unsafe { (self.pq.PQbackendPID)(self.as_ptr()) }
    }

    /// The server's last error, unless the transaction is sound again.
    pub fn failure(&self) -> Option<Error> {
        // SAFETY: the connection is live.
        let status = unsafe { (self.pq.PQtransactionStatus)(self.as_ptr()) };
        lock(&self.last_of_server)
            .clone()
            .filter(|_| status != IN_TRANSACTION)
    }

    pub fn forget_failure(&self) {
        *lock(&self.last_of_server) = None;
    }

    pub fn as_ptr(&self) -> Handle {
        self.handle.as_ptr()
    }

    /// Returns the rows of the last statement in `sql`, as text. NULL is `None`.
    pub fn query(&mut self, sql: &str) -> Result<Vec<Vec<Option<String>>>, Error> {
        let pq = self.pq;
        let sql = CString::new(sql).map_err(|_| Error::new("a statement holds a NUL"))?;
        // SAFETY: these calls all accept a null result. Rows and columns are within
        // the result's own counts, and every value is copied before the result is freed.
        unsafe {
            let result = (pq.PQexec)(self.as_ptr(), sql.as_ptr());
            let value = |row, column| match (pq.PQgetisnull)(result, row, column) {
                0 => copied((pq.PQgetvalue)(result, row, column)),
                _ => None,
            };
            let row = |row| {
                (0..(pq.PQnfields)(result))
                    .map(|at| value(row, at))
                    .collect()
            };
            let rows = match (pq.PQresultStatus)(result) {
                COMMAND_OK | TUPLES_OK => Ok((0..(pq.PQntuples)(result)).map(row).collect()),
                _ => Err(Error::of(pq, result).unwrap_or_else(|| self.last_error())),
            };
            (pq.PQclear)(result);
            rows
        }
    }

    fn last_error(&self) -> Error {
        // SAFETY: the call takes a live connection, and returns a C string.
        Error::new(unsafe { copied((self.pq.PQerrorMessage)(self.as_ptr())) }.unwrap_or_default())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the connection is live, and is not used again.
        unsafe { (self.pq.PQfinish)(self.as_ptr()) };
    }
}
