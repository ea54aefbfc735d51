//! Side information, which the scheduler's configuration holds.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use multitrans_protocol::operator::Command;
use multitrans_sdk::connection::operate;
use multitrans_sdk::{Client, ErrorKind, Target};

use crate::characteristics::Characteristics;
use crate::failure::{Failure, Result, code, lock};

/// How long cminit takes a destination's existence on trust. The allocate resolves it afresh.
const REMEMBERED: Duration = Duration::from_secs(1);

static KNOWN: Mutex<BTreeMap<String, Instant>> = Mutex::new(BTreeMap::new());

fn ask(name: &str) -> multitrans_sdk::Result<String> {
    let name = name.to_owned();
    operate(Client::shared().socket(), Command::Destination { name })
}

pub fn tp_of(name: &str) -> Result<String> {
    ask(name).map_err(|error| Failure::from(error).with_code(code::PRODUCT_SPECIFIC_ERROR))
}

/// The characteristics that a conversation to `name`, which may be blank, starts with.
pub fn look_up(name: String) -> Result<Characteristics> {
    let mut characteristics = Characteristics::default();
    if name.is_empty() {
        return Ok(characteristics);
    }
    let seen = lock(&KNOWN).get(&name).copied();
    if seen.is_none_or(|seen| seen.elapsed() > REMEMBERED) {
        match ask(&name) {
            Ok(_) => drop(lock(&KNOWN).insert(name.clone(), Instant::now())),
            Err(error) if error.kind() == ErrorKind::Parameter => return Err(error.into()),
            // A scheduler that can't be asked is for cmallc to report.
            Err(_) => {}
        }
    }
    characteristics.target = Some(Target::Destination(name));
    Ok(characteristics)
}
