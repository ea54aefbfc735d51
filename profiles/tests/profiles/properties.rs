//! What holds for any text at all.

use multitrans_profiles::{Io, Schedule, Trust};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::{MINIMAL, Site};

fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(62),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Some of the keys, each with one of the values.
fn lines(keys: &'static [&str], values: &'static [&str]) -> impl Strategy<Value = String> {
    prop::collection::btree_map(select(keys), select(values), 0..4).prop_map(|entries| {
        entries
            .iter()
            .map(|(key, value)| format!("{key} = {value}\n"))
            .collect()
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_profile_loads_or_is_reported_harmlessly(
        edits in prop::collection::vec((any::<prop::sample::Index>(), 0..6usize, "[\\PC\\x00-\\x1f\\x7f-\\x9f\"\\[\\]=\\\\]{0,4}"), 1..4),
        keep in any::<prop::sample::Index>(),
        truncate: bool,
    ) {
        let mut bytes = format!("\u{feff}{MINIMAL}allow_users = [\r\n\t\"zoë\", # 名\r\n]\n[limits]\ncpu = \"1s\"\nmemory = \"1GB\"\n").into_bytes();
        for (at, removed, inserted) in edits {
            let at = at.index(bytes.len());
            bytes.splice(at..bytes.len().min(at + removed), inserted.bytes());
        }
        if truncate {
            bytes.truncate(keep.index(bytes.len()));
        }
        let settings = Site::with_profile(&bytes).load(Trust::Anyone).unwrap();
        prop_assert_ne!(settings.profiles.is_empty(), settings.problems.is_empty());
        for problem in settings.problems {
            let shown = problem.to_string();
            prop_assert!(!shown.contains(|c: char| c.is_control() && c != '\n'), "{shown:?}");
            prop_assert!(!problem.help.is_empty());
            prop_assert!((1..=bytes.split(|byte| *byte == b'\n').count()).contains(&problem.line().unwrap()));
        }
    }

    #[test]
    fn a_profile_that_loads_is_consistent(
        schedule in select(&["standard", "multi-trans", "per-user"][..]),
        io in select(&["conversation", "stdio"][..]),
        names in lines(&["generic_id", "user", "group"], &["'g'", "'root'"]),
        flags in lines(&["anonymous", "allow_setuid_programs"], &["true", "false"]),
    ) {
        let site = Site::with_profile(format!("{MINIMAL}schedule = '{schedule}'\nio = '{io}'\n{names}{flags}"));
        for profile in site.load(Trust::Anyone).unwrap().profiles {
            let shared = profile.schedule == Schedule::MultiTrans;
            prop_assert!(profile.generic_id.is_some() || !(shared || profile.anonymous));
            prop_assert_ne!(profile.generic_id.as_deref(), Some("root"));
            prop_assert!(!(shared && profile.allow_setuid_programs));
            prop_assert!(profile.io == Io::Conversation || profile.schedule == Schedule::Standard);
        }
    }

    #[test]
    fn a_class_that_loads_is_within_its_bounds(
        keys in lines(&["min", "max", "queue_limit", "max_queued_per_user", "max_running_per_user"], &["0", "1", "2", "20", "2000"]),
    ) {
        if let Ok(settings) = Site::with_config(format!("[class.default]\n{keys}")).load(Trust::Anyone) {
            let class = &settings.config.classes["default"];
            prop_assert!(class.min.max(1) <= class.max);
            prop_assert!((1..=class.max).contains(&class.max_running_per_user.unwrap_or(1)));
            prop_assert!((1..=class.queue_limit).contains(&class.max_queued_per_user.unwrap_or(1)));
        }
    }

    #[test]
    fn ordinary_ids_keep_their_members_and_come_out_disjoint(ranges in prop::collection::vec((1..40u32, 0..6u32), 0..8)) {
        let written: Vec<_> = ranges.iter().map(|(first, more)| format!("{first}-{}", first + more)).collect();
        let ids = Site::with_config(format!("ordinary_ids = {written:?}")).settings().config.ordinary_ids;
        prop_assert!(ids.is_sorted_by(|a, b| a.end() + 1 < *b.start()));
        for id in 0..50 {
            let written = ranges.iter().any(|(first, more)| (*first..=first + more).contains(&id));
            prop_assert_eq!(ids.iter().any(|range| range.contains(&id)), written);
        }
    }
}
