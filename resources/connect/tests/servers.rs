//! Connects to real servers. With PostgreSQL, `psql` shows what libpq makes of each string.
#![cfg(all(feature = "mysql", feature = "postgres"))]

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use multitrans_connect::postgresql::Login;
use multitrans_connect::{ConnectionString, Dialect, mariadb};
use multitrans_test_databases::Postgres;
use multitrans_test_databases::tls::{TlsMariaDb, TlsPostgres};
use mysql::prelude::Queryable;

const HOW: &str = "SELECT CASE WHEN pg_is_in_recovery() THEN 'standby' WHEN ssl THEN 'tls' ELSE 'plain' END \
    FROM pg_stat_ssl WHERE pid = pg_backend_pid()";

fn blocking(text: &str) -> Result<String, String> {
    let client = Login::new(text).and_then(|login| login.connect_blocking());
    let mut client = client.map_err(|error| error.to_string())?;
    Ok(client.query_one(HOW, &[]).unwrap().get(0))
}

#[tokio::main(flavor = "current_thread")]
async fn asynchronous(text: &str) -> Option<String> {
    let (client, connection) = Login::new(text).ok()?.connect().await.ok()?;
    tokio::spawn(connection);
    Some(client.query_one(HOW, &[]).await.unwrap().get(0))
}

fn libpq(text: &str) -> Option<String> {
    let string = ConnectionString::parse(text, Dialect::Postgresql).unwrap();
    let mut psql = Command::new(Postgres::program("psql"));
    psql.env_clear()
        .args(["-XAtw", "-c", HOW, &string.expanded()]);
    let output = psql.output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    output.status.success().then(|| printed.trim().to_owned())
}

/// `expected` is how the connection goes, or a part of the error.
#[track_caller]
fn assert_outcome(text: &str, outcome: &Result<String, String>, expected: Result<&str, &str>) {
    match (outcome, expected) {
        (Err(error), Err(part)) => {
            assert!(
                error.contains(part) && !error.contains("hunter"),
                "{text}: {error}"
            );
        }
        _ => assert_eq!(outcome.as_deref().map_err(|it| &**it), expected, "{text}"),
    }
}

/// `@` stands for the directory of the certificates.
#[track_caller]
fn check(server: &TlsPostgres, cases: &[(&str, Result<&str, &str>)]) {
    for (text, expected) in cases {
        let text = text.replace('@', &server.file(""));
        let port = server.port;
        let text = format!("host=localhost port={port} dbname=postgres user=admin {text}");
        let outcome = blocking(&text);
        assert_outcome(&text, &outcome, *expected);
        assert_eq!(asynchronous(&text), outcome.clone().ok(), "{text}");
        assert_eq!(libpq(&text), outcome.ok(), "libpq differs on {text}");
    }
}

