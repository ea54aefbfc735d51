//! `multitrans check --connect`, after the scheduler has found no mistake in the files.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use multitrans_connect::{ConnectionString, Dialect};
use multitrans_os::identity::User;
use multitrans_process::directory::{group_by_name, own_user, user_by_name};
use multitrans_profiles::{Connection, Profile, Resource, Schedule, Settings, Trust};
use multitrans_protocol::text::printable;
use multitrans_store_protocol::RecoveryJob;

use crate::probe::{Facts, Failure, Probe};

/// How many of the callers are tried, for a resource whose TPs connect as their callers.
const MAX_CALLERS: usize = 10;

struct Check<'a> {
    settings: &'a Settings,
    /// Without root, everything runs as this user.
    only_user: Option<User>,
    problems: usize,
}

pub fn run(file: &Path) -> Result<()> {
    let only_user = own_user()?;
    let trust = (only_user.as_ref()).map_or(Trust::RootOnly, |_| Trust::Anyone);
    let settings = multitrans_profiles::load(file, trust)
        .map_err(|_| anyhow!("{} has just changed; check it again", file.display()))?;
    let mut check = Check {
        settings: &settings,
        only_user,
        problems: 0,
    };
    for (name, resource) in &settings.config.resources {
        check.resource(name, resource)?;
    }
    if let Some(connection) = &settings.config.queue.store {
        let result = Probe::Store(connection.clone()).run()?;
        check.report("the shared store", result);
    }
    let problems = check.problems;
    ensure!(problems == 0, "{}: {problems} to correct", file.display());
    Ok(())
}

/// A mistake in a secret's string is reported with the name of its file.
fn read(connection: &Connection, dialect: Option<Dialect>) -> Result<String> {
    let text = connection.read()?;
    if let (Connection::Secret(file), Some(dialect)) = (connection, dialect) {
        ConnectionString::parse(&text, dialect)
            .map_err(|error| anyhow!("{}: {error}", file.display()))?;
    }
    Ok(text)
}

fn warn(subject: &str, message: &str) {
    eprintln!("{}", printable(&format!("warning: {subject}: {message}")));
}

