//! Keeps a template for each version of a TP that has `preload`.
//!
//! A template is started, logged and billed as a shell of the generic ID's is. It takes no request,
//! so the policy does not know of it, and it does not count against a class's `max`.

use std::io;
use std::sync::Arc;

use multitrans_operator_protocol::{ShellState, ShellStatus};
use multitrans_protocol::ErrorKind;
use rustc_hash::FxHashMap;

use super::Dispatcher;
use crate::launch_spec::LaunchSpec;
use crate::policy::{Pool, ShellId, Time, TpId, TpKind};
use crate::supervisor::{Role, Template};

struct Record {
    id: ShellId,
    spec: Arc<LaunchSpec>,
    ceiling: usize,
    template: Arc<Template>,
    created_at: Time,
    /// No further shell is to be forked from it. It ends once those that wait for it have been.
    is_retired: bool,
    is_killed: bool,
}

impl Record {
    fn start_deadline(&self) -> Option<Time> {
        (!self.is_killed && self.template.is_starting())
            .then(|| self.created_at + self.spec.profile.limits.start_timeout)
    }
}

#[derive(Default)]
pub struct Templates {
    running: Vec<Record>,
    /// The new versions that take over once their templates are ready.
    pub pending: FxHashMap<TpId, Arc<LaunchSpec>>,
    /// Why a TP's latest template has failed to start, until one succeeds.
    pub failures: FxHashMap<TpId, String>,
}

impl Templates {
    pub fn next_alarm(&self) -> Option<Time> {
        self.running.iter().filter_map(Record::start_deadline).min()
    }
}

impl Dispatcher {
    /// Whether `current` is to go on until the template of `next` is ready, which it may never be. The
    /// policy does the same for shells that users share.
    pub(super) fn can_serve_meanwhile(&self, current: &LaunchSpec, next: &LaunchSpec) -> bool {
        let is_ready = |it: &Record| {
            (it.spec.tp.id, it.spec.tp.version) == (current.tp.id, current.tp.version)
                && !it.is_retired
                && !it.template.is_starting()
        };
        next.profile.preload
            && next.tp.kind != TpKind::Shared
            && self.templates.running.iter().any(is_ready)
    }

    /// Retires the templates of older versions, and starts those of new ones, so that no first
    /// caller waits for the start-up.
    pub(super) fn renew_templates(&mut self, changed: &[Arc<LaunchSpec>]) {
        for record in &mut self.templates.running {
            let wanted =
                [&self.specs, &self.templates.pending].map(|specs| specs.get(&record.spec.tp.id));
            record.is_retired |= !wanted
                .into_iter()
                .flatten()
                .any(|it| it.tp.version == record.spec.tp.version);
        }
        (self.templates.failures).retain(|id, _| self.specs.contains_key(id));
        for spec in changed {
            self.templates.failures.remove(&spec.tp.id);
            if spec.profile.preload && self.stopping.is_none() {
                // The first shell tries again, and reports the error.
                let _ = self.template_for(spec, 0);
            }
        }
    }

    /// Returns the template for a new shell, which may have only just been started.
    pub(super) fn template_for(
        &mut self,
        spec: &Arc<LaunchSpec>,
        ceiling: usize,
    ) -> io::Result<Arc<Template>> {
        let fits = |it: &&mut Record| {
            !it.is_retired
                && (it.spec.tp.id, it.spec.tp.version, it.ceiling)
                    == (spec.tp.id, spec.tp.version, ceiling)
        };
        if let Some(record) = self.templates.running.iter_mut().find(fits) {
            // A recycled shell would gain nothing from a template whose state is as old as its own.
            record.is_retired = !record.template.is_starting()
                && (spec.profile.recycle.age)
                    .is_some_and(|age| record.created_at + age <= self.now);
            if !record.is_retired {
                return Ok(record.template.clone());
            }
        }
        let owner = spec.generic.clone().ok_or(io::ErrorKind::NotFound)?;
        let id = self.policy.class(spec.tp.id.class).new_shell_id();
        let pool = Pool {
            tp: spec.tp.id,
            owner: None,
            ceiling,
        };
        let (template, orders) = Template::new()?;
        self.launch(
            id,
            pool,
            spec.clone(),
            owner,
            0,
            (Role::Template, Some(orders)),
        )?;
        self.templates.running.push(Record {
            id,
            spec: spec.clone(),
            ceiling,
            template: template.clone(),
            created_at: self.now,
            is_retired: false,
            is_killed: false,
        });
        Ok(template)
    }

    pub(super) fn template_is_ready(&mut self, id: ShellId, pid: u32) {
        let Some(record) = self.templates.running.iter().find(|it| it.id == id) else {
            return;
        };
        record.template.set_ready(pid);
        let (tp, version) = (record.spec.tp.id, record.spec.tp.version);
        let pending = self.templates.pending.get(&tp).cloned();
        if record.is_retired || pending.as_ref().is_some_and(|it| it.tp.version != version) {
            return;
        }
        self.templates.failures.remove(&tp);
        if let Some(spec) = pending {
            self.templates.pending.remove(&tp);
            self.install(spec);
            self.renew_templates(&[]);
        }
    }

    /// The next shell's start brings a new one. `reason` is for the shells that were waiting.
    pub(super) fn template_exited(&mut self, id: ShellId, how: &str, reason: String) {
        let Some(record) = self
            .templates
            .running
            .extract_if(.., |it| it.id == id)
            .next()
        else {
            return;
        };
        let (tp, error) = (
            &record.spec.profile.name,
            ErrorKind::StartFailed.because(reason),
        );
        match (record.is_retired, record.template.is_starting()) {
            (true, _) => tracing::debug!(tp, "a template {how}"),
            (false, false) => tracing::warn!(tp, "a template {how}"),
            (false, true) => {
                tracing::warn!(tp, reason = ?error.detail(), "a template failed to start");
                (self.templates.failures).insert(record.spec.tp.id, error.to_string());
            }
        }
        record.template.set_ended(error);
    }

    /// Kills the templates that are no longer needed, or have taken too long to start.
    pub(super) fn end_templates(&mut self) {
        let is_last = self.stopping.is_some()
            && self.sessions.open.is_empty()
            && self.shells.len() == self.templates.running.len();
        for record in &mut self.templates.running {
            record.is_retired |= is_last;
            // The supervisor lets go of a template before it reports a shell's start or its end.
            let is_unused = record.is_retired && Arc::strong_count(&record.template) == 1;
            if (is_unused || record.start_deadline().is_some_and(|due| due <= self.now))
                && let Some(shell) = self.shells.get_mut(&record.id)
            {
                record.is_killed = true;
                shell.kill();
            }
        }
    }

    pub(super) fn describe_templates(&self) -> impl Iterator<Item = ShellStatus> {
        self.templates.running.iter().filter_map(|record| {
            let (shell, profile) = (self.shells.get(&record.id)?, &record.spec.profile);
            Some(ShellStatus {
                pid: shell.process.as_ref().map(|process| process.pid()),
                tp: profile.name.clone(),
                class: profile.class.clone(),
                schedule: record.spec.schedule(),
                owner: shell.owner.user.name.clone(),
                state: match (record.is_killed, record.template.is_starting()) {
                    (true, _) => ShellState::Ending,
                    (false, true) => ShellState::Preloading,
                    (false, false) => ShellState::Template,
                },
                outdated: record.is_retired
                    || (self.templates.pending.get(&record.spec.tp.id))
                        .is_some_and(|it| it.tp.version != record.spec.tp.version),
                pinned_to: None,
                age: self.now.saturating_sub(record.created_at),
                conversations: 0,
            })
        })
    }
}
