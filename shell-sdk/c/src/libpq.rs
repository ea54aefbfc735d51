//! PostgreSQL through libpq, so that a C program can work on the transaction's own connection.
//!
//! It is loaded on first use: libcpic itself does not need it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{self, NonNull};
use std::sync::LazyLock;

use libloading::Library;
use multitrans_sdk::syncpoint::{PostgresDriver, SqlError, SqlRow};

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
    PQconninfoParse: fn(*const c_char, *mut *mut c_char) -> Handle;
    PQconninfoFree: fn(Handle);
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

fn libpq() -> Result<&'static Functions, SqlError> {
    let missing = |error| problem(format!("install libpq.so.5: {error}"));
    LIBPQ.as_ref().map_err(missing)
}

fn problem(message: impl Into<String>) -> SqlError {
    let (state, message) = (None, message.into());
    SqlError { state, message }
}

/// # Safety
/// `text` is null or a C string.
unsafe fn copied(text: *const c_char) -> Option<String> {
    // SAFETY: by this function's contract.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?;
    Some(text.to_string_lossy().trim_end_matches('\n').to_owned())
}

#[derive(Default)]
pub struct Libpq(Option<NonNull<c_void>>);

// SAFETY: libpq lets a connection pass from thread to thread.
unsafe impl Send for Libpq {}

impl Libpq {
    pub fn connection(&self) -> Handle {
        self.0.map_or(ptr::null_mut(), NonNull::as_ptr)
    }

    fn last_error(&self, pq: &Functions) -> SqlError {
        // SAFETY: takes a live connection or null, and returns a C string.
        problem(unsafe { copied((pq.PQerrorMessage)(self.connection())) }.unwrap_or_default())
    }
}

impl PostgresDriver for Libpq {
    fn connect(&mut self, connection: &str) -> Result<(), SqlError> {
        self.disconnect();
        let pq = libpq()?;
        // libpq's own message would quote the string, which may hold a password.
        let malformed = || problem("the connection string is malformed");
        let connection = CString::new(connection).map_err(|_| malformed())?;
        // SAFETY: each call gets a C string, or what the one before it returned.
        let status = unsafe {
            let parsed = (pq.PQconninfoParse)(connection.as_ptr(), ptr::null_mut());
            (pq.PQconninfoFree)(NonNull::new(parsed).ok_or_else(malformed)?.as_ptr());
            self.0 = NonNull::new((pq.PQconnectdb)(connection.as_ptr()));
            (pq.PQstatus)(self.connection())
        };
        match status {
            CONNECTION_OK => Ok(()),
            _ => Err(self.last_error(pq)),
        }
    }

    fn disconnect(&mut self) {
        if let Some(connection) = self.0.take()
            && let Ok(pq) = libpq()
        {
            // SAFETY: a live connection, which is not used again.
            unsafe { (pq.PQfinish)(connection.as_ptr()) };
        }
    }

    fn query(&mut self, sql: &str) -> Result<Vec<SqlRow>, SqlError> {
        let pq = libpq()?;
        let sql = CString::new(sql).map_err(|_| problem("a NUL in a statement"))?;
        // SAFETY: these calls all accept a null connection or result. Rows and columns are within
        // the result's own counts, and every value is copied before the result is freed.
        unsafe {
            let result = (pq.PQexec)(self.connection(), sql.as_ptr());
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
                _ => Err(SqlError {
                    state: copied((pq.PQresultErrorField)(result, SQLSTATE)),
                    ..self.last_error(pq)
                }),
            };
            (pq.PQclear)(result);
            rows
        }
    }
}
