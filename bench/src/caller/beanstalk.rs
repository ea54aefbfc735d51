//! beanstalkd's put, reserve and delete, in a tube of the caller's own.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};

pub struct Connection(BufReader<UnixStream>);

impl Connection {
    pub fn open(socket: &Path) -> Result<Self> {
        let mut connection = Self(BufReader::new(UnixStream::connect(socket)?));
        let tube = std::process::id();
        connection.ask(format!("use t{tube}\r\n").as_bytes(), "USING")?;
        connection.ask(format!("watch t{tube}\r\n").as_bytes(), "WATCHING")?;
        connection.ask(b"ignore default\r\n", "WATCHING")?;
        Ok(connection)
    }

    /// The reserved job's body is the reply.
    pub fn call(&mut self, request: &[u8], reply: &mut Vec<u8>) -> Result<()> {
        let put = format!("put 0 0 60 {}\r\n", request.len());
        let id = self.ask(&[put.as_bytes(), request, b"\r\n"].concat(), "INSERTED")?;
        self.ask(b"reserve\r\n", "RESERVED")?;
        reply.resize(request.len() + 2, 0);
        self.0.read_exact(reply)?;
        reply.truncate(request.len());
        self.ask(format!("delete {id}\r\n").as_bytes(), "DELETED")
            .map(drop)
    }

    /// Returns the rest of the answer's line.
    fn ask(&mut self, command: &[u8], expected: &str) -> Result<String> {
        self.0.get_mut().write_all(command)?;
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        let rest = line.strip_prefix(expected);
        Ok(rest
            .with_context(|| format!("beanstalkd answered {line:?}"))?
            .trim()
            .into())
    }
}
