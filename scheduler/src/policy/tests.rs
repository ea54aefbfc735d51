//! The policy on a fake clock, against shells that are played by a small model.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use multitrans_profiles::{Class as Settings, Limits, Recycle};
use multitrans_protocol::ErrorKind;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const CLASS: ClassId = ClassId(0);
const KINDS: [Kind; 5] = [
    Kind::Shared,
    Kind::Shared,
    Kind::PerUser,
    Kind::OneShot,
    Kind::Launcher,
];
const START_TIME: Duration = Duration::from_millis(3);

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Debug, PartialEq)]
enum Fate {
    Ran { shell: ShellId, at: Time },
    Refused(ErrorKind),
    Withdrawn,
}

#[derive(Default)]
struct Process {
    /// When it finishes starting, or its conversation.
    busy_until: Option<Time>,
    running: Option<Uid>,
    identity: Option<Uid>,
    inbox: VecDeque<RequestId>,
    told_to_end: bool,
    broken: bool,
}

struct World {
    policy: Policy,
    now: Time,
    settings: Settings,
    recycle: Recycle,
    version: u64,
    programs_fail: bool,
    switch_time: Duration,
    switches: usize,
    processes: BTreeMap<ShellId, Process>,
    requests: Vec<(Request, Duration)>,
    fates: BTreeMap<RequestId, Fate>,
    starts: Vec<Time>,
}

impl World {
    fn new(settings: Settings, recycle: Recycle) -> Self {
        let mut world = Self {
            policy: Policy::default(),
            now: Duration::from_secs(1),
            settings,
            recycle,
            version: 0,
            programs_fail: false,
            switch_time: Duration::ZERO,
            switches: 0,
            processes: BTreeMap::new(),
            requests: Vec::new(),
            fates: BTreeMap::new(),
            starts: Vec::new(),
        };
        world.class().settings = world.settings.clone();
        world.reload();
        world
    }

    fn with_max(max: u32) -> Self {
        Self::new(
            Settings {
                max,
                ..Settings::default()
            },
            Recycle::default(),
        )
    }

    fn class(&mut self) -> &mut Class {
        self.policy.class(CLASS)
    }

    fn reload(&mut self) {
        self.version += 1;
        for (serial, kind) in (0..).zip(KINDS) {
            let id = TpId {
                class: CLASS,
                serial,
            };
            let tp = Tp {
                id,
                kind,
                version: self.version,
                limits: Limits::default(),
                recycle: self.recycle.clone(),
            };
            self.class().set_tp(tp);
        }
        self.settle();
    }

    fn call(&mut self, user: Uid, tp: usize, work: Duration) -> RequestId {
        let owner = (KINDS[tp] != Kind::Shared).then_some(user.into());
        let pool = Pool {
            tp: TpId {
                class: CLASS,
                serial: tp as u64,
            },
            owner,
        };
        let request = Request {
            id: self.requests.len() as u64,
            user,
            pool,
            min_version: 0,
            nested: false,
            arrived: self.now,
        };
        self.requests.push((request, work));
        self.class().arrive(request);
        self.settle();
        request.id
    }

    fn seal(&mut self, request: RequestId, fate: Fate) {
        let earlier = self.fates.insert(request, fate);
        assert_eq!(earlier, None, "request {request} ended twice");
    }

    fn crash(&mut self, id: ShellId, clean: bool) {
        let now = self.now;
        for request in self.processes.remove(&id).unwrap().inbox {
            self.class().recalled(id, request);
        }
        self.class().exited(id, clean, "it died", now);
    }