#[test]
#[rustfmt::skip]
fn postgresql_is_reached_as_libpq_reaches_it() {
    let mut server = TlsPostgres::start();
    let (tls, plain) = (Ok("tls"), Ok("plain"));
    let wrong_ca = Err("not signed by an authority");
    let passwords = server.file("passwords");
    fs::write(&passwords, "other:*:*:*:no\nlocalhost:*:*:secret:hunt\\er2\n").unwrap();
    fs::set_permissions(&passwords, fs::Permissions::from_mode(0o600)).unwrap();
    check(&server, &[
        ("", tls),
        ("sslmode=disable", plain),
        ("sslmode=allow", plain),
        ("sslmode=allow user=secret password=hunter2", tls),
        ("user=plain", plain),
        ("user=plain sslmode=require", Err("pg_hba.conf")),
        ("sslrootcert=@other-ca.crt", plain),
        ("sslmode=require", tls),
        ("sslmode=require sslrootcert=@other-ca.crt", wrong_ca),
        ("sslmode=verify-ca", Err("add sslrootcert")),
        ("sslmode=verify-ca sslrootcert=@ca.crt host=127.0.0.1", tls),
        ("sslmode=verify-ca sslrootcert=@other-ca.crt", wrong_ca),
        ("sslmode=verify-full sslrootcert=@ca.crt", tls),
        ("sslmode=verify-full sslrootcert=@ca.crt ssl_max_protocol_version=TLSv1.2", tls),
        ("sslmode=verify-full sslrootcert=@ca.crt host=127.0.0.1", Err("not for 127.0.0.1")),
        ("sslmode=verify-full sslrootcert=@ca.crt host=unused hostaddr=127.0.0.1", Err("not for unused")),
        ("sslmode=verify-full sslrootcert=@missing", Err("can't read `sslrootcert`")),
        ("sslrootcert=system", wrong_ca),
        ("user=secret password=hunter2 channel_binding=require", tls),
        ("user=secret password=hunter3", Err("password authentication failed")),
        ("user=secret passfile=@passwords", tls),
        ("channel_binding=require", Err("channel binding")),
        ("user=certified", Err("certificate")),
        ("user=certified sslcert=@client.crt sslkey=@client.key", tls),
        ("user=certified sslcert=@old-client.crt sslkey=@old-client.key", tls),
        ("user=certified sslcert=@client.crt sslkey=@ca.crt", Err("mode 600")),
        ("host=@ sslmode=verify-full", plain),
    ]);
    assert_outcome("", &blocking("password=hunter2 sslcrl=/x"), Err("`sslcrl`"));

    let full = |more: &str| format!("sslmode=verify-full sslrootcert=@{more}");
    server.restart_with(&["ssl_cert_file=../old.crt", "ssl_key_file=../old.key"]);
    check(&server, &[
        ("ssl_max_protocol_version=TLSv1.2", tls),
        (&full("ca.crt"), tls),
        (&full("ca.crt host=127.0.0.1"), Err("not for")),
        (&full("other-ca.crt"), wrong_ca),
    ]);
    server.restart_with(&["ssl_cert_file=../self-signed.crt", "ssl_key_file=../self-signed.key"]);
    check(&server, &[(&full("self-signed.crt"), tls), (&full("ca.crt"), Err("certificate"))]);
    server.restart_with(&["ssl_cert_file=../expired.crt", "ssl_key_file=../expired.key"]);
    check(&server, &[("sslmode=require", tls), (&full("ca.crt"), Err("expired"))]);
    server.restart_with(&["ssl=off"]);
    check(&server, &[("", plain), ("sslmode=require", Err("offers no TLS"))]);
}

/// `issue NAME COMMON_NAME ISSUER EXTENSIONS [DAYS]` also makes `NAME.chain`, for the server to send.
const MAKE_CHAINS: &str = r#"
issue() {
    printf "$4" >extensions; touch $3.chain
    [ $1 = $3 ] && signer="-signkey $1.key" || signer="-CA $3.crt -CAkey $3.key"
    openssl req -new -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout $1.key -subj /CN=$2 |
        openssl x509 -req $signer -days ${5:-9} ${4:+-extfile extensions} -out $1.crt
    [ $1 = $3 ] || cat $1.crt $3.chain >$1.chain
}
CA='basicConstraints=critical,CA:TRUE\n' HOST=db.lab.test
authority() {
    issue $1 $1 $2 "$3" $4
    issue $1-san unused $1 subjectAltName=DNS:$HOST
    issue $1-cn $HOST $1 basicConstraints=CA:FALSE
    issue $1-v1 $HOST $1 ''
}
authority middle ca "$CA"
authority old-root old-root ''
authority lapsed lapsed "$CA" -1
authority peer peer basicConstraints=CA:FALSE
authority plain ca subjectAltName=DNS:plain
authority unsigning ca "${CA}keyUsage=digitalSignature"
authority mail ca "${CA}extendedKeyUsage=emailProtection"
authority inside ca "${CA}nameConstraints=critical,permitted;DNS:lab.test"
authority outside ca "${CA}nameConstraints=critical,permitted;DNS:b.test"
authority barred ca "${CA}nameConstraints=critical,excluded;DNS:.LAB.test"
authority short short basicConstraints=CA:TRUE,pathlen:0
authority long short "$CA"
issue signer $HOST ca keyUsage=keyCertSign
cat middle.crt ca.crt >both.crt
"#;

