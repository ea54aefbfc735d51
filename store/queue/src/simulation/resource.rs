//! A connection to a simulated resource.

use std::time::Duration;

use multitrans_queue_protocol::{BranchReceipt, Fate, Fault, FaultKind, ResourceSpec, XaCode, Xid};
use multitrans_resource_manager::{ResourceManager, Vote};

use super::actors::Simulation;
use super::world::{BranchState, Setback, WITHOUT_LOOK_UP, World, gtrid};

pub struct ModelResource {
    simulation: Simulation,
    pub resource: &'static str,
    writes: bool,
    own: Option<Xid>,
}

impl ModelResource {
    pub fn new(simulation: Simulation, resource: &'static str, writes: bool) -> Self {
        Self {
            simulation,
            resource,
            writes,
            own: None,
        }
    }

    /// The call may be lost on its way, or its answer on the way back.
    fn call<T>(
        &mut self,
        effect: impl FnOnce(&mut World) -> Result<T, FaultKind>,
    ) -> Result<T, Fault> {
        self.simulation.interleave();
        let mut world = self.simulation.world();
        let is_dead = (self.own.as_ref()).is_some_and(|xid| world.killed.contains(&gtrid(xid)));
        let mut result = if is_dead || world.chance(4) {
            Err(FaultKind::Unreachable)
        } else {
            effect(&mut world)
        };
        if world.chance(4) {
            result = Err(FaultKind::Unreachable);
        }
        drop(world);
        self.simulation.interleave();
        result.map_err(|kind| kind.because("simulated"))
    }

    /// A call that a standby refuses.
    fn write<T>(
        &mut self,
        effect: impl FnOnce(&mut World) -> Result<T, FaultKind>,
    ) -> Result<T, Fault> {
        let resource = Some(self.resource);
        self.call(|world| match world.standby == resource {
            true => Err(FaultKind::Unreachable),
            false => effect(world),
        })
    }

    fn end(&mut self, xid: &Xid, committed: bool, from_working: bool) -> Result<(), Fault> {
        let is_own = self.own.as_ref() == Some(xid);
        let may_lie = committed && self.resource == WITHOUT_LOOK_UP;
        self.write(|world| {
            let refuses = committed && from_working && world.chance(5);
            let is_heard = !(is_own && world.abandoned.contains(&gtrid(xid)));
            let (next, answer) = match world.branch_states.get(xid).copied() {
                None => return Ok(()),
                Some(BranchState::Working) if refuses => (
                    BranchState::Ended { committed: false },
                    Err(FaultKind::Refused),
                ),
                Some(BranchState::Working) if from_working => {
                    world.one_phase.insert(gtrid(xid));
                    (BranchState::Ended { committed }, Ok(()))
                }
                Some(BranchState::Prepared { lingering }) if is_own || !lingering => {
                    if may_lie && world.chance(15) {
                        (BranchState::Hidden, Ok(()))
                    } else if may_lie
                        && is_heard
                        && world.setback != Setback::StoreRestored
                        && world.chance(5)
                    {
                        // This answer is the only sign of the loss, so no later fault may destroy it.
                        world.faults_disabled = true;
                        world.harmed.insert(gtrid(xid));
                        (
                            BranchState::Ended { committed: false },
                            Err(FaultKind::Other),
                        )
                    } else {
                        (BranchState::Ended { committed }, Ok(()))
                    }
                }
                Some(BranchState::Heuristic { committed }) => {
                    let code = if committed {
                        XaCode::HEURCOM
                    } else {
                        XaCode::HEURRB
                    };
                    return Err(FaultKind::Heuristic(code));
                }
                _ => return Err(FaultKind::UnknownBranch),
            };
            world.branch_states.insert(xid.clone(), next);
            answer
        })
    }
}

impl ResourceManager for ModelResource {
    /// It lets a standby through, as a pooler between the two would.
    fn connect(&mut self, _: &ResourceSpec) -> Result<String, Fault> {
        self.call(|_| Ok("server".into()))
    }

    fn disconnect(&mut self) {
        let mut world = self.simulation.world();
        let own = self.own.take();
        if let Some(state @ BranchState::Working) =
            own.and_then(|xid| world.branch_states.get_mut(&xid))
        {
            *state = BranchState::Ended { committed: false };
        }
    }

    fn start(&mut self, xid: &Xid, _: Duration) -> Result<(), Fault> {
        self.own = Some(xid.clone());
        if self.writes {
            let earlier =
                (self.simulation.world().branch_states).insert(xid.clone(), BranchState::Working);
            assert_eq!(earlier, None, "an XID was reused");
        }
        Ok(())
    }

    fn prepare(&mut self, xid: &Xid) -> Result<Vote, Fault> {
        let has_look_up = self.resource != WITHOUT_LOOK_UP;
        self.write(|world| {
            let (is_slow, refuses) = (world.chance(5), world.chance(5));
            let (next, vote) = match world.branch_states.get(xid) {
                None => return Ok(Vote::ReadOnly),
                Some(BranchState::Working) if is_slow => {
                    (BranchState::PrepareInFlight, Err(FaultKind::Unreachable))
                }
                Some(BranchState::Working) if !refuses => {
                    let receipt = has_look_up.then_some(BranchReceipt {
                        transaction: world.receipts.len() as u64,
                        position: 0,
                        server: Default::default(),
                    });
                    world.receipts.push(xid.clone());
                    (
                        BranchState::Prepared { lingering: true },
                        Ok(Vote::Prepared { receipt }),
                    )
                }
                Some(_) => (
                    BranchState::Ended { committed: false },
                    Err(FaultKind::Refused),
                ),
            };
            world.branch_states.insert(xid.clone(), next);
            vote
        })
    }

    fn commit_one_phase(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.end(xid, true, true)
    }

    fn abort(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.end(xid, false, true)
    }

    fn commit(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.end(xid, true, false)
    }

    fn rollback(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.end(xid, false, false)
    }

    /// A standby lists nothing.
    fn recover(&mut self) -> Result<Vec<Xid>, Fault> {
        let resource = self.resource;
        self.call(|world| {
            let listed = world.branch_states.iter().filter(|(xid, state)| {
                xid.bqual() == resource.as_bytes()
                    && world.standby != Some(resource)
                    && matches!(
                        state,
                        BranchState::Prepared { .. } | BranchState::Heuristic { .. }
                    )
            });
            Ok(listed.map(|(xid, _)| xid.clone()).collect())
        })
    }

    fn forget(&mut self, xid: &Xid) -> Result<(), Fault> {
        self.write(|world| match world.branch_states[xid] {
            BranchState::Heuristic { committed } => {
                world
                    .branch_states
                    .insert(xid.clone(), BranchState::Ended { committed });
                Ok(())
            }
            _ => Err(FaultKind::UnknownBranch),
        })
    }

    fn fate(&mut self, receipt: &BranchReceipt) -> Result<Fate, Fault> {
        self.write(|world| {
            Ok(
                match world.branch_states[&world.receipts[receipt.transaction as usize]] {
                    BranchState::Ended { committed: true } => Fate::Committed(Default::default()),
                    BranchState::Prepared { .. } => Fate::Prepared,
                    _ => Fate::Undone,
                },
            )
        })
    }
}