    fn carry_out(&mut self, action: Action) {
        match action {
            Action::Start { shell, .. } => {
                self.starts.push(self.now);
                self.processes.insert(
                    shell,
                    Process {
                        busy_until: Some(self.now + START_TIME),
                        broken: self.programs_fail,
                        ..Process::default()
                    },
                );
            }
            Action::Offer { shell, request } => self
                .processes
                .get_mut(&shell)
                .unwrap()
                .inbox
                .push_back(request),
            Action::Recall { shell, request } => {
                self.processes
                    .get_mut(&shell)
                    .unwrap()
                    .inbox
                    .retain(|&offered| offered != request);
                self.class().recalled(shell, request);
            }
            Action::Refuse { request, error } => self.seal(request, Fate::Refused(error.kind())),
            Action::End(shell) => self.processes.get_mut(&shell).unwrap().told_to_end = true,
            Action::Kill(shell) => self.crash(shell, false),
            Action::Allow { .. } | Action::Interrupt { .. } | Action::Measure(_) => {}
        }
    }

    /// Lets one shell take its next step. False if none can.
    fn step_a_shell(&mut self) -> bool {
        let now = self.now;
        let can_step = |process: &Process| {
            process
                .busy_until
                .map_or(process.told_to_end || !process.inbox.is_empty(), |until| {
                    until <= now
                })
        };
        let Some((&id, process)) = self
            .processes
            .iter_mut()
            .find(|(_, process)| can_step(process))
        else {
            return false;
        };
        if process.broken {
            self.crash(id, false);
        } else if process.busy_until.take().is_some() {
            process.running = None;
            self.class().freed(id, true, now);
        } else if let Some(request) = process.inbox.pop_front() {
            let (Request { user, pool, .. }, work) = self.requests[request as usize];
            let switches = pool.owner.is_none() && process.identity.replace(user) != Some(user);
            let delay = self.switch_time * u32::from(switches);
            (process.running, process.busy_until) = (Some(user), Some(now + delay + work));
            if switches {
                self.switches += 1;
                self.class().switched(pool.tp, delay);
            }
            assert_eq!(
                self.class().shell(id).unwrap().pool,
                pool,
                "a request reached another pool's shell"
            );
            self.seal(request, Fate::Ran { shell: id, at: now });
            self.class().started(id, request, user, now + delay);
        } else {
            self.crash(id, true);
        }
        true
    }

    fn settle(&mut self) {
        for _ in 0..10_000 {
            let mut actions = Vec::new();
            self.policy.advance(self.now, &mut actions);
            let acted = !actions.is_empty();
            actions
                .into_iter()
                .for_each(|action| self.carry_out(action));
            self.check_bounds();
            if !acted && !self.step_a_shell() {
                return;
            }
        }
        panic!("the policy never comes to rest");
    }

    fn check_bounds(&self) {
        assert!(self.processes.len() <= self.settings.max as usize);
        let class = &self.policy.classes()[0];
        for user in self
            .processes
            .values()
            .filter_map(|process| process.running)
        {
            assert!(
                self.processes
                    .values()
                    .filter(|process| process.running == Some(user))
                    .count()
                    <= class.running_cap()
            );
        }
        for shell in &class.shells {
            // A shell may have used up its leave, and the news of that be on its way.
            let started = shell.served.max(shell.leave.conversations);
            assert!(started + shell.offers.len() as u64 <= shell.quota);
        }
    }

    /// Jumps from deadline to deadline, so an alarm that is not set shows as a request left waiting.
    fn pass(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            let next = self
                .processes
                .values()
                .filter_map(|process| process.busy_until)
                .chain(self.policy.next_alarm())
                .min();
            self.now = next.map_or(end, |next| next.clamp(self.now, end));
            self.settle();
        }
    }

    /// Each user keeps four quick requests under way. Returns how many were made in all.
    fn keep_calling(&mut self, users: Uid, time: Duration) -> usize {
        let (end, mut latest) = (self.now + time, BTreeMap::new());
        while self.now < end {
            for caller in 0..4 * users {
                if latest
                    .get(&caller)
                    .is_none_or(|id| self.fates.contains_key(id))
                {
                    latest.insert(
                        caller,
                        self.call(caller % users, 0, Duration::from_micros(10)),
                    );
                }
            }
            self.pass(Duration::from_micros(20));
        }
        self.requests.len()
    }

    fn wait_of(&self, request: RequestId) -> Duration {
        match self.fates.get(&request) {
            Some(Fate::Ran { at, .. }) => *at - self.requests[request as usize].0.arrived,
            other => panic!("request {request} did not run: {other:?}"),
        }
    }
}

