//! The word that says whose move it is in a session.
//!
//! ```text
//!          begin            post           queue            take
//!   Idle ────────► Filling ──────► Posted ───────► Queued ───────► Taken
//!    ▲                               │ follow_on     │ refuse        │ end
//!    │                               └───────────────│──────────────►│
//!    └───────────────────────────────────────────────┴───────────────┘
//! ```
//!
//! Every move is one compare-and-swap, so a request is taken, refused or withdrawn exactly once,
//! whoever races. The caller can write anything here; that misleads others only about this session.

use std::sync::atomic::Ordering;

use crate::ErrorKind;
use crate::memory::Word;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Idle,
    /// The caller is writing the allocate's first records.
    Filling,
    Posted,
    Queued,
    Taken,
}

/// Whether the shell that served the last conversation stands by for the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standby {
    None,
    /// It is running, and will look here unless other work comes first.
    Awake,
    /// It sleeps on the session's socket.
    Asleep,
}

/// Changes each time the dispatcher queues a request, so that an older offer can't take it.
pub type Generation = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GateState {
    pub phase: Phase,
    pub standby: Standby,
    /// The dispatcher polls this word, and needs no doorbell.
    pub watched: bool,
    /// The caller waits to hear that the request was taken.
    pub wants_receipt: bool,
    /// The caller counts on the shell that it has woken to take the request at once, or pass it on.
    pub announced: bool,
    /// No further request is taken. One that was not taken can move to a new session.
    pub retired: bool,
    /// Why the conversation failed.
    pub fault: Option<ErrorKind>,
    pub generation: Generation,
}

impl GateState {
    #[inline]
    fn decode(word: u64) -> Self {
        let [phase, standby, flags, fault, ..] = word.to_le_bytes();
        let phases = [
            Phase::Idle,
            Phase::Filling,
            Phase::Posted,
            Phase::Queued,
            Phase::Taken,
        ];
        let standbys = [Standby::None, Standby::Awake, Standby::Asleep];
        let phase = phases.get(usize::from(phase));
        let fault = usize::from(fault).checked_sub(1);
        Self {
            phase: *phase.unwrap_or(&Phase::Taken),
            standby: *standbys.get(usize::from(standby)).unwrap_or(&Standby::None),
            watched: flags & 1 != 0,
            wants_receipt: flags & 2 != 0,
            announced: flags & 8 != 0,
            retired: flags & 4 != 0 || phase.is_none(),
            fault: fault.map(|index| *ErrorKind::ALL.get(index).unwrap_or(&ErrorKind::Protocol)),
            generation: (word >> 32) as u32,
        }
    }

    #[inline]
    fn encode(self) -> u64 {
        let flags = u8::from(self.watched)
            | u8::from(self.wants_receipt) << 1
            | u8::from(self.retired) << 2
            | u8::from(self.announced) << 3;
        let fault = self.fault.map_or(0, |kind| kind as u8 + 1);
        let low = u32::from_le_bytes([self.phase as u8, self.standby as u8, flags, fault]);
        u64::from(self.generation) << 32 | u64::from(low)
    }

    /// The caller has an allocate here that no shell has taken.
    pub fn is_untaken(self) -> bool {
        matches!(self.phase, Phase::Filling | Phase::Posted | Phase::Queued) && self.fault.is_none()
    }

    fn is_open_in(self, phase: Phase) -> bool {
        self.phase == phase && !self.retired
    }

    fn is_queued_as(self, generation: Generation) -> bool {
        self.is_open_in(Phase::Queued) && self.generation == generation
    }

    /// The shell that last served under `generation` still stands by.
    pub fn is_kept_for(self, generation: Generation) -> bool {
        self.generation == generation && self.standby != Standby::None && !self.retired
    }
}

#[derive(Clone, Copy)]
pub struct Gate<'a>(pub(crate) &'a Word);

