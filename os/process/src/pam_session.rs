//! PAM's session stage. Modules change the process that loads them, so call this in a helper.

use std::ffi::{CStr, OsStr, OsString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::{io, ptr, slice};

use libloading::Library;

const SUCCESS: c_int = 0;
const OUT_OF_MEMORY: c_int = 5;
const CONVERSATION_ERROR: c_int = 19;
const SILENT: c_int = 0x8000;
const TERMINAL_ITEM: c_int = 3;
/// The styles of message that ask for no answer.
const NOTICES: [c_int; 2] = [3, 4];

type Handle = *mut c_void;
type Text = *const c_char;
type Start = unsafe extern "C" fn(Text, Text, *const PamConversation, Text, *mut Handle) -> c_int;
type Step = unsafe extern "C" fn(Handle, c_int) -> c_int;
type SetItem = unsafe extern "C" fn(Handle, c_int, Text) -> c_int;
type Describe = unsafe extern "C" fn(Handle, c_int) -> Text;
type ListVariables = unsafe extern "C" fn(Handle) -> *mut *mut c_char;

#[repr(C)]
struct Message {
    style: c_int,
    text: Text,
}

#[repr(C)]
struct Response {
    text: *mut c_char,
    code: c_int,
}

#[repr(C)]
struct PamConversation {
    ask: unsafe extern "C" fn(c_int, *const &Message, *mut *mut Response, *mut c_void) -> c_int,
    data: *mut c_void,
}

/// Discards notices, such as the message of the day, and refuses prompts.
unsafe extern "C" fn discard_notices(
    count: c_int,
    messages: *const &Message,
    responses: *mut *mut Response,
    _: *mut c_void,
) -> c_int {
    let Ok(count @ 1..) = usize::try_from(count) else {
        return CONVERSATION_ERROR;
    };
    // SAFETY: PAM passes `count` pointers to messages, and frees the responses with `free`.
    unsafe {
        let mut messages = slice::from_raw_parts(messages, count).iter();
        if responses.is_null() || !messages.all(|message| NOTICES.contains(&message.style)) {
            return CONVERSATION_ERROR;
        }
        *responses = libc::calloc(count, size_of::<Response>()).cast();
        match (*responses).is_null() {
            true => OUT_OF_MEMORY,
            false => SUCCESS,
        }
    }
}

/// One user's rules, loaded. Dropping it closes the session.
pub struct PamSession {
    library: Library,
    handle: Handle,
    last_result: c_int,
    is_open: bool,
}

impl PamSession {
    /// Reads the service's rules from `directory`, which is not needed afterwards.
    pub fn load(directory: &CStr, service: &CStr, user: &CStr) -> io::Result<Self> {
        let conversation = PamConversation {
            ask: discard_notices,
            data: ptr::null_mut(),
        };
        let mut handle: Handle = ptr::null_mut();
        // SAFETY: the signatures are those of <security/pam_appl.h>, and PAM copies the strings
        // and the conversation.
        unsafe {
            let library = Library::new("libpam.so.0").map_err(io::Error::other)?;
            let start: Start = function(&library, "pam_start_confdir")?;
            let set_item: SetItem = function(&library, "pam_set_item")?;
            let (service, user, directory) = (service.as_ptr(), user.as_ptr(), directory.as_ptr());
            if start(service, user, &conversation, directory, &mut handle) != SUCCESS {
                return Err(io::Error::other("PAM could not read its rules"));
            }
            // Some modules insist on a terminal. Like cron, we give them the service's name.
            let last_result = set_item(handle, TERMINAL_ITEM, service);
            Ok(Self {
                library,
                handle,
                last_result,
                is_open: false,
            })
        }
    }

    /// Applies the rules to this process, and returns the variables that they set.
    pub fn open(&mut self) -> io::Result<Vec<(OsString, OsString)>> {
        // If no rule makes a keyring for the user, the session must not have the scheduler's.
        multitrans_os::keyring::leave_session(false);
        // SAFETY: the signatures are those of <security/pam_appl.h>, and the handle is live.
        // `pam_strerror` returns a static string. The list of variables is ours, and ends in a
        // null; it is small, and is not freed.
        unsafe {
            let open: Step = function(&self.library, "pam_open_session")?;
            let describe: Describe = function(&self.library, "pam_strerror")?;
            let list: ListVariables = function(&self.library, "pam_getenvlist")?;
            self.last_result = open(self.handle, SILENT);
            if self.last_result != SUCCESS {
                let reason = CStr::from_ptr(describe(self.handle, self.last_result));
                return Err(io::Error::other(reason.to_string_lossy()));
            }
            self.is_open = true;
            let entries = list(self.handle);
            if entries.is_null() {
                return Err(io::ErrorKind::OutOfMemory.into());
            }
            let entries = (0..).map(|index| *entries.add(index));
            let entries = entries.take_while(|entry| !entry.is_null());
            let variables = entries.filter_map(|entry| split(CStr::from_ptr(entry).to_bytes()));
            Ok(variables.collect())
        }
    }
}

impl Drop for PamSession {
    fn drop(&mut self) {
        // SAFETY: the signatures are those of <security/pam_appl.h>, and this is the handle's last
        // use.
        unsafe {
            let step = |name| function::<Step>(&self.library, name);
            if let (true, Ok(close)) = (self.is_open, step("pam_close_session")) {
                self.last_result = close(self.handle, SILENT);
            }
            if let Ok(end) = step("pam_end") {
                end(self.handle, self.last_result);
            }
        }
    }
}

/// # Safety
/// `F` must be the function's type, and the result must not outlive `library`.
unsafe fn function<F: Copy>(library: &Library, name: &str) -> io::Result<F> {
    // SAFETY: the caller guarantees both.
    let symbol = unsafe { library.get::<F>(name) };
    symbol.map(|symbol| *symbol).map_err(io::Error::other)
}

fn split(entry: &[u8]) -> Option<(OsString, OsString)> {
    let at = entry.iter().position(|&byte| byte == b'=')?;
    let text = |bytes| OsStr::from_bytes(bytes).to_owned();
    Some((text(&entry[..at]), text(&entry[at + 1..])))
}
