//! The state of everything, and the moves that lead on from it.
//!
//! Any move can come next, so every process can be frozen for any time at any point, and a lease
//! can lapse whenever it is read. There is no limit on the number of faults.

use handfast_coordinator::participant::Finish;
use handfast_coordinator::protocol::{
    Decision, is_confirmed_by_answer, is_confirmed_by_scan, next_wave,
};

use crate::owner::Owning;
use crate::recoverer::Recoverer;
use crate::scenario::{Flaw, Log, Scenario, Set};
use crate::servers::{Request, Servers};

/// What the owner's caller has heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Told {
    Nothing,
    Unknown,
    Outcome(Decision),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct World {
    pub servers: Servers,
    /// Requests whose senders have given up on them. Each may arrive at any time, or never. One
    /// that arrives at once is a request whose reply was lost.
    pub late: Vec<Request>,
    pub owner: Owning,
    pub told: Told,
    /// Sorted, since they are interchangeable.
    pub recoverers: Vec<Recoverer>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Actor {
    Owner,
    Recoverer(usize),
}

/// What a process does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Deed {
    /// The request is carried out and answered.
    Send(Request),
    /// The request gets no answer, and becomes late.
    Abandon(Request),
    /// The request is known to have had no effect.
    Refused(Request),
    AskReadOnly(usize),
    Scan(usize),
    /// A scan that began before the commit row was read, and so missed the branch.
    StaleScan(usize),
    /// A scan of another server that has taken the resource's name.
    MisdirectedScan(usize),
    ReadLog {
        is_alive: bool,
    },
    Touch,
    NoteProgress,
    NoteAbortCertain,
    TellUnknown,
    Acknowledge,
    Crash,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Move {
    By(Actor, Deed),
    Arrive(Request),
    Replicate,
    Forget,
    FailOver,
    Restore,
}

impl Move {
    pub fn is_fault(self) -> bool {
        use Deed::*;
        matches!(
            self,
            Self::FailOver
                | Self::Restore
                | Self::By(
                    _,
                    Abandon(_)
                        | Refused(_)
                        | StaleScan(_)
                        | MisdirectedScan(_)
                        | TellUnknown
                        | Crash
                )
        )
    }
}

/// Committing the branches that a commit row names, as owners and recoverers both do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Waves {
    pub names: Set,
    pub confirmed: Set,
}

impl Waves {
    pub fn is_done(self) -> bool {
        self.names.iter().all(|branch| self.confirmed.has(branch))
    }

    pub fn deeds(self, scenario: &Scenario, offer: &mut impl FnMut(Deed)) {
        let names: Vec<_> = self.names.iter().collect();
        let state = |&branch: &usize| {
            (
                scenario.branches[branch].content(),
                self.confirmed.has(branch),
            )
        };
        for position in next_wave(&names.iter().map(state).collect::<Vec<_>>()) {
            let branch = names[position];
            offer(Deed::Send(Request::Commit(branch)));
            offer(Deed::Abandon(Request::Commit(branch)));
            offer(Deed::Scan(branch));
            offer(Deed::StaleScan(branch));
            offer(Deed::MisdirectedScan(branch));
        }
    }

    pub fn after(
        mut self,
        scenario: &Scenario,
        world: &mut World,
        actor: Actor,
        deed: Deed,
    ) -> Self {
        let (branch, is_confirmed) = match deed {
            Deed::Send(Request::Commit(branch)) => {
                let answer = world.finish(scenario, actor, branch, Decision::Commit);
                let is_trusting = scenario.has(Flaw::UnknownXidMeansCommitted);
                (branch, is_confirmed_by_answer(answer, false) || is_trusting)
            }
            Deed::Scan(branch) => {
                let is_listed = world.servers.prepared.has(branch);
                (branch, is_confirmed_by_scan(true, true, is_listed))
            }
            Deed::StaleScan(branch) => (branch, is_confirmed_by_scan(false, true, false)),
            Deed::MisdirectedScan(branch) => (branch, is_confirmed_by_scan(true, false, false)),
            _ => return self,
        };
        if is_confirmed {
            self.confirmed = self.confirmed.with(branch);
        }
        self
    }
}

impl World {
    pub fn new(scenario: &Scenario) -> Self {
        let mut world = Self {
            servers: Servers::default(),
            late: Vec::new(),
            owner: Owning::Gone,
            told: Told::Nothing,
            recoverers: vec![Recoverer::IDLE; scenario.recoverers],
        };
        match scenario.log {
            Log::Unaware => world.servers.prepared = scenario.writers().collect(),
            _ => world.owner = Owning::begin(scenario, &mut world),
        }
        world
    }

    pub fn finish(
        &mut self,
        scenario: &Scenario,
        actor: Actor,
        branch: usize,
        decision: Decision,
    ) -> Finish {
        let is_attached = scenario.branches[branch].stays_attached && self.owner.has_connections();
        if is_attached && actor != Actor::Owner {
            return Finish::UnknownXid;
        }
        self.servers.finish(branch, decision)
    }

    pub fn moves(&self, scenario: &Scenario, moves: &mut Vec<Move>) {
        moves.extend(self.late.iter().copied().map(Move::Arrive));
        self.owner.deeds(scenario, self, &mut |deed| {
            moves.push(Move::By(Actor::Owner, deed))
        });
        // The busiest come first, so that taking the first move sees a job through.
        for (index, recoverer) in self.recoverers.iter().enumerate().rev() {
            if self.recoverers.get(index + 1) != Some(recoverer) {
                let actor = Actor::Recoverer(index);
                recoverer.deeds(scenario, self, &mut |deed| {
                    moves.push(Move::By(actor, deed))
                });
            }
        }
        if let Some(stored) = self.servers.row {
            if !stored.is_replicated {
                moves.extend([Move::Replicate, Move::FailOver]);
            }
            moves.push(Move::Forget);
            if scenario.log == Log::Restored {
                moves.push(Move::Restore);
            }
        }
    }

    /// The world after a move, unless the move changes nothing.
    pub fn after(&self, scenario: &Scenario, next: Move) -> Option<Self> {
        let mut world = self.clone();
        match next {
            Move::By(actor, deed) => {
                if let Deed::Abandon(request) = deed
                    && let Err(place) = world.late.binary_search(&request)
                {
                    world.late.insert(place, request);
                }
                match actor {
                    Actor::Owner => world.owner = self.owner.after(scenario, &mut world, deed),
                    Actor::Recoverer(index) => {
                        world.recoverers[index] =
                            self.recoverers[index].after(scenario, &mut world, actor, deed);
                        world.recoverers.sort_unstable();
                    }
                }
            }
            Move::Arrive(request) => {
                world.late.retain(|&late| late != request);
                world.servers.apply(scenario, request);
            }
            Move::Replicate => world.servers.replicate(),
            Move::Forget => world.servers.forget(scenario),
            Move::FailOver => world.servers.fail_over(),
            Move::Restore => world.servers.restore(scenario),
        }
        let servers = world.servers;
        // These can have no effect any more, and would only multiply the states.
        world.late.retain(|request| {
            !matches!(*request, Request::Commit(branch) | Request::Rollback(branch) if servers.is_finished(branch))
        });
        (world != *self).then_some(world)
    }
}
