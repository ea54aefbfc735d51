//! A class's waiting requests: users take turns, and so do each user's TPs.

use std::collections::VecDeque;

use super::{Pool, Request, RequestId, Uid};

/// One user's requests for one pool, oldest first. Never empty between calls.
pub type Lane = VecDeque<Request>;

#[derive(Debug)]
pub struct Waiter {
    pub user: Uid,
    pub lanes: VecDeque<Lane>,
}

impl Waiter {
    pub fn len(&self) -> usize {
        self.lanes.iter().map(Lane::len).sum()
    }
}

#[derive(Debug, Default)]
pub struct FairQueue {
    /// Whose turn is next comes first.
    waiters: VecDeque<Waiter>,
    len: usize,
    /// Emptied lanes, kept so that a busy class allocates nothing.
    spare: Vec<Lane>,
}

const SPARE_LANES: usize = 64;

impl FairQueue {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn waiters(&self) -> &VecDeque<Waiter> {
        &self.waiters
    }

    pub fn lanes(&self) -> impl Iterator<Item = &Lane> {
        self.waiters.iter().flat_map(|waiter| &waiter.lanes)
    }

    pub fn len_of(&self, user: Uid) -> usize {
        self.waiters
            .iter()
            .find(|waiter| waiter.user == user)
            .map_or(0, Waiter::len)
    }

    pub fn has_demand_for(&self, pool: Pool) -> bool {
        self.lanes().any(|lane| lane[0].pool == pool)
    }

    /// A request that comes back from a shell regains its place.
    pub fn push(&mut self, request: Request) {
        let waiter = self
            .waiters
            .iter()
            .position(|waiter| waiter.user == request.user)
            .unwrap_or_else(|| {
                self.waiters.push_back(Waiter {
                    user: request.user,
                    lanes: VecDeque::new(),
                });
                self.waiters.len() - 1
            });
        let lanes = &mut self.waiters[waiter].lanes;
        let alike = |lane: &Lane| (lane[0].pool, lane[0].nested) == (request.pool, request.nested);
        let lane = lanes.iter().position(alike).unwrap_or_else(|| {
            lanes.push_back(self.spare.pop().unwrap_or_default());
            lanes.len() - 1
        });
        let lane = &mut lanes[lane];
        lane.insert(
            lane.partition_point(|queued| queued.id < request.id),
            request,
        );
        self.len += 1;
    }

    /// Takes requests from the front of a lane for as long as `take` accepts them. If it accepted
    /// any, the lane and its user go to the back.
    pub fn serve(
        &mut self,
        waiter: usize,
        lane: usize,
        mut take: impl FnMut(&Request) -> bool,
    ) -> bool {
        let requests = &mut self.waiters[waiter].lanes[lane];
        let before = requests.len();
        while requests.pop_front_if(|request| take(request)).is_some() {}
        let served = before - requests.len();
        if served > 0 {
            self.len -= served;
            let mut waiter = self.waiters.remove(waiter).expect("indexed above");
            let lane = waiter.lanes.remove(lane).expect("indexed above");
            if !lane.is_empty() {
                waiter.lanes.push_back(lane);
            } else if self.spare.len() < SPARE_LANES {
                self.spare.push(lane);
            }
            if !waiter.lanes.is_empty() {
                self.waiters.push_back(waiter);
            }
        }
        served > 0
    }

    /// Lets `remove` take requests out of each lane, and costs nobody their turn.
    pub fn remove_with(&mut self, mut remove: impl FnMut(&mut Lane)) {
        self.waiters.retain_mut(|waiter| {
            waiter.lanes.retain_mut(|lane| {
                let before = lane.len();
                remove(lane);
                self.len -= before - lane.len();
                !lane.is_empty()
            });
            !waiter.lanes.is_empty()
        });
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Request> {
        let mut removed = None;
        self.remove_with(|lane| {
            if let Ok(index) = lane.binary_search_by_key(&id, |request| request.id) {
                removed = lane.remove(index);
            }
        });
        removed
    }

    /// The newest request of the user with the most, if they have more than `than`.
    pub fn newest_of_greediest(&self, than: usize) -> Option<RequestId> {
        let greediest = self
            .waiters
            .iter()
            .max_by_key(|waiter| waiter.len())
            .filter(|waiter| waiter.len() > than)?;
        greediest
            .lanes
            .iter()
            .filter_map(|lane| lane.back())
            .map(|request| request.id)
            .max()
    }
}
