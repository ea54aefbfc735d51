//! libpq's two forms of a connection string: `keyword=value` pairs, and a URL.

use std::io;

use percent_encoding::percent_decode_str;

use crate::error;

type Pairs = Vec<(String, String)>;

/// The keywords and their values, in the order given.
pub fn parse(text: &str, schemes: &[&str]) -> io::Result<Pairs> {
    let is_scheme = |word: &str| {
        word.chars()
            .all(|c| c.is_ascii_alphabetic() || ":+2".contains(c))
    };
    let pairs = match text.trim().split_once("://") {
        Some((scheme, rest)) if schemes.contains(&&*scheme.to_ascii_lowercase()) => url(rest)?,
        Some((scheme, _)) if is_scheme(scheme) => {
            return Err(malformed(&format!("a URL starts with {}://", schemes[0])));
        }
        _ => keywords(text)?,
    };
    match pairs.iter().any(|(_, value)| value.contains('\0')) {
        true => Err(malformed("it holds a NUL")),
        false => Ok(pairs),
    }
}

pub fn quote(value: &str) -> String {
    format!("'{}'", value.replace('\\', "\\\\").replace('\'', "\\'"))
}

fn malformed(why: &str) -> io::Error {
    error(format!("the connection string is malformed: {why}"))
}

fn keywords(text: &str) -> io::Result<Pairs> {
    let (mut rest, mut pairs) = (text.trim_ascii_start(), Pairs::new());
    while !rest.is_empty() {
        let pair = rest.split_once('=');
        let pair = pair.map(|(keyword, value)| (keyword.trim_ascii(), value.trim_ascii_start()));
        let Some((keyword, value)) = pair.filter(|(word, _)| !word.contains(char::is_whitespace))
        else {
            return Err(malformed(
                "write keyword=value, and put a value with spaces in single quotes",
            ));
        };
        let quoted = value.strip_prefix('\'');
        let (mut characters, mut value) = (quoted.unwrap_or(value).chars(), String::new());
        loop {
            match (characters.next(), quoted) {
                (Some('\\'), _) => value.extend(characters.next()),
                (Some('\''), Some(_)) | (None, None) => break,
                (Some(space), None) if space.is_ascii_whitespace() => break,
                (Some(character), _) => value.push(character),
                (None, Some(_)) => return Err(malformed("a single quote is not closed")),
            }
        }
        pairs.push((keyword.to_owned(), value));
        rest = characters.as_str().trim_ascii_start();
    }
    Ok(pairs)
}

/// Reads `[user[:password]@][host][:port][,...][/dbname][?keyword=value[&...]]`.
fn url(text: &str) -> io::Result<Pairs> {
    let before_path = text.split('/').next().unwrap_or_default();
    let (login, rest) = match before_path.rfind('@') {
        Some(at) => (&text[..at], &text[at + 1..]),
        None => ("", text),
    };
    let (user, password) = login.split_once(':').unwrap_or((login, ""));
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (addresses, database) = rest.split_once('/').unwrap_or((rest, ""));
    if database.contains('@') {
        return Err(malformed(
            "in a URL's password or database name, write / as %2F and @ as %40",
        ));
    }
    let (mut hosts, mut ports) = (Vec::new(), Vec::new());
    for address in addresses.split(',') {
        let (host, port) = match address.strip_prefix('[') {
            Some(bracketed) => bracketed
                .split_once(']')
                .map(|(host, port)| (host, port.strip_prefix(':').unwrap_or(port)))
                .ok_or_else(|| malformed("a [ is not closed"))?,
            None => address.split_once(':').unwrap_or((address, "")),
        };
        hosts.push(host);
        ports.push(port);
    }
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let mut pairs = vec![
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    pairs.retain(|(_, value)| !value.is_empty());
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        pairs.push(match parameter.split_once('=') {
            // libpq takes this from JDBC.
            Some(("ssl", "true")) => ("sslmode", "require"),
            pair => pair.ok_or_else(|| malformed("a URL's parameters are keyword=value"))?,
        });
    }
    let decode = |text| match percent_decode_str(text).decode_utf8() {
        Ok(text) => Ok(text.into_owned()),
        Err(_) => Err(malformed("in a URL, write % as %25")),
    };
    (pairs.into_iter())
        .map(|(keyword, value)| Ok((decode(keyword)?, decode(value)?)))
        .collect()
}
