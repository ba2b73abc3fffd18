//! The invariants, and the model that stateright explores.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use handfast_coordinator::protocol::{Decision, Outcome, look_up};
use parking_lot::Mutex;
use stateright::{Model, Property};

use crate::owner::Owning;
use crate::scenario::{Log, Scenario};
use crate::world::{Move, Told, World};

pub const ATOMIC: &str = "all branches commit or none does";
pub const ONE_DECISION: &str = "branches follow the first durable decision";
pub const TRUE_ANSWER: &str = "the caller is told the truth";
pub const TRUE_LOOK_UP: &str = "a look-up tells the truth";
pub const ROWS_FIRST: &str = "rows commit before messages";
pub const HANDS_OFF: &str = "a stranger's branches are left alone";
pub const FINISHES: &str = "the transaction finishes once faults stop";

/// Far more moves than a run without faults takes.
const LONGEST_CALM_RUN: usize = 200;

pub struct Protocol {
    pub scenario: Scenario,
    /// The hashes of the worlds that are known to finish.
    finishing: Mutex<HashSet<u64>>,
    hasher: RandomState,
}

impl Protocol {
    pub fn new(scenario: Scenario) -> Self {
        Self {
            scenario,
            finishing: Mutex::default(),
            hasher: RandomState::new(),
        }
    }

    fn is_true(&self, world: &World, claim: Decision) -> bool {
        let has_committed = world.servers.truth == Some(Decision::Commit);
        self.scenario.writers().next().is_none() || has_committed == (claim == Decision::Commit)
    }

    /// What a look-up says, and the world that it leaves, since it makes the row durable.
    fn look_up(&self, world: &World, is_alive: bool) -> (Outcome, Option<Decision>) {
        let mut servers = world.servers;
        servers.settle(&self.scenario, None);
        let facts = servers.facts(&self.scenario, is_alive);
        (look_up(facts, !servers.prepared.is_empty()), servers.truth)
    }

    /// Nothing is left to do, the outcome is whole, and the log keeps only what it should.
    fn is_at_rest(&self, world: &World) -> bool {
        let servers = &world.servers;
        let has_committed = servers.truth == Some(Decision::Commit);
        let is_whole = self
            .scenario
            .writers()
            .all(|branch| servers.committed.has(branch) == has_committed);
        let has_needless_row = servers.row.is_some_and(|stored| {
            stored.row.decision == Decision::Commit && servers.is_acknowledged && !stored.is_kept
        });
        let can_be_learned = world.told != Told::Unknown
            || matches!(
                self.look_up(world, false).0,
                Outcome::Committed | Outcome::RolledBack
            );
        world.owner == Owning::Gone
            && world.late.is_empty()
            && servers.prepared.is_empty()
            && is_whole
            && !has_needless_row
            && can_be_learned
    }

    /// Runs on without faults, always by the first move that changes anything.
    fn finishes(&self, world: &World) -> bool {
        // These wait for an operator.
        if world.servers.is_suspect || self.scenario.log == Log::Unaware {
            return true;
        }
        let (mut world, mut run, mut moves) = (world.clone(), Vec::new(), Vec::new());
        while run.len() < LONGEST_CALM_RUN {
            let hash = self.hasher.hash_one(&world);
            if self.is_at_rest(&world) || self.finishing.lock().contains(&hash) {
                self.finishing.lock().extend(run);
                return true;
            }
            run.push(hash);
            world.moves(&self.scenario, &mut moves);
            let mut calm = moves.drain(..).filter(|next| !next.is_fault());
            match calm.find_map(|next| world.after(&self.scenario, next)) {
                Some(next) => world = next,
                None => return false,
            }
        }
        false
    }
}

impl Model for Protocol {
    type State = World;
    type Action = Move;

    fn init_states(&self) -> Vec<World> {
        vec![World::new(&self.scenario)]
    }

    fn actions(&self, world: &World, moves: &mut Vec<Move>) {
        world.moves(&self.scenario, moves);
    }

    fn next_state(&self, world: &World, next: Move) -> Option<World> {
        world.after(&self.scenario, next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::<Self>::always(ATOMIC, |model, World { servers, .. }| {
                servers.committed.is_empty()
                    || !model
                        .scenario
                        .writers()
                        .any(|branch| servers.rolled_back.has(branch))
            }),
            Property::<Self>::always(ONE_DECISION, |model, world| {
                let servers = &world.servers;
                (servers.committed.is_empty() || model.is_true(world, Decision::Commit))
                    && (servers.rolled_back.is_empty() || model.is_true(world, Decision::Abort))
            }),
            Property::<Self>::always(TRUE_ANSWER, |model, world| match world.told {
                Told::Outcome(claim) => model.is_true(world, claim),
                Told::Nothing | Told::Unknown => true,
            }),
            Property::<Self>::always(TRUE_LOOK_UP, |model, world| {
                [false, true]
                    .into_iter()
                    .all(|is_alive| match model.look_up(world, is_alive) {
                        (Outcome::Committed, truth) => truth == Some(Decision::Commit),
                        (Outcome::RolledBack, truth) => truth == Some(Decision::Abort),
                        (Outcome::Pending | Outcome::NoRecord, _) => true,
                    })
            }),
            Property::<Self>::always(
                ROWS_FIRST,
                |Self { scenario, .. }, World { servers, .. }| {
                    let content = |branch: usize| scenario.branches[branch].content();
                    let latest = servers.committed.iter().map(content).max();
                    scenario.writers().all(|branch| {
                        Some(content(branch)) >= latest || servers.committed.has(branch)
                    })
                },
            ),
            Property::<Self>::always(HANDS_OFF, |Self { scenario, .. }, World { servers, .. }| {
                scenario.log != Log::Unaware
                    || servers.row.is_none() && servers.prepared == scenario.writers().collect()
            }),
            Property::always(FINISHES, Self::finishes),
        ]
    }
}
