//! The keys of `[resource.NAME]` in the main file, and those with which a profile uses resources.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::document::Table;
use crate::value::{
    Parsed, Value, account_name, closest, duration, flag, invalid, keyword, list, number, path,
    text,
};
use crate::{
    Config, ConnectRetry, Connection, Resource, ResourceKind, Schedule, Transactions, Trust,
};

/// Reads one `[resource.NAME]` of the main file.
pub(crate) fn resource(table: &mut Table<'_>, base: &Path, trust: Trust) -> Resource {
    let kind = table.require("kind", r#""postgresql""#, keyword);
    let connection = connection(table, ["connection", "connection_file"], base, trust);
    if !table.has("connection") && !table.has("connection_file") {
        let help = "add `connection`, or `connection_file` if the string holds a password";
        table.reject("connection", "the resource has no connection string", help);
    }
    let connection = connection.unwrap_or(Connection::Public(String::new()));
    let recovery_keys = ["recovery_connection", "recovery_connection_file"];
    let recovery = self::connection(table, recovery_keys, base, trust);
    let library = table.get("library", |value| trusted_path(value, base, trust));
    let symbol = table.get("symbol", text);
    for key in ["library", "symbol"] {
        if kind.is_some_and(|kind| table.has(key) != (kind == ResourceKind::Xa)) {
            table.reject(
                key,
                format!(r#"`{key}` goes with kind = "xa", and only with it"#),
                "an XA resource names its `library` and the `symbol` of its xa_switch_t",
            );
        }
    }
    let caller_role = table.get("caller_role", flag).unwrap_or(false);
    if caller_role && kind == Some(ResourceKind::Xa) {
        let help = "remove it, and let the TP set the user through the vendor's API";
        table.reject("caller_role", "XA has no call that sets a role", help);
    }
    Resource {
        caller_role,
        kind: kind.unwrap_or(ResourceKind::Postgresql),
        switch: library.zip(symbol),
        recovery_connection: recovery.unwrap_or_else(|| connection.clone()),
        connection,
        recovery_user: table.get("recovery_user", account_name),
        // MariaDB accepts no larger ID. The default is fixed because MySQL has lost branches when
        // formats were mixed.
        format_id: table
            .get("format_id", number(0..=i32::MAX as u32))
            .unwrap_or(1),
    }
}

/// Reads `[transaction]` of a profile.
pub(crate) fn transactions(
    table: &mut Table<'_>,
    config: &Config,
    schedule: Schedule,
) -> Transactions {
    let mut transactions = Transactions::default();
    let names = table.get(
        "resources",
        list(|value| usable_resource(value, config, schedule)),
    );
    transactions.resources = names
        .into_iter()
        .flatten()
        .map(|name| (name, ConnectRetry::default()))
        .collect();
    table.set(&mut transactions.timeout, "timeout", duration);
    transactions
}

/// Reads each `[connect_retry.NAME]` of a profile.
pub(crate) fn read_retries(file: &mut Table<'_>, transactions: &mut Transactions) {
    let joined = |value: &Value<'_>| match name(value)? {
        name if transactions.resources.contains_key(&name) => Ok(name),
        name => invalid(
            value,
            format!("the profile has no resource `{name}`"),
            "name it in `resources` under [transaction]",
        ),
    };
    let retries = file.named_tables("connect_retry", joined, |table| {
        let mut retry = ConnectRetry::default();
        table.set(&mut retry.enabled, "enabled", flag);
        table.set(&mut retry.attempts, "attempts", number(1..=u32::MAX));
        table.set(&mut retry.interval, "interval", duration);
        retry
    });
    transactions.resources.extend(retries);
}

/// A resource's name is restricted because it appears in SQL, as the XA branch qualifier.
pub(crate) fn name(value: &Value<'_>) -> Parsed<String> {
    let name = text(value)?;
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    if !(1..=64).contains(&name.len()) || !name.chars().all(allowed) {
        let help = "use 1 to 64 ASCII letters, digits, `-` and `_`";
        return invalid(value, format!("`{name}` is not a resource's name"), help);
    }
    Ok(name)
}

fn usable_resource(value: &Value<'_>, config: &Config, schedule: Schedule) -> Parsed<String> {
    let name = name(value)?;
    let Some(resource) = config.resources.get(&name) else {
        let help = match closest(&name, config.resources.keys().map(String::as_str)) {
            Some(suggestion) => format!("did you mean `{suggestion}`?"),
            None => format!("add [resource.{name}] to the main configuration file"),
        };
        return invalid(value, format!("there is no resource `{name}`"), help);
    };
    if matches!(resource.connection, Connection::Secret(_)) && schedule != Schedule::MultiTrans {
        return invalid(
            value,
            format!(
                "a caller could read the secret of `{name}` out of their own {schedule} process"
            ),
            r#"write schedule = "multi-trans", or give the resource a `connection` without a password"#,
        );
    }
    Ok(name)
}

/// Reads a connection string from one of two keys.
pub(crate) fn connection(
    table: &mut Table<'_>,
    [public, secret]: [&'static str; 2],
    base: &Path,
    trust: Trust,
) -> Option<Connection> {
    let string = table.get(public, text);
    let file = table.get(secret, |value| secret_file(value, base, trust));
    if table.has(public) && table.has(secret) {
        table.reject(
            secret,
            format!("`{public}` and `{secret}` are both set"),
            "keep one",
        );
    }
    if string.as_deref().is_some_and(holds_password) {
        // The empty key marks the table's heading, so that the report does not quote the password.
        table.reject(
            "",
            format!("`{public}` holds a password, which callers could read"),
            format!("put the whole string in a file of mode 600, and name it in `{secret}`"),
        );
    }
    file.map(Connection::Secret)
        .or(string.map(Connection::Public))
}

/// Recognises passwords in the forms of libpq, URLs, Db2 and Oracle.
fn holds_password(connection: &str) -> bool {
    let text = connection
        .to_ascii_lowercase()
        .replace(char::is_whitespace, "");
    let login = text
        .split_once("://")
        .and_then(|(_, rest)| rest.split_once('@'));
    let oracle = text.split_once("acc=p/").map(|(_, rest)| rest);
    text.contains("password=")
        || text.contains("pwd=")
        || login.is_some_and(|(login, _)| login.contains(':'))
        || oracle.is_some_and(|login| !login.starts_with('/'))
}

fn trusted_path(value: &Value<'_>, base: &Path, trust: Trust) -> Parsed<PathBuf> {
    let path = path(base)(value)?;
    match trust.check(&path) {
        Ok(()) => Ok(path),
        Err(untrusted) => invalid(value, untrusted.cause, untrusted.remedy),
    }
}

fn secret_file(value: &Value<'_>, base: &Path, trust: Trust) -> Parsed<PathBuf> {
    let file = trusted_path(value, base, trust)?;
    match file.metadata() {
        Ok(metadata) if metadata.is_file() && metadata.mode() & 0o077 == 0 => Ok(file),
        Ok(_) => invalid(
            value,
            "this is not a file that only its owner can read",
            "run `chmod 600` on the file",
        ),
        Err(error) => invalid(
            value,
            format!("can't find the file: {error}"),
            "correct the path",
        ),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    /// Loads a main file and one profile, beside a file `secret` of the given mode.
    fn load(main: &str, profile: &str, mode: u32) -> Result<crate::Settings, String> {
        let directory = tempfile::tempdir().unwrap();
        let file = |name: &str| directory.path().join(name);
        fs::create_dir(file("profiles")).unwrap();
        fs::write(file("secret"), "password=hunter2").unwrap();
        fs::set_permissions(file("secret"), fs::Permissions::from_mode(mode)).unwrap();
        fs::write(
            file("main.toml"),
            format!("[resource.orders]\nkind = 'postgresql'\n{main}"),
        )
        .unwrap();
        let profile = format!("name = 'T'\nprogram = ['/bin/cat']\n{profile}");
        fs::write(file("profiles/t.toml"), profile).unwrap();
        match crate::load(&file("main.toml"), Trust::Anyone) {
            Ok(settings) if settings.problems.is_empty() => Ok(settings),
            Ok(crate::Settings { problems, .. }) | Err(problems) => Err(format!("{problems:?}")),
        }
    }

    #[test]
    fn a_profile_names_resources_and_their_retry() {
        let profile = "[transaction]\nresources = ['orders']\n[connect_retry.orders]\nattempts = 9";
        let settings = load("connection = 'dbname=x'", profile, 0o600).unwrap();
        assert_eq!(
            settings.profiles[0].transactions.resources["orders"].attempts,
            9
        );
        let stray = load("connection = 'dbname=x'", "[connect_retry.orders]", 0o600);
        assert!(stray.unwrap_err().contains("has no resource"));
    }

    #[test]
    fn a_secret_goes_only_to_multi_trans_shells() {
        let (main, joins) = (
            "connection_file = 'secret'",
            "[transaction]\nresources = ['orders']",
        );
        for schedule in ["standard", "per-user"] {
            let error = load(main, &format!("schedule = '{schedule}'\n{joins}"), 0o600);
            assert!(error.unwrap_err().contains("could read the secret"));
        }
        let shared = format!("schedule = 'multi-trans'\ngeneric_id = 'g'\n{joins}");
        load(main, &shared, 0o600).unwrap();
        assert!(
            load(main, &shared, 0o640)
                .unwrap_err()
                .contains("chmod 600")
        );
    }

    #[test]
    fn a_password_in_the_main_file_is_refused() {
        for string in [
            "host=h PASSWORD = x",
            "postgresql://u:x@h/db",
            "DB=d,UID=u,PWD=x",
            "Oracle_XA+Acc=P/u/x+SesTm=60",
        ] {
            let error = load(&format!("connection = '{string}'"), "", 0o600);
            assert!(error.unwrap_err().contains("holds a password"), "{string}");
        }
        for string in ["mysql://u@h:3306/db", "Oracle_XA+Acc=P//+SesTm=60"] {
            load(&format!("connection = '{string}'"), "", 0o600).unwrap();
        }
    }
}
