//! Where a conversation goes, by the side information in the scheduler's configuration.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use multitrans_operator_protocol::{Command, Destination, SideInformation, operate};
use multitrans_sdk::internal::Target;
use multitrans_sdk::{Client, ErrorKind, Result};

use crate::failure::lock;

/// How long the side information is cached. An allocate resolves a destination afresh.
const CACHE_TIME: Duration = Duration::from_secs(1);
const LOCAL_LU: &str = "LOCAL";

static CACHE: Mutex<Option<(Instant, SideInformation)>> = Mutex::new(None);

/// Only a success comes from the cache, so that a new entry works at once.
fn look_up<T>(find: impl Fn(&SideInformation) -> Result<T>) -> Result<T> {
    if let Some((since, known)) = &*lock(&CACHE)
        && since.elapsed() < CACHE_TIME
        && let Ok(found) = find(known)
    {
        return Ok(found);
    }
    let fresh = operate(Client::shared().socket(), Command::SideInformation)?;
    find(&lock(&CACHE).insert((Instant::now(), fresh)).1)
}

fn with_destination<T>(name: &str, read: fn(&Destination) -> T) -> Result<T> {
    look_up(|known| {
        known.destinations.get(name).map(read).ok_or_else(|| {
            ErrorKind::Parameter.because(format!(
                "the side information has no destination {name:?}; add `[destination.NAME]` to the configuration"
            ))
        })
    })
}

/// A destination, and the parts of it that the program has set itself.
#[derive(Default)]
pub struct Address {
    destination: Option<String>,
    pub tp: Option<String>,
    pub partner_lu: Option<String>,
}

impl Address {
    /// `name` may be blank.
    pub fn of_destination(mut name: String) -> Result<Self> {
        if name.is_empty() {
            return Ok(Self::default());
        }
        name.make_ascii_uppercase();
        match with_destination(&name, |_| ()) {
            Err(error) if error.kind() == ErrorKind::Parameter => Err(error),
            // A scheduler that can't be asked is for cmallc to report.
            _ => Ok(Self {
                destination: Some(name),
                ..Self::default()
            }),
        }
    }

    pub fn names_a_tp(&self) -> bool {
        self.destination.is_some() || self.tp.is_some()
    }

    pub fn tp(&self) -> Result<String> {
        match (&self.tp, &self.destination) {
            (None, Some(name)) => with_destination(name, |it| it.tp.clone()),
            (tp, _) => Ok(tp.clone().unwrap_or_default()),
        }
    }

    pub fn partner_lu(&self) -> Result<String> {
        let partner = match (&self.partner_lu, &self.destination) {
            (None, Some(name)) => with_destination(name, |it| it.partner.clone())?,
            (partner, _) => partner.clone(),
        };
        Ok(partner.unwrap_or_else(|| LOCAL_LU.into()))
    }

    pub fn target(&self) -> Result<Target> {
        match (&self.destination, &self.tp, &self.partner_lu) {
            (Some(name), None, None) => Ok(Target::Destination(name.clone())),
            (None, Some(tp), None) => Ok(Target::Tp(tp.clone())),
            _ => {
                let (lu, tp) = (self.partner_lu()?, self.tp()?);
                look_up(|known| target_at_lu(known, &lu, &tp))
            }
        }
    }
}

/// An LU name is a partner's, with or without a network's name in front. Any other is this host's.
fn partner_of<'a>(known: &'a SideInformation, lu: &str) -> Option<&'a String> {
    let unqualified = lu.split_once('.').map_or(lu, |(_, name)| name);
    let partner_named = |name| {
        known
            .partners
            .iter()
            .find(|it| it.eq_ignore_ascii_case(name))
    };
    partner_named(lu).or_else(|| partner_named(unqualified))
}

pub fn is_partner(lu: &str) -> Result<bool> {
    look_up(|known| Ok(partner_of(known, lu).is_some()))
}

fn target_at_lu(known: &SideInformation, lu: &str, tp: &str) -> Result<Target> {
    let Some(partner) = partner_of(known, lu) else {
        return Ok(Target::Tp(tp.into()));
    };
    let mut destinations = known.destinations.iter();
    let found = destinations
        .find(|(_, it)| it.partner.as_ref() == Some(partner) && it.tp.eq_ignore_ascii_case(tp));
    let (name, _) = found.ok_or_else(|| {
        ErrorKind::UnknownTp.because(format!(
            "no `[destination.NAME]` leads to {tp:?} on the partner {partner}; add one"
        ))
    })?;
    Ok(Target::Destination(name.clone()))
}
