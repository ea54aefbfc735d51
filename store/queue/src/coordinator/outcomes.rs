//! How finished transactions ended, kept for the sake of branches that come back.
//!
//! A run numbers its transactions, and most commit, so a few ranges of numbers cover them all. A
//! number in no range has no commit on record.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

/// Past this many ranges, the oldest are forgotten. Each rollback can cost one.
pub const MAX_RANGES: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outcome {
    Committed,
    /// An operator has chosen this for a transaction whose outcome was unknown.
    RolledBack,
    Forgotten,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    last: u64,
    outcome: Outcome,
    /// When it last grew.
    at_ms: u64,
}

/// A run, and the first number of a range.
pub type RangeKey = (String, u64);

pub struct Outcomes {
    runs: HashMap<String, BTreeMap<u64, Range>>,
    changed: BTreeSet<RangeKey>,
    max_ranges: usize,
}

impl Outcomes {
    pub fn new(max_ranges: usize) -> Self {
        Self {
            runs: HashMap::new(),
            changed: BTreeSet::new(),
            max_ranges,
        }
    }

    pub fn get(&self, run: &str, number: u64) -> Option<Outcome> {
        Some(self.covering(run, number)?.1.outcome)
    }

    /// An outcome that is known stays as it is.
    pub fn set(&mut self, run: &str, number: u64, outcome: Outcome, at_ms: u64) {
        match self.covering(run, number) {
            Some((first, range)) if range.outcome == Outcome::Forgotten => {
                let before = (first < number).then(|| Range {
                    last: number - 1,
                    ..range
                });
                self.write(run, first, before);
                if number < range.last {
                    self.write(run, number + 1, Some(range));
                }
            }
            Some(_) => return,
            None => {}
        }
        let joins = |number: Option<u64>| {
            self.covering(run, number?)
                .filter(|(_, range)| range.outcome == outcome)
        };
        let (before, after) = (joins(number.checked_sub(1)), joins(number.checked_add(1)));
        if let Some((first, _)) = after {
            self.write(run, first, None);
        }
        let range = Range {
            last: after.map_or(number, |(_, range)| range.last),
            outcome,
            at_ms,
        };
        self.write(run, before.map_or(number, |(first, _)| first), Some(range));
    }

    /// Applies what was read from the store.
    pub fn learn(&mut self, (run, first): RangeKey, range: Option<Range>) {
        let ranges = self.runs.entry(run).or_default();
        match range {
            Some(range) => ranges.insert(first, range),
            None => ranges.remove(&first),
        };
    }

    /// Returns what to write to the store, after forgetting what is over the limit.
    pub fn take_changes(&mut self) -> Vec<(RangeKey, Option<Range>)> {
        // A run's first range stays for ever, so it does not count.
        let count: usize = (self.runs.values())
            .map(|ranges| ranges.len().saturating_sub(1))
            .sum();
        (self.max_ranges..count).for_each(|_| self.forget_oldest());
        let stored = |key: RangeKey| {
            let range = self.runs[&key.0].get(&key.1).copied();
            (key, range)
        };
        std::mem::take(&mut self.changed)
            .into_iter()
            .map(stored)
            .collect()
    }

    /// Replaces a run's first two ranges, and the gap between them, by one.
    fn forget_oldest(&mut self) {
        let pairs = self.runs.iter().filter_map(|(run, ranges)| {
            let mut ranges = ranges.iter();
            Some((run, *ranges.next()?.0, ranges.next()?))
        });
        let Some((run, first, (&second, &range))) =
            pairs.min_by_key(|(.., (_, range))| range.at_ms)
        else {
            return;
        };
        let (run, outcome) = (run.clone(), Outcome::Forgotten);
        self.write(&run, second, None);
        self.write(&run, first, Some(Range { outcome, ..range }));
    }

    fn covering(&self, run: &str, number: u64) -> Option<(u64, Range)> {
        let (first, range) = self.runs.get(run)?.range(..=number).next_back()?;
        (number <= range.last).then_some((*first, *range))
    }

    fn write(&mut self, run: &str, first: u64, range: Option<Range>) {
        self.changed.insert((run.to_owned(), first));
        self.learn((run.to_owned(), first), range);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_outcome_is_right_or_forgotten_and_the_stored_ranges_stay_few() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let limit = [8, MAX_RANGES][seed as usize % 2];
            let (mut outcomes, mut stored) = (Outcomes::new(limit), Outcomes::new(limit));
            let mut truth = HashMap::new();
            for time in 0..150 {
                let key = (["a", "b"][random.usize(..2)], random.u64(..60));
                let outcome =
                    [Outcome::Committed, Outcome::RolledBack][usize::from(key.1.is_multiple_of(7))];
                outcomes.set(key.0, key.1, outcome, time);
                assert_eq!(outcomes.get(key.0, key.1), Some(outcome));
                truth.insert(key, outcome);
                for (key, range) in outcomes.take_changes() {
                    stored.learn(key, range);
                }
            }
            assert!(stored.runs.values().map(BTreeMap::len).sum::<usize>() <= limit + 2);
            for key in ["a", "b"]
                .iter()
                .flat_map(|run| (0..60).map(|at| (*run, at)))
            {
                let found = stored.get(key.0, key.1);
                let is_forgotten = limit < MAX_RANGES && found == Some(Outcome::Forgotten);
                assert!(
                    is_forgotten || found == truth.get(&key).copied(),
                    "seed {seed}"
                );
            }
        }
    }

    #[test]
    fn commits_in_any_order_make_one_range() {
        let (mut outcomes, mut numbers) = (Outcomes::new(MAX_RANGES), Vec::from_iter(1..1000));
        fastrand::Rng::with_seed(1).shuffle(&mut numbers);
        for number in numbers {
            outcomes.set("run", number, Outcome::Committed, 0);
        }
        let changes = outcomes.take_changes();
        assert_eq!(
            changes.iter().filter(|(_, range)| range.is_some()).count(),
            1
        );
    }
}