#[test]
#[rustfmt::skip]
fn a_chain_that_libpq_refuses_is_refused() {
    let server = TlsPostgres::start();
    server.shell(MAKE_CHAINS);
    let (tls, may_not_sign) = (Ok("tls"), Err("may not sign"));
    for (name, root, expected) in [
        ("middle-san", "ca", tls),
        ("middle-v1", "ca", tls),
        ("middle-san", "both", tls),
        ("middle-san", "middle", Err("add the root")),
        ("middle-v1", "middle", Err("add the root")),
        ("middle-san", "middle-san", Err("add the root")),
        ("old-root-san", "old-root", tls),
        ("lapsed-san", "lapsed", Err("expired")),
        ("lapsed-v1", "lapsed", Err("expired")),
        ("peer-san", "peer", may_not_sign),
        ("peer-v1", "peer", may_not_sign),
        ("plain-v1", "ca", may_not_sign),
        ("unsigning-san", "ca", may_not_sign),
        ("mail-v1", "ca", Err("key usage")),
        ("signer", "ca", Err("key usage")),
        ("inside-cn", "ca", tls),
        ("outside-cn", "ca", Err("name constraints")),
        ("outside-v1", "ca", Err("name constraints")),
        ("outside-san", "ca", Err("NameConstraint")),
        ("barred-cn", "ca", Err("name constraints")),
        ("short-san", "short", tls),
        ("long-san", "short", Err("pathlen")),
    ] {
        server.sql(&format!("ALTER SYSTEM SET application_name = '{name}'"));
        server.shell(&format!("cp {name}.chain server.crt; cp {name}.key server.key"));
        server.sql("SELECT pg_reload_conf()");
        // The server reads the setting and the certificate in one step.
        while server.client().query_one("SHOW application_name", &[]).unwrap().get::<_, &str>(0) != name {}
        let text = format!("host=db.lab.test hostaddr=127.0.0.1 sslmode=verify-full sslrootcert=@{root}.crt application_name={name}");
        check(&server, &[(&text, expected)]);
    }
}

#[test]
fn of_several_hosts_the_writable_one_is_picked() {
    let primary = TlsPostgres::start();
    let standby = primary.start_standby();
    let both = format!(
        "host=localhost,localhost port={},{}",
        standby.port, primary.port
    );
    let any = format!("{both} target_session_attrs=any");
    check(&primary, &[(&both, Ok("tls")), (&any, Ok("standby"))]);
    let read_only = format!("{both} options=--default_transaction_read_only=on");
    check(&primary, &[(&read_only, Err("the server is a standby"))]);
    let serializable = format!(
        "{read_only} options=--default_transaction_isolation=serializable port={0},{0}",
        standby.port
    );
    check(&primary, &[(&serializable, Err("the server is a standby"))]);
    standby.freeze();
    check(
        &primary,
        &[(&format!("{both} connect_timeout=2"), Ok("tls"))],
    );
}

#[test]
#[rustfmt::skip]
fn mariadb_takes_the_same_keywords() {
    let mut server = TlsMariaDb::start();
    let (directory, port) = (server.file(""), server.port);
    let connect = |text: &str| {
        let mut connection = mariadb::connect(text).map_err(|error| error.to_string())?;
        let status = connection.query_first("SHOW STATUS LIKE 'Ssl_version'");
        let (_, version): (String, String) = status.unwrap().unwrap();
        Ok(if version.is_empty() { "plain" } else { "tls" }.to_owned())
    };
    let check = |cases: &[(&str, Result<&str, &str>)]| {
        for (text, expected) in cases {
            let text = text.replace('@', &directory);
            let keywords = format!("host=localhost port={port} dbname=test user=plain {text}");
            let url = format!("mysql://plain@localhost:{port}/test?{}", text.replace(' ', "&"));
            for text in [keywords, url] {
                assert_outcome(&text, &connect(&text), *expected);
            }
        }
    };
    let (tls, plain) = (Ok("tls"), Ok("plain"));
    check(&[
        ("", tls),
        ("sslmode=disable compress=true", plain),
        ("sslmode=allow", plain),
        ("sslmode=allow user=secret password=hunter2", tls),
        ("user=secret password=hunter3", Err("Access denied")),
        ("sslmode=require host=127.0.0.1", tls),
        ("sslmode=require sslrootcert=@ca.crt host=127.0.0.1", tls),
        ("sslmode=require sslrootcert=@other-ca.crt", Err("not signed")),
        ("sslmode=verify-ca sslrootcert=@ca.crt", tls),
        ("sslmode=verify-ca sslrootcert=@other-ca.crt", Err("certificate")),
        ("sslmode=verify-full sslrootcert=@ca.crt", tls),
        ("sslmode=verify-full sslrootcert=@ca.crt host=127.0.0.1", Err("not valid for name")),
        ("sslrootcert=system", Err("not signed by an authority")),
        ("user=certified", Err("Access denied")),
        ("user=certified sslcert=@client.crt sslkey=@client.key", tls),
        ("channel_binding=require", Err("`channel_binding`")),
        ("socket=@socket sslmode=require", plain),
    ]);
    server.sql("SET GLOBAL read_only = on");
    check(&[("", tls), ("host=localhost,127.0.0.1", Err("read-only"))]);
    server.restart(false);
    check(&[("", plain), ("sslmode=require", Err("offers no TLS"))]);
}