#[derive(Clone, Debug)]
enum Happening {
    Call {
        user: Uid,
        tp: usize,
        work: Duration,
    },
    Pass(Duration),
    Withdraw(usize),
    Crash(usize),
    Reload,
}

fn duration() -> impl Strategy<Value = Duration> {
    prop_oneof![1..40u64, 100..3000u64, 10_000..200_000u64].prop_map(Duration::from_micros)
}

fn happening() -> impl Strategy<Value = Happening> {
    prop_oneof![
        12 => (0..4u32, 0..KINDS.len(), duration()).prop_map(|(user, tp, work)| Happening::Call { user, tp, work }),
        6 => duration().prop_map(Happening::Pass),
        1 => any::<usize>().prop_map(Happening::Withdraw),
        1 => any::<usize>().prop_map(Happening::Crash),
        1 => Just(Happening::Reload),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 100, ..Default::default() })]

    #[test]
    fn bounds_hold_and_every_request_ends_exactly_once(
        (max, min, queue_limit) in (1..6u32, 0..3u32, 1..60u32),
        conversations in prop::option::of(1..5u64),
        happenings in prop::collection::vec(happening(), 1..120),
    ) {
        let queue_timeout = Duration::from_secs(3000);
        let settings = Settings { max, min: min.min(max), queue_limit, queue_timeout, ..Settings::default() };
        let mut world = World::new(settings, Recycle { conversations, ..Recycle::default() });
        let mut crashes = 0;
        for happening in happenings {
            match happening {
                Happening::Call { user, tp, work } => {
                    let before = world.class().queue.len();
                    world.call(user, tp, work);
                    prop_assert!(world.class().queue.len() <= before.max(queue_limit as usize));
                }
                Happening::Pass(time) => world.pass(time),
                Happening::Withdraw(index) => {
                    let request = (index % world.requests.len().max(1)) as u64;
                    if world.class().withdraw(request) {
                        world.seal(request, Fate::Withdrawn);
                    }
                }
                Happening::Crash(index) => {
                    if let Some(&id) = world.processes.keys().nth(index % max as usize) {
                        crashes += 1;
                        world.crash(id, false);
                    }
                }
                Happening::Reload => world.reload(),
            }
            world.settle();
        }
        world.pass(Duration::from_secs(8000));
        prop_assert_eq!(world.fates.len(), world.requests.len(), "a request starved");
        for fate in world.fates.values() {
            prop_assert!(matches!(fate, Fate::Ran { .. } | Fate::Withdrawn | Fate::Refused(ErrorKind::QueueFull)) || (crashes > 0 && *fate == Fate::Refused(ErrorKind::StartFailed)), "{:?}", fate);
        }
        prop_assert_eq!(world.processes.len(), world.settings.min as usize, "an idle class rests at its min");
        prop_assert_eq!(world.policy.next_alarm(), None, "an idle class sets no alarm");
        let version = world.version;
        prop_assert!(world.class().shells.iter().all(|shell| shell.tp.version == version));
    }

    #[test]
    fn a_flood_of_any_tp_delays_another_user_by_about_one_turn(
        max in 1..5u32,
        (flooded, wanted) in (0..KINDS.len(), 0..KINDS.len()),
        work in duration(),
        head_start in duration(),
    ) {
        let mut world = World::with_max(max);
        for _ in 0..200 {
            world.call(1, flooded, work);
        }
        world.pass(head_start);
        let request = world.call(2, wanted, work);
        world.pass(Duration::from_secs(50));
        let patience = world.settings.response_goal / 4;
        prop_assert!(world.wait_of(request) <= 2 * work + patience + 3 * START_TIME + ms(2), "{:?}", world.wait_of(request));
    }
}

