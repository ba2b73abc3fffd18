//! The owner: it performs what the product's [`Owner`] says, as `completion` does.

use std::sync::Arc;

use handfast_coordinator::protocol::{Ballot, BranchState, Decision, Owner, Report, Step};

use crate::scenario::{Flaw, Scenario, Set};
use crate::servers::Request;
use crate::world::{Actor, Deed, Told, Waves, World};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Owning {
    Deciding(Arc<Owner>, Ballots),
    /// With whether it still has the branches' own connections.
    Committing(Waves, bool),
    RollingBack(Set),
    /// Done, with the acknowledgement yet to be written.
    Closed,
    Gone,
}

/// The answers so far to a survey or a prepare. They come in any order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Ballots([Option<Ballot>; 8]);

fn in_states(owner: &Owner, wanted: &[BranchState]) -> Set {
    let states = owner.states();
    (0..states.len())
        .filter(|&branch| wanted.contains(&states[branch]))
        .collect()
}

impl Owning {
    pub fn begin(scenario: &Scenario, world: &mut World) -> Self {
        let candidates = scenario.branches.iter().map(|branch| branch.candidate);
        Self::at_step(scenario, world, Owner::new(candidates.collect()))
    }

    pub fn has_connections(&self) -> bool {
        matches!(self, Self::Deciding(..) | Self::Committing(_, true))
    }

    pub fn deeds(&self, scenario: &Scenario, world: &World, offer: &mut impl FnMut(Deed)) {
        match self {
            Self::Deciding(owner, ballots) => Self::decide(owner, ballots, world, offer),
            Self::Committing(waves, _) => waves.deeds(scenario, offer),
            Self::RollingBack(left) => {
                for request in left.iter().map(Request::Rollback) {
                    offer(Deed::Send(request));
                    offer(Deed::Abandon(request));
                }
            }
            Self::Closed => offer(Deed::Acknowledge),
            Self::Gone => return,
        }
        offer(Deed::Crash);
    }

    fn decide(owner: &Owner, ballots: &Ballots, world: &World, offer: &mut impl FnMut(Deed)) {
        let names = in_states(owner, &[BranchState::Prepared]);
        let is_silent = |branch: &&usize| ballots.0[**branch].is_none();
        let request = match owner.step() {
            Step::Survey(asked) => {
                for &branch in asked.iter().filter(is_silent) {
                    offer(Deed::AskReadOnly(branch));
                    offer(Deed::Refused(Request::Prepare(branch)));
                }
                return;
            }
            Step::Prepare(asked) => {
                for &branch in asked.iter().filter(is_silent) {
                    offer(Deed::Send(Request::Prepare(branch)));
                    offer(Deed::Abandon(Request::Prepare(branch)));
                    offer(Deed::Refused(Request::Prepare(branch)));
                }
                return;
            }
            Step::CommitOnePhase(branch) => Request::CommitOnePhase(*branch),
            Step::CommitWithDecision(branch) => Request::CommitWithDecision(*branch, names),
            Step::WriteCommit | Step::Settle(Decision::Commit) => Request::ProposeCommit(names),
            Step::Settle(Decision::Abort) => Request::ProposeAbort,
            Step::Finish(_) | Step::GiveUp => unreachable!("the owner has stopped deciding"),
        };
        offer(Deed::Send(request));
        offer(Deed::Abandon(request));
        offer(Deed::Refused(request));
        if matches!(owner.step(), Step::Settle(_)) && world.told == Told::Nothing {
            offer(Deed::TellUnknown);
        }
    }

