//! The name of a global transaction, which is the gtrid of its branches.
//!
//! A prepared branch can outlive all that the store knew of it, so its name says what recovery then
//! needs: `mt-STORE-RUN-NUMBER-COMMITS-REQUEST`, with the numbers in base 36.

use std::fmt;

use multitrans_queue_protocol::{RequestId, RequestInfo, Xid};
use twox_hash::XxHash64;

const RADIX: u64 = 36;
/// Three digits.
const CHECKSUMS: u64 = RADIX.pow(3);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Name<'a> {
    pub store: &'a str,
    /// One opening of the store.
    pub run: &'a str,
    /// Counts the run's transactions.
    pub number: u64,
    /// The store's count of commits when the transaction began. A store that ended the run at a
    /// lower count has been restored.
    pub commits: u64,
    /// The durable request that the transaction consumes.
    pub request: Option<RequestTag>,
}

/// A request's id, and a checksum of its put, since a restored store may give the id out again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestTag(u64);

impl RequestTag {
    pub fn of(info: &RequestInfo) -> Option<Self> {
        let seed = info.submitted_ms ^ u64::from(info.owner.uid).rotate_right(32);
        let checksum = XxHash64::oneshot(seed, info.tp.as_bytes()) % CHECKSUMS;
        Some(Self(info.id.checked_mul(CHECKSUMS)?.checked_add(checksum)?))
    }

    pub fn id(self) -> RequestId {
        self.0 / CHECKSUMS
    }
}

impl<'a> Name<'a> {
    /// Format 1 wrote neither of the last two parts.
    pub fn parse(text: &'a str) -> Option<Self> {
        let mut parts = text.strip_prefix("mt-")?.split('-');
        let (store, run) = (parts.next()?, parts.next()?);
        let mut numbers = parts.map(|part| u64::from_str_radix(part, RADIX as u32).ok());
        Some(Self {
            store,
            run,
            number: numbers.next()??,
            commits: numbers.next().unwrap_or(Some(0))?,
            request: numbers.next().flatten().map(RequestTag),
        })
    }
}

impl fmt::Display for Name<'_> {
    /// The request is left out if it does not fit, which takes trillions of transactions.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [number, commits] = [self.number, self.commits].map(base_36);
        let text = format!("mt-{}-{}-{number}-{commits}", self.store, self.run);
        match self.request.map(|request| base_36(request.0)) {
            Some(request) if text.len() + request.len() < Xid::MAX_PART => {
                write!(formatter, "{text}-{request}")
            }
            _ => formatter.write_str(&text),
        }
    }
}

pub fn base_36(number: u64) -> String {
    let rests = std::iter::successors(Some(number), |rest| (*rest >= RADIX).then(|| rest / RADIX));
    let digit = |rest| char::from_digit((rest % RADIX) as u32, RADIX as u32);
    Vec::from_iter(rests.filter_map(digit))
        .into_iter()
        .rev()
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_fits_a_gtrid_and_reads_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let run = base_36(u64::MAX);
        for _ in 0..10_000 {
            let mut up_to = |digits| random.u64(..RADIX.pow(digits)) >> random.u32(..40);
            let name = Name {
                store: "0123456789abcdef",
                run: &run,
                number: up_to(8),
                commits: up_to(8),
                request: Some(RequestTag(up_to(12))).filter(|tag| tag.0 % 4 > 0),
            };
            let text = name.to_string();
            assert!(text.len() <= Xid::MAX_PART, "{text}");
            assert_eq!(Name::parse(&text), Some(name));
        }
    }

    #[test]
    fn a_name_of_format_1_is_read_and_a_foreign_one_is_not() {
        let name = Name::parse("mt-store-run-00000000001f").unwrap();
        assert_eq!((name.run, name.commits, name.request), ("run", 0, None));
        for foreign in ["", "mt-", "mt-store-run", "mt-store-run-é", "store-run-1"] {
            assert_eq!(Name::parse(foreign), None);
        }
    }
}