#[test]
fn a_class_grows_only_once_its_goal_is_at_risk() {
    let mut world = World::with_max(4);
    let quick = [1, 2, 3].map(|user| world.call(user, 0, ms(5)));
    world.pass(ms(100));
    assert_eq!(
        (world.starts.len(), world.wait_of(quick[2])),
        (1, START_TIME + ms(10))
    );
    let slow = [1, 2, 3].map(|user| world.call(user, 0, ms(500)));
    world.pass(ms(100));
    assert_eq!(
        (world.starts.len(), world.wait_of(slow[2])),
        (3, ms(25) + START_TIME)
    );
}

#[test]
fn a_request_lined_up_behind_a_slow_one_moves_to_an_idle_shell() {
    let mut world = World::new(
        Settings {
            min: 3,
            max: 4,
            ..Settings::default()
        },
        Recycle::default(),
    );
    for _ in 0..100 {
        world.pass(ms(1));
        world.call(1, 0, Duration::from_micros(5));
    }
    world.pass(ms(1));
    let calls = [(1, ms(1000)), (2, Duration::from_micros(100)), (1, ms(1))]
        .map(|(user, work)| world.call(user, 0, work));
    assert!(
        world.class().queue.is_empty(),
        "the last is lined up behind the first"
    );
    world.pass(ms(10));
    assert_eq!(world.wait_of(calls[2]), ms(1));
}

#[test]
fn where_switches_are_slow_each_user_comes_to_have_a_shell() {
    let mut world = World::with_max(8);
    world.switch_time = Duration::from_micros(150);
    let before = (world.keep_calling(4, ms(80)), world.switches);
    let after = (world.keep_calling(4, ms(10)), world.switches);
    assert!(after.0 - before.0 > 1000, "{before:?}, {after:?}");
    assert!(after.1 - before.1 < 10, "{before:?}, {after:?}");
    assert_eq!(world.starts.len(), 4);
}

#[test]
fn where_switches_are_slow_users_who_share_a_shell_still_take_turns() {
    let mut world = World::with_max(1);
    world.switch_time = Duration::from_micros(150);
    let warm = world.keep_calling(4, ms(20));
    let all = world.keep_calling(4, ms(20));
    world.pass(ms(10));
    let waits = (warm..all).map(|request| world.wait_of(request as u64));
    assert!(waits.max().unwrap() < ms(2));
    assert!(world.switches * 3 < all, "{} of {all}", world.switches);
}

#[test]
fn a_pool_that_stops_finishing_requests_grows_without_waiting_for_a_slow_start() {
    let mut world = World::with_max(8);
    world.call(1, 0, ms(1));
    world.pass(ms(10));
    for work in [20, 20, 9000, 9000, 9000, 9000] {
        world.call(1, 0, ms(work));
    }
    world.pass(ms(26));
    let second = world.processes.values_mut().nth(1).unwrap();
    second.busy_until = Some(world.now + ms(5000));
    world.pass(ms(100));
    assert!(world.starts.len() >= 4, "{:?}", world.starts);
}

#[test]
fn a_failing_program_is_tried_ever_more_rarely_and_callers_hear_at_once() {
    let mut world = World::with_max(4);
    world.programs_fail = true;
    for _ in 0..600 {
        world.call(1, 0, ms(1));
        world.pass(ms(100));
    }
    assert!(
        world.starts.len() < 20,
        "{} starts in a minute",
        world.starts.len()
    );
    world.pass(ms(1100));
    assert!(
        world.fates.len() == 600
            && world
                .fates
                .values()
                .all(|fate| *fate == Fate::Refused(ErrorKind::StartFailed))
    );
    world.programs_fail = false;
    world.pass(ms(5000));
    let request = world.call(1, 0, ms(1));
    world.pass(ms(10));
    assert_eq!(world.wait_of(request), START_TIME);
}