impl Check<'_> {
    fn problem(&mut self, subject: &str, message: &str) {
        self.problems += 1;
        eprintln!("{}", printable(&format!("error: {subject}: {message}")));
    }

    fn report(&mut self, subject: &str, result: Result<Facts, Failure>) -> Option<Facts> {
        match &result {
            Ok(_) => println!("{}", printable(&format!("{subject}: connects"))),
            Err(failure) => self.problem(subject, &failure.message),
        }
        result.ok()
    }

    fn resource(&mut self, name: &str, resource: &Resource) -> Result<()> {
        let subject = format!("resource {name}");
        let mut resource = resource.clone();
        let dialect = multitrans_resource_spec::dialect(&resource);
        for connection in [&mut resource.connection, &mut resource.recovery_connection] {
            match read(connection, dialect) {
                Ok(text) => *connection = Connection::Public(text),
                Err(error) => {
                    self.problem(&subject, &error.to_string());
                    return Ok(());
                }
            }
        }
        let profiles = self.settings.profiles.iter();
        let profiles = Vec::from_iter(
            profiles.filter(|profile| profile.transactions.resources.contains_key(name)),
        );
        let of_tps = self.as_tps(name, &resource, &profiles)?;
        let of_recovery = self.as_recovery(name, resource, !of_tps.is_empty())?;
        let of_shells = if of_tps.is_empty() {
            of_recovery.as_slice()
        } else {
            &of_tps
        };
        let warnings = of_shells
            .iter()
            .flat_map(|facts| self.warnings(facts, &profiles));
        for warning in BTreeSet::from_iter(warnings) {
            warn(&subject, &warning);
        }
        let problems = (of_recovery.iter())
            .flat_map(|recovery| of_tps.iter().filter_map(|tp| mismatch(tp, recovery)));
        for problem in BTreeSet::from_iter(problems) {
            self.problem(&subject, &problem);
        }
        Ok(())
    }

    fn as_tps(
        &mut self,
        name: &str,
        resource: &Resource,
        profiles: &[&Profile],
    ) -> Result<Vec<Facts>> {
        let (generic_ids, callers) = match &self.only_user {
            Some(user) => ([user.name.clone()].into(), BTreeSet::new()),
            None => accounts(profiles)?,
        };
        let mut connected = Vec::new();
        let mut refused_callers = Vec::new();
        let mut has_served_caller = false;
        for account in generic_ids.union(&callers) {
            let user = match self.only_user {
                Some(_) => None,
                None => match user_by_name(account)?.found() {
                    // `check` has named it already.
                    None => continue,
                    found => found,
                },
            };
            let job = Box::new(RecoveryJob {
                name: name.to_owned(),
                resource: Resource {
                    recovery_connection: resource.connection.clone(),
                    ..resource.clone()
                },
                account: user,
                prefers_servers_account: false,
            });
            let subject = format!("resource {name}, for TPs as {account}");
            match (Probe::Resource { job, scans: false }).run()? {
                Err(failure) if failure.needs_libpq => {
                    warn(&subject, &format!("not tried: {}", failure.message));
                }
                Err(failure) if !generic_ids.contains(account) => {
                    refused_callers.push((subject, failure.message));
                }
                result => {
                    has_served_caller |= result.is_ok() && callers.contains(account);
                    connected.extend(self.report(&subject, result));
                }
            }
        }
        // An allow list may well be wider than the database's own.
        for (subject, message) in refused_callers {
            match has_served_caller {
                true => warn(&subject, &message),
                false => self.problem(&subject, &message),
            }
        }
        let as_callers = profiles
            .iter()
            .find(|it| it.schedule != Schedule::MultiTrans);
        if let Some(profile) = as_callers.filter(|_| callers.is_empty() && self.only_user.is_none())
        {
            warn(
                &format!("resource {name}"),
                &format!(
                    "not tried for {}, which names no caller; run this through sudo, from a caller's account",
                    profile.name
                ),
            );
        }
        Ok(connected)
    }

    fn as_recovery(
        &mut self,
        name: &str,
        resource: Resource,
        tps_connect: bool,
    ) -> Result<Option<Facts>> {
        let wanted = resource.recovery_account(name, self.settings.profiles.iter());
        let mut job = Box::new(RecoveryJob {
            name: name.to_owned(),
            resource,
            account: None,
            prefers_servers_account: wanted.prefers_servers_account,
        });
        if self.only_user.is_none() {
            job.account = user_by_name(&wanted.name)?.found();
            if job.account.is_none() {
                self.problem(&format!("resource {name}"), &wanted.missing());
                return Ok(None);
            }
        }
        let account = crate::account(&job).or(self.only_user.clone());
        let account = account.map(|user| user.name).unwrap_or_default();
        let mut result = (Probe::Resource { job, scans: true }).run()?;
        // If the TPs fail as well, the cause is not recovery's login.
        if let Err(failure) = &mut result
            && (tps_connect || failure.needs_libpq)
        {
            failure.message +=
                " (`recovery_user` and `recovery_connection` say how recovery logs in)";
        }
        Ok(self.report(
            &format!("resource {name}, for recovery as {account}"),
            result,
        ))
    }

    fn warnings(&self, facts: &Facts, profiles: &[&Profile]) -> Vec<String> {
        let names = BTreeSet::from_iter(profiles.iter().map(|profile| &*profile.class));
        let classes = (names.iter()).filter_map(|name| self.settings.config.classes.get(*name));
        let shells: u64 = classes.map(|class| u64::from(class.max)).sum();
        let names = Vec::from_iter(names).join(", ");
        let remedy = format!("raise it, or lower `max` of the class {names}");
        let mut warnings = facts.warnings.clone();
        if let Some(limit) = facts
            .prepared_limit
            .filter(|limit| u64::from(*limit) < shells)
        {
            warnings.push(format!(
                "max_prepared_transactions is {limit}, but its TPs may have {shells} shells; {remedy}"
            ));
        }
        for (setting, limit) in &facts.connection_limits {
            if u64::from(*limit) <= shells {
                warnings.push(format!(
                    "{setting} is {limit}, but its TPs may have {shells} shells, and recovery needs one more; {remedy}"
                ));
            }
        }
        warnings
    }
}

/// The generic IDs under which these profiles connect, and some of the callers as whom they do.
fn accounts(profiles: &[&Profile]) -> Result<(BTreeSet<String>, BTreeSet<String>)> {
    let (mut generic_ids, mut callers) = (BTreeSet::new(), BTreeSet::new());
    for profile in profiles {
        let is_shared = profile.schedule == Schedule::MultiTrans;
        generic_ids.extend((profile.generic_id.clone()).filter(|_| is_shared || profile.anonymous));
        if !is_shared {
            callers.extend(profile.allow_users.iter().cloned());
            callers.extend((std::env::var("SUDO_USER").ok()).filter(|_| profile.allow_everyone));
            for group in &profile.allow_groups {
                callers.extend(
                    group_by_name(group)?
                        .found()
                        .into_iter()
                        .flat_map(|it| it.members),
                );
            }
        }
    }
    callers.remove("root");
    Ok((generic_ids, callers.into_iter().take(MAX_CALLERS).collect()))
}

/// Why recovery could not end the branches of a TP, if it could not.
fn mismatch(tp: &Facts, recovery: &Facts) -> Option<String> {
    if tp.server != recovery.server {
        return Some(format!(
            "TPs reach {}, but recovery reaches {}; name the same database for both",
            tp.server, recovery.server
        ));
    }
    let ((owner, _), (role, may_become)) = (tp.roles.as_ref()?, recovery.roles.as_ref()?);
    let quoted = |role: &str| format!("\"{}\"", role.replace('"', "\"\""));
    (!may_become.contains(owner)).then(|| {
        format!(
            "recovery's role can't end the branches that the role {owner} prepares; run: GRANT {} TO {}",
            quoted(owner),
            quoted(role)
        )
    })
}
