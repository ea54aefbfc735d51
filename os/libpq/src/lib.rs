//! Calls libpq. The library is loaded on first use, so a program without PostgreSQL does not need it.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::NonNull;
use std::sync::LazyLock;

use libloading::Library;

type Handle = *mut c_void;

const CONNECTION_OK: c_int = 0;
const COMMAND_OK: c_int = 1;
const TUPLES_OK: c_int = 2;
const SQLSTATE: c_int = b'C' as c_int;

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
#[derive(Debug)]
pub struct Error {
    /// The SQLSTATE, if the server sent one.
    pub state: Option<String>,
    pub message: String,
}

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        let (state, message) = (None, message.into());
        Self { state, message }
    }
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
        let connection = Self { pq, handle };
        // SAFETY: the connection is live.
        match unsafe { (pq.PQstatus)(connection.as_ptr()) } {
            CONNECTION_OK => Ok(connection),
            _ => Err(connection.last_error()),
        }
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
                _ => Err(Error {
                    state: copied((pq.PQresultErrorField)(result, SQLSTATE)),
                    ..self.last_error()
                }),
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