impl Gate<'_> {
    #[inline]
    pub fn load(self) -> GateState {
        GateState::decode(self.0.load(Ordering::Acquire))
    }

    /// Returns the state before the change, or `None` if `change` declined.
    #[inline]
    fn update(self, change: impl Fn(GateState) -> Option<GateState>) -> Option<GateState> {
        // Honest parties make a handful of moves each; a caller that scribbles could go on for ever.
        const ATTEMPTS: usize = 64;
        let mut word = self.0.load(Ordering::Acquire);
        for _ in 0..ATTEMPTS {
            let before = GateState::decode(word);
            let after = change(before)?.encode();
            match self
                .0
                .compare_exchange(word, after, Ordering::AcqRel, Ordering::Acquire)
            {
                Ok(_) => return Some(before),
                Err(current) => word = current,
            }
        }
        None
    }

    /// Caller: claims the rings for a new conversation.
    pub fn begin(self) -> bool {
        self.update(|gate| {
            let filling = GateState {
                phase: Phase::Filling,
                fault: None,
                wants_receipt: false,
                announced: false,
                ..gate
            };
            gate.is_open_in(Phase::Idle).then_some(filling)
        })
        .is_some()
    }

    /// Caller: submits the allocate. The result says who needs telling.
    pub fn post(self) -> Option<GateState> {
        self.update(|gate| {
            gate.is_open_in(Phase::Filling).then_some(GateState {
                phase: Phase::Posted,
                ..gate
            })
        })
    }

    /// Caller: will wait no longer for a shell that stands by. False unless that shell is still
    /// being woken, and so the dispatcher can't be told in its place.
    pub fn announce(self) -> bool {
        self.update(|gate| {
            let is_waking = gate.phase == Phase::Posted && gate.standby == Standby::Asleep;
            is_waking.then_some(GateState {
                announced: true,
                ..gate
            })
        })
        .is_some()
    }

    /// Caller: asks for a ring when the request is taken. False if it has been already.
    pub fn ask_for_receipt(self) -> bool {
        self.update(|gate| {
            gate.is_untaken().then_some(GateState {
                wants_receipt: true,
                ..gate
            })
        })
        .is_some()
    }

    /// Caller: makes sure that the request never starts here. False if it has started.
    pub fn withdraw(self) -> bool {
        self.update(|gate| {
            gate.is_untaken().then_some(GateState {
                retired: true,
                ..gate
            })
        })
        .is_some()
    }

    /// Dispatcher: takes charge of a posted request, unless a sleeping shell is being woken for it.
    pub fn queue(self, generation: Generation) -> bool {
        self.update(|gate| {
            let queued = GateState {
                phase: Phase::Queued,
                standby: Standby::None,
                generation,
                ..gate
            };
            (gate.is_open_in(Phase::Posted) && gate.standby != Standby::Asleep).then_some(queued)
        })
        .is_some()
    }

    /// Dispatcher: voids the offer made under `old`. False if a shell was quicker.
    pub fn recall(self, old: Generation, generation: Generation) -> bool {
        self.update(|gate| {
            let untaken = gate.phase == Phase::Queued && gate.generation == old;
            untaken.then_some(GateState { generation, ..gate })
        })
        .is_some()
    }

    /// Dispatcher: ends a request that no shell has.
    pub fn refuse(self, generation: Generation, why: ErrorKind) -> bool {
        self.update(|gate| {
            gate.is_queued_as(generation).then_some(GateState {
                phase: Phase::Idle,
                fault: Some(why),
                ..gate
            })
        })
        .is_some()
    }

    /// Dispatcher: says whether it polls this word. Returns the state at that moment.
    pub fn watch(self, watched: bool) -> Option<GateState> {
        self.update(|gate| Some(GateState { watched, ..gate }))
    }

    /// Dispatcher: lets a running conversation end, and no other start.
    pub fn retire(self) -> Option<GateState> {
        self.update(|gate| {
            Some(GateState {
                retired: true,
                ..gate
            })
        })
    }

    /// Dispatcher: retires the session only if the caller is not using it.
    pub fn retire_if_idle(self) -> bool {
        self.update(|gate| {
            (gate.phase == Phase::Idle).then_some(GateState {
                retired: true,
                ..gate
            })
        })
        .is_some()
    }

    /// Anyone: retires the session, and fails a conversation that is under way in it.
    pub fn fail(self, why: ErrorKind) {
        self.update(|gate| {
            let fault = if gate.phase == Phase::Taken {
                gate.fault.or(Some(why))
            } else {
                gate.fault
            };
            Some(GateState {
                retired: true,
                fault,
                ..gate
            })
        });
    }

    /// Shell: takes the request that the dispatcher offered.
    pub fn take(self, generation: Generation) -> Option<GateState> {
        self.update(|gate| {
            gate.is_queued_as(generation).then_some(GateState {
                phase: Phase::Taken,
                ..gate
            })
        })
    }

    /// Shell: takes the next request of the session that it stands by for.
    pub fn follow_on(self, generation: Generation) -> Option<GateState> {
        self.update(|gate| {
            let taken = GateState {
                phase: Phase::Taken,
                standby: Standby::None,
                ..gate
            };
            (gate.phase == Phase::Posted && gate.is_kept_for(generation)).then_some(taken)
        })
    }

    /// Shell: hands the session back, after its last write to it.
    pub fn end(self, fault: Option<ErrorKind>, standby: Standby) {
        self.update(|gate| {
            let idle = GateState {
                phase: Phase::Idle,
                fault: gate.fault.or(fault),
                standby,
                ..gate
            };
            (gate.phase == Phase::Taken).then_some(idle)
        });
    }

    /// Shell, or the dispatcher for a dead one: changes how it stands by. Returns the state
    /// before; if that is `Posted`, the request is still this shell's to take or pass on.
    pub fn stand_by(self, generation: Generation, standby: Standby) -> Option<GateState> {
        self.update(|gate| {
            // The dispatcher may have been told of this request, and must be able to queue it.
            let stays_up = standby == Standby::Asleep && gate.phase == Phase::Posted;
            let standby = if stays_up { gate.standby } else { standby };
            gate.is_kept_for(generation)
                .then_some(GateState { standby, ..gate })
        })
    }
}
