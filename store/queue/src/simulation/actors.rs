//! The TPs and the passes of recovery, which run nested in one another's calls.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use multitrans_protocol::{Error, ErrorKind};
use multitrans_queue_protocol::{
    Fault, FaultKind, PreparedBranch, ResourceKind, ResourceSpec, Xid,
};
use multitrans_resource_manager::commit::{self, Branch};
use multitrans_resource_manager::{ResourceManager, answer_recovery_call};

use super::resource::ModelResource;
use super::world::{RESOURCES, World, gtrid};
use crate::coordinator::{Finding, Part, Resolution};
use crate::recovery::{self, Log};

#[derive(Clone)]
pub struct Simulation(Arc<Mutex<World>>);

fn spec(name: &str) -> ResourceSpec {
    ResourceSpec {
        name: name.into(),
        kind: ResourceKind::Postgresql,
        connection: String::new(),
        format_id: 1,
        caller_role: false,
        connect_attempts: 1,
        connect_interval: Duration::ZERO,
    }
}

impl Simulation {
    pub fn new(world: World) -> Self {
        Self(Arc::new(Mutex::new(world)))
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }

    pub fn interleave(&self) {
        let mut world = self.world();
        if world.chance(14) {
            world.inject_fault();
        }
        if world.depth < 2 && world.chance(6) {
            world.depth += 1;
            drop(world);
            self.run_random_actor();
            self.world().depth -= 1;
        }
    }

    pub fn run_random_actor(&self) {
        let resource = self.world().random.usize(..2 * RESOURCES.len());
        match RESOURCES.get(resource) {
            Some(resource) => drop(self.recover(resource)),
            None => self.transact(),
        }
    }

    pub fn recover(&self, resource: &'static str) -> Result<(), Fault> {
        let mut session = ModelResource::new(self.clone(), resource, false);
        recovery::pass(
            resource,
            |recovery_call| answer_recovery_call(&recovery_call, &spec(resource), &mut session),
            &mut ModelLog(self, resource),
        )
    }

    fn transact(&self) {
        let mut world = self.world();
        let (name, queue_has_work) = (world.coordinator.begin(0, None), world.random.bool());
        world.running.push(name.clone());
        (world.with_queue_work).extend(queue_has_work.then(|| name.clone()));
        let mut sessions: Vec<ModelResource> = RESOURCES[world.random.usize(..=RESOURCES.len())..]
            .iter()
            .map(|resource| ModelResource::new(self.clone(), resource, world.random.u32(..4) > 0))
            .collect();
        sessions.truncate(world.random.usize(1..=4));
        let backs_out = world.chance(10);
        drop(world);
        let mut branches = Vec::new();
        for session in &mut sessions {
            let xid = spec(session.resource).branch_of(&name).unwrap();
            session.start(&xid, Duration::ZERO).unwrap();
            branches.push(Branch {
                resource: session.resource,
                server: "server",
                xid,
                manager: session,
            });
        }
        let report = match backs_out {
            true => commit::back_out(&mut branches, ErrorKind::RolledBack.because("")),
            false => commit::commit(&mut branches, queue_has_work, |prepared| {
                self.decide(&name, prepared)
            }),
        };
        self.interleave();
        let mut world = self.world();
        world.running.pop();
        if !world.abandoned.contains(&name) {
            let writes = world.coordinator.finish(&name, &report);
            world.write(writes);
        }
        if !world.killed.contains(&name) {
            world
                .told
                .insert(name, report.error.map(|error| error.kind()));
        }
    }

    fn decide(&self, name: &str, branches: Vec<PreparedBranch>) -> Result<(), Error> {
        self.interleave();
        let mut world = self.world();
        let writes = world.coordinator.decide(name, branches, 0);
        let writes = writes.ok_or(ErrorKind::RolledBack.because("too late"))?;
        // After a failed sync the record is on disk or not, and the store is opened anew.
        let sync_fails = world.chance(8);
        if !sync_fails || world.random.bool() {
            world.consumed.insert(name.into());
            world.write(writes);
        }
        if sync_fails {
            world.restart_scheduler();
        }
        let answer_is_lost = sync_fails || world.chance(5);
        drop(world);
        self.interleave();
        match answer_is_lost {
            true => Err(ErrorKind::OutcomeUnknown.because("")),
            false => Ok(()),
        }
    }
}

struct ModelLog<'a>(&'a Simulation, &'static str);

impl ModelLog<'_> {
    fn call<T>(&self, call: impl FnOnce(&mut World) -> T) -> Result<T, Fault> {
        self.0.interleave();
        let mut world = self.0.world();
        match world.chance(3) {
            true => Err(FaultKind::Other.because("the store failed")),
            false => Ok(call(&mut world)),
        }
    }
}

impl Log for ModelLog<'_> {
    fn expected(&mut self) -> Result<[Vec<Part>; 2], Fault> {
        self.call(|world| world.coordinator.expected(self.1))
    }

    fn resolutions(&mut self, listed: &[Xid]) -> Result<Vec<Resolution>, Fault> {
        self.call(|world| {
            let resolutions = world.coordinator.resolutions(listed);
            let unknown =
                (listed.iter().zip(&resolutions)).filter(|(_, it)| **it == Resolution::AskOperator);
            world.unknown.extend(unknown.map(|(xid, _)| gtrid(xid)));
            resolutions
        })
    }

    fn record(&mut self, finding: Finding) -> Result<(), Fault> {
        self.call(|world| {
            let (damage, writes) = world.coordinator.record(self.1, finding, 0);
            (world.damaged).extend(damage.into_iter().flat_map(|damage| damage.transactions));
            world.write(writes);
        })
    }
}
