//! The model check. The decisions are the product's own, from `handfast_coordinator::protocol`;
//! the servers, the network and the code that calls them are modelled here.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod owner;
mod properties;
mod recoverer;
mod scenario;
mod servers;
mod world;

use std::collections::BTreeSet;

use handfast_coordinator::participant::Content::{Both, Messages, Rows};
use handfast_coordinator::protocol::Decision;
use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use stateright::{Checker, HasDiscoveries, Model};

use properties::{ATOMIC, FINISHES, ONE_DECISION, Protocol, ROWS_FIRST, TRUE_ANSWER, TRUE_LOOK_UP};
use scenario::{Branch, Flaw, Log, Scenario};
use world::World;

fn rows() -> Branch {
    Branch::of(Rows)
}

fn messages() -> Branch {
    Branch::of(Messages)
}

fn two_phase() -> Scenario {
    Scenario::of(&[rows().attached(), messages()])
}

fn last_resource() -> Scenario {
    Scenario::of(&[rows().in_log(), messages()])
}

fn restored() -> Scenario {
    Scenario {
        log: Log::Restored,
        ..two_phase()
    }
}

/// Visits every reachable state.
fn holds(scenario: Scenario) {
    let checker = Protocol::new(scenario)
        .checker()
        .finish_when(HasDiscoveries::AnyFailures);
    let checker = checker.spawn_bfs().join();
    println!("{} states", checker.unique_state_count());
    if let Some((property, path)) = checker.discoveries().into_iter().next() {
        let end = path.last_state().clone();
        panic!("broken: {property}\n{:#?}\n{end:?}", path.into_actions());
    }
}

fn breaks(property: &'static str, flaw: Flaw, scenario: Scenario) {
    let checker = Protocol::new(Scenario {
        flaw: Some(flaw),
        ..scenario
    })
    .checker();
    let checker = checker.finish_when(HasDiscoveries::AnyOf(BTreeSet::from([property])));
    let path = checker.spawn_bfs().join().assert_any_discovery(property);
    println!("{flaw:?} breaks \"{property}\": {:?}", path.into_actions());
}

#[test]
fn one_phase_holds() {
    holds(Scenario::of(&[Branch::of(Both).in_log()]));
    holds(Scenario::of(&[rows().in_log(), rows().read_only()]));
    holds(Scenario::of(&[
        rows().unable_to_prepare(),
        rows().read_only(),
    ]));
}

#[test]
fn two_phase_holds_with_two_branches() {
    holds(two_phase());
    holds(Scenario::of(&[rows(), rows()]));
    holds(Scenario::of(&[rows(), messages().in_log()]));
    holds(Scenario::of(&[rows().read_only(), rows().read_only()]));
}

#[test]
fn two_phase_holds_with_three_branches() {
    holds(Scenario::of(&[
        rows().attached(),
        Branch::of(Both),
        messages(),
    ]));
    holds(Scenario::of(&[rows(), rows().read_only(), messages()]));
}

#[test]
fn last_resource_holds_with_two_branches() {
    holds(last_resource());
    holds(Scenario::of(&[
        rows().in_log().unable_to_prepare(),
        messages(),
    ]));
}

#[test]
fn last_resource_holds_with_three_branches() {
    holds(Scenario::of(&[
        rows().in_log(),
        rows().attached(),
        messages(),
    ]));
    holds(Scenario::of(&[
        Branch::of(Both).in_log(),
        messages(),
        messages(),
    ]));
}

#[test]
fn a_restored_log_aborts_nothing() {
    holds(restored());
}

#[test]
fn a_strangers_branches_are_left_alone() {
    holds(Scenario {
        log: Log::Unaware,
        ..two_phase()
    });
}

#[test]
fn abort_rows_must_stay() {
    breaks(ATOMIC, Flaw::AbortRowsAreForgotten, last_resource());
}

#[test]
fn recovery_must_follow_the_row() {
    breaks(ROWS_FIRST, Flaw::RecoveryFollowsTheScan, two_phase());
}

#[test]
fn forgetting_must_wait_for_the_owner_and_the_branches() {
    breaks(
        TRUE_ANSWER,
        Flaw::ForgettingIgnoresTheOwner,
        last_resource(),
    );
    breaks(
        ATOMIC,
        Flaw::OwnerAcknowledgesBeforeBranchesFinish,
        two_phase(),
    );
}

#[test]
fn a_slow_recoverers_abort_row_must_be_uncertain() {
    breaks(TRUE_LOOK_UP, Flaw::EveryAbortRowIsCertain, two_phase());
}

#[test]
fn a_lost_reply_must_be_settled() {
    breaks(TRUE_ANSWER, Flaw::LostReplyMeansRefused, two_phase());
}

#[test]
fn the_last_resource_must_insert_and_everyone_else_upsert() {
    breaks(ATOMIC, Flaw::LastResourceIgnoresConflict, last_resource());
    breaks(ATOMIC, Flaw::SettlingOnlySelects, two_phase());
}

#[test]
fn recovery_must_commit_on_a_durable_commit_row_only() {
    breaks(ONE_DECISION, Flaw::TouchTakesAnyRow, two_phase());
}

#[test]
fn an_unknown_xid_must_not_count_as_committed() {
    breaks(ROWS_FIRST, Flaw::UnknownXidMeansCommitted, two_phase());
}

#[test]
fn sweeps_must_never_stop() {
    breaks(FINISHES, Flaw::SweepsStopAtAcknowledgement, two_phase());
}

#[test]
fn a_restore_must_be_noticed() {
    breaks(ATOMIC, Flaw::RestoreGoesUnnoticed, restored());
}

fn random_scenario(random: &mut impl RngExt) -> Scenario {
    let branches = (0..random.random_range(4..=6)).map(|_| {
        let mut branch = Branch::of(*[Rows, Both, Messages].choose(random).unwrap());
        branch.candidate.is_in_log = random.random_bool(0.2);
        branch.writes = random.random_bool(0.85);
        branch.stays_attached = random.random_bool(0.3);
        branch
    });
    let branches: Vec<_> = branches.collect();
    Scenario {
        recoverers: 4,
        ..Scenario::of(&branches)
    }
}

/// Returns the decision that the walk came to.
fn walk(seed: u64) -> Option<Decision> {
    let mut random = Xoshiro256PlusPlus::seed_from_u64(seed);
    let model = Protocol::new(random_scenario(&mut random));
    let (mut world, properties, mut path) =
        (World::new(&model.scenario), model.properties(), Vec::new());
    for _ in 0..150 {
        let mut moves = Vec::new();
        model.actions(&world, &mut moves);
        // With faults as likely as other moves, hardly any walk would reach a commit.
        let next = *moves
            .choose_weighted(&mut random, |next| if next.is_fault() { 1 } else { 15 })
            .unwrap();
        let Some(after) = model.next_state(&world, next) else {
            continue;
        };
        world = after;
        path.push(next);
        for property in &properties {
            assert!(
                (property.condition)(&model, &world),
                "seed {seed} breaks \"{}\": {:?} {path:?}",
                property.name,
                model.scenario
            );
        }
    }
    world.servers.truth
}

#[test]
fn random_walks_hold_with_up_to_six_branches_and_four_recoverers() {
    let ends: Vec<_> = (0..5000).map(walk).collect();
    for decision in [Decision::Commit, Decision::Abort] {
        let count = ends.iter().filter(|end| **end == Some(decision)).count();
        assert!(count > 250, "only {count} walks came to {decision:?}");
    }
}