#[test]
fn a_user_who_keeps_killing_shells_is_held_back_alone() {
    let mut world = World::with_max(1);
    let mut waits = Vec::new();
    for _ in 0..6 {
        let killer = world.call(1, 0, ms(60_000));
        while !world.fates.contains_key(&killer) {
            world.pass(ms(1));
        }
        let shell = *world.processes.keys().next().unwrap();
        world.crash(shell, false);
        let other = world.call(2, 0, ms(1));
        world.pass(ms(10));
        assert_eq!(world.wait_of(other), START_TIME);
        waits.push(world.wait_of(killer).as_millis());
    }
    assert_eq!(waits, [3, 0, 0, 240, 490, 990]);
}

#[test]
fn a_reload_replaces_shells_one_by_one_and_a_broken_one_leaves_them() {
    let mut world = World::new(
        Settings {
            min: 4,
            max: 8,
            ..Settings::default()
        },
        Recycle::default(),
    );
    world.pass(ms(100));
    world.reload();
    while world.class().is_rolling() {
        assert!(
            world
                .class()
                .shells
                .iter()
                .filter(|shell| shell.is_idle())
                .count()
                >= 4
        );
        assert!(
            world.processes.len() <= 6,
            "one more for each of the two TPs"
        );
        world.pass(ms(1));
    }
    let replaced: Vec<ShellId> = world.processes.keys().copied().collect();
    assert_eq!((world.starts.len(), replaced.len()), (8, 4));
    world.programs_fail = true;
    world.reload();
    world.pass(ms(10_000));
    let request = world.call(1, 0, ms(1));
    assert!(matches!(world.fates[&request], Fate::Ran { shell, .. } if replaced.contains(&shell)));
}

#[test]
fn follow_ons_stop_while_anyone_waits() {
    let mut world = World::with_max(1);
    world.call(1, 0, ms(50));
    world.pass(ms(10));
    assert_ne!(world.class().shells[0].leave.conversations, 0);
    world.call(2, 1, ms(1));
    assert_eq!(world.class().shells[0].leave.conversations, 0);
}

#[test]
fn a_user_who_keeps_costing_shells_their_lives_waits_and_nobody_else_does() {
    type Harm = fn(&mut World, ShellId);
    let before_a_start: Harm = |world, shell| {
        let now = world.now;
        world.class().exposed(shell, 1, now);
        world.crash(shell, false);
    };
    let by_cancelling: Harm = |world, _| {
        let (request, now) = (world.call(1, 0, ms(500)), world.now);
        assert!(
            world
                .class()
                .cancel(request, ErrorKind::Cancelled.into(), true, now)
        );
    };
    for harm in [before_a_start, by_cancelling] {
        let settings = Settings {
            min: 1,
            max: 1,
            ..Settings::default()
        };
        let mut world = World::new(settings, Recycle::default());
        for _ in 0..3 {
            world.pass(ms(10));
            let shell = *world.processes.keys().next().unwrap();
            harm(&mut world, shell);
            world.settle();
        }
        let requests = [1, 2].map(|user| world.call(user, 0, ms(1)));
        world.pass(ms(1000));
        let [culprit, bystander] = requests.map(|request| world.wait_of(request));
        assert!(
            culprit >= ms(200) && bystander <= ms(10),
            "{culprit:?}, {bystander:?}"
        );
    }
}

#[test]
fn a_user_cannot_fill_a_class_with_shells_that_claim_to_be_busy() {
    let mut world = World::with_max(3);
    for _ in 0..3 {
        world.call(1, 2, ms(1));
        world.pass(ms(100));
        for shell in Vec::from_iter(world.processes.keys().copied()) {
            let now = world.now;
            world.class().freed(shell, false, now);
        }
    }
    let request = world.call(2, 2, ms(1));
    world.pass(ms(100));
    assert_eq!(world.wait_of(request), START_TIME);
}