    pub fn after(&self, scenario: &Scenario, world: &mut World, deed: Deed) -> Self {
        match (self, deed) {
            (_, Deed::Crash) => Self::Gone,
            (_, Deed::Acknowledge) => {
                world.servers.is_acknowledged = true;
                Self::Gone
            }
            (_, Deed::TellUnknown) => {
                world.told = Told::Unknown;
                self.clone()
            }
            (Self::Deciding(owner, ballots), _) => {
                let report = match owner.step() {
                    Step::Survey(asked) | Step::Prepare(asked) => {
                        let ballots = ballots.after(scenario, world, deed);
                        match asked.iter().map(|&branch| ballots.0[branch]).collect() {
                            Some(all) => Report::Votes(all),
                            None => return Self::Deciding(owner.clone(), ballots),
                        }
                    }
                    _ => report_decision(scenario, world, deed),
                };
                let mut owner = Owner::clone(owner);
                owner.advance(report);
                Self::at_step(scenario, world, owner)
            }
            (&Self::Committing(waves, has_connections), _) => {
                let next = waves.after(scenario, world, Actor::Owner, deed);
                let went_well = next != waves && matches!(deed, Deed::Send(_));
                Self::committing(next, has_connections && went_well)
            }
            (Self::RollingBack(left), Deed::Send(Request::Rollback(branch))) => {
                world.servers.finish(branch, Decision::Abort);
                Self::rolling_back(left.without(branch))
            }
            (Self::RollingBack(left), Deed::Abandon(Request::Rollback(branch))) => {
                Self::rolling_back(left.without(branch))
            }
            _ => unreachable!("{deed:?} was not offered"),
        }
    }

    fn at_step(scenario: &Scenario, world: &mut World, owner: Owner) -> Self {
        let decision = match owner.step() {
            Step::Finish(decision) => *decision,
            Step::GiveUp => return Self::Closed,
            _ => return Self::Deciding(Arc::new(owner), Ballots::default()),
        };
        // The product answers later than this, which can only be safer.
        if world.told == Told::Nothing {
            world.told = Told::Outcome(decision);
        }
        world.servers.is_acknowledged |= scenario.has(Flaw::OwnerAcknowledgesBeforeBranchesFinish);
        match decision {
            Decision::Commit => {
                let names = in_states(&owner, &[BranchState::Prepared]);
                Self::committing(
                    Waves {
                        names,
                        confirmed: Set::default(),
                    },
                    true,
                )
            }
            Decision::Abort => Self::rolling_back(in_states(
                &owner,
                &[BranchState::Prepared, BranchState::Doubtful],
            )),
        }
    }

    fn committing(waves: Waves, has_connections: bool) -> Self {
        if waves.is_done() {
            Self::Closed
        } else {
            Self::Committing(waves, has_connections)
        }
    }

    fn rolling_back(left: Set) -> Self {
        if left.is_empty() {
            Self::Closed
        } else {
            Self::RollingBack(left)
        }
    }
}

impl Ballots {
    fn after(mut self, scenario: &Scenario, world: &mut World, deed: Deed) -> Self {
        let (branch, ballot) = match deed {
            Deed::AskReadOnly(branch) | Deed::Send(Request::Prepare(branch))
                if !scenario.branches[branch].writes =>
            {
                (branch, Ballot::ReadOnly)
            }
            Deed::AskReadOnly(branch) => (branch, Ballot::Yes),
            Deed::Send(Request::Prepare(branch))
                if scenario.branches[branch].candidate.work.can_prepare =>
            {
                world.servers.prepare(branch);
                (branch, Ballot::Yes)
            }
            Deed::Send(Request::Prepare(branch))
            | Deed::Abandon(Request::Prepare(branch))
            | Deed::Refused(Request::Prepare(branch)) => (branch, Ballot::No),
            _ => unreachable!("{deed:?} is no vote"),
        };
        self.0[branch] = Some(ballot);
        self
    }
}

fn report_decision(scenario: &Scenario, world: &mut World, deed: Deed) -> Report {
    let servers = &mut world.servers;
    match deed {
        Deed::Send(
            request @ (Request::CommitOnePhase(branch) | Request::CommitWithDecision(branch, _)),
        ) => {
            servers.apply(scenario, request);
            if servers.rolled_back.has(branch) {
                // A conflict looks like any other error after the statement was sent.
                return Report::Lost;
            }
            servers.replicate();
            Report::Decided(Decision::Commit)
        }
        Deed::Send(request) => match (servers.settle(scenario, Some(request)), &mut servers.row) {
            (Some(_), Some(winner)) => {
                winner.is_kept |= world.told == Told::Unknown;
                Report::Decided(winner.row.decision)
            }
            _ => Report::Lost,
        },
        Deed::Abandon(_) if !scenario.has(Flaw::LostReplyMeansRefused) => Report::Lost,
        _ => Report::Refused,
    }
}
