//! Describes how a reload has changed who may do what, for the audit trail.

use std::collections::BTreeMap;
use std::sync::Arc;

use multitrans_profiles::{Config, Profile};

/// Each setting or profile that grants or bars something, with its value.
pub struct AccessRules(BTreeMap<String, String>);

impl AccessRules {
    pub fn of(config: &Config, profiles: &[Arc<Profile>]) -> Self {
        let or_none = |name: &Option<String>| name.clone().unwrap_or("none".into());
        let settings = [
            ("trusted_users", format!("{:?}", config.trusted_users)),
            ("operators_group", or_none(&config.operators_group)),
            ("pam_service", or_none(&config.pam_service)),
            ("ordinary_ids", format!("{:?}", config.ordinary_ids)),
            ("xa_users", format!("{:?}", config.queue.xa_users)),
            (
                "audit_retention",
                humantime::format_duration(config.audit_retention).to_string(),
            ),
        ];
        let profiles = profiles.iter().map(|profile| {
            (
                format!("profile {} ({})", profile.name, profile.level),
                callers(profile),
            )
        });
        Self(
            settings
                .map(|(key, value)| (key.to_owned(), value))
                .into_iter()
                .chain(profiles)
                .collect(),
        )
    }

    pub fn changes_since(&self, earlier: &Self) -> Vec<String> {
        let changed = self
            .0
            .iter()
            .filter(|(key, value)| earlier.0.get(*key) != Some(value));
        let removed = earlier.0.keys().filter(|key| !self.0.contains_key(*key));
        let changed = changed.map(|(key, value)| format!("{key} is now {value}"));
        changed
            .chain(removed.map(|key| format!("{key} is gone")))
            .collect()
    }
}

fn callers(profile: &Profile) -> String {
    if !profile.active {
        return "inactive".into();
    }
    let mut callers = Vec::from_iter(profile.allow_everyone.then(|| "*".to_owned()));
    callers.extend(profile.allow_users.iter().cloned());
    callers.extend(
        profile
            .allow_groups
            .iter()
            .map(|name| format!("group {name}")),
    );
    let developers = profile.developers.iter();
    callers.extend(developers.map(|name| format!("developer {name}")));
    callers.extend(profile.anonymous.then(|| "requests without a user".into()));
    callers.extend(
        profile
            .queue
            .consumers
            .iter()
            .map(|name| format!("consumer {name}")),
    );
    format!("open to [{}]", callers.join(", "))
}
