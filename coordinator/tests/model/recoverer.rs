//! A recoverer: it performs what [`judge`] says, as `recovery` does.

use handfast_coordinator::protocol::{Decision, Verdict, judge, proves_abort};

use crate::scenario::{Flaw, Scenario, Set};
use crate::servers::{Request, StoredRow};
use crate::world::{Actor, Deed, Waves, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Recoverer {
    /// With the branches that its scans have shown, each at its own time.
    Sweeping(Option<Set>),
    Touching(Waves),
    Committing(Waves),
    Proposing(Set),
    RollingBack(Set),
    Certifying(Set),
}

impl Recoverer {
    pub const IDLE: Self = Self::Sweeping(None);

    pub fn deeds(self, scenario: &Scenario, world: &World, offer: &mut impl FnMut(Deed)) {
        let servers = &world.servers;
        match self {
            Self::Sweeping(_)
                if servers.is_acknowledged && scenario.has(Flaw::SweepsStopAtAcknowledgement) => {}
            Self::Sweeping(_) => {
                servers
                    .prepared
                    .iter()
                    .map(Deed::Scan)
                    .for_each(&mut *offer);
                offer(Deed::ReadLog { is_alive: false });
                offer(Deed::ReadLog { is_alive: true });
            }
            Self::Touching(_) => offer(Deed::Touch),
            Self::Committing(waves) => {
                waves.deeds(scenario, offer);
                offer(Deed::NoteProgress);
            }
            Self::Proposing(_) => {
                offer(Deed::Send(Request::ProposeAbort));
                offer(Deed::Abandon(Request::ProposeAbort));
            }
            Self::RollingBack(left) => {
                for request in left.iter().map(Request::Rollback) {
                    offer(Deed::Send(request));
                    offer(Deed::Abandon(request));
                }
            }
            Self::Certifying(_) => offer(Deed::NoteAbortCertain),
        }
        // Another process takes its place. A failed call to the log ends a job in the same way.
        offer(Deed::Crash);
    }

    pub fn after(self, scenario: &Scenario, world: &mut World, actor: Actor, deed: Deed) -> Self {
        match (self, deed) {
            (Self::Sweeping(seen), Deed::Scan(branch)) => {
                Self::Sweeping(Some(seen.unwrap_or_default().with(branch)))
            }
            (Self::Sweeping(seen), Deed::ReadLog { is_alive }) => {
                triage(scenario, world, seen, is_alive)
            }
            (Self::Touching(waves), Deed::Touch) if world.servers.touch(scenario) => {
                Self::Committing(waves)
            }
            (Self::Committing(waves), Deed::NoteProgress) => {
                if let Some(stored) = &mut world.servers.row {
                    stored.confirmed = stored
                        .confirmed
                        .iter()
                        .chain(waves.confirmed.iter())
                        .collect();
                }
                Self::IDLE
            }
            (Self::Committing(waves), _) if deed != Deed::Crash => {
                Self::Committing(waves.after(scenario, world, actor, deed))
            }
            (Self::Proposing(seen), Deed::Send(request)) => {
                match world.servers.settle(scenario, Some(request)) {
                    Some(winner) if winner.row.decision == Decision::Commit => {
                        Self::Committing(waves_of(scenario, winner, seen))
                    }
                    Some(_) => Self::RollingBack(seen),
                    None => Self::IDLE,
                }
            }
            (Self::RollingBack(left), Deed::Send(Request::Rollback(branch))) => {
                let answer = world.finish(scenario, actor, branch, Decision::Abort);
                let is_certain = world
                    .servers
                    .row
                    .is_some_and(|stored| stored.row.is_certain);
                if proves_abort(answer) && !is_certain {
                    Self::Certifying(left.without(branch))
                } else {
                    Self::rolling_back(left.without(branch))
                }
            }
            (Self::RollingBack(left), Deed::Abandon(Request::Rollback(branch))) => {
                Self::rolling_back(left.without(branch))
            }
            (Self::Certifying(left), Deed::NoteAbortCertain) => {
                if let Some(stored) = &mut world.servers.row {
                    stored.row.is_certain = true;
                }
                Self::rolling_back(left)
            }
            _ => Self::IDLE,
        }
    }

    fn rolling_back(left: Set) -> Self {
        if left.is_empty() {
            Self::IDLE
        } else {
            Self::RollingBack(left)
        }
    }
}

fn triage(scenario: &Scenario, world: &World, seen: Option<Set>, is_alive: bool) -> Recoverer {
    let servers = &world.servers;
    match (judge(servers.facts(scenario, is_alive)), servers.row, seen) {
        (Verdict::Follow(Decision::Commit), Some(stored), _) => {
            let waves = waves_of(scenario, stored, seen.unwrap_or_default());
            // With no branch in sight, only a dead owner's unfinished rows are looked at.
            let is_left_over = !is_alive && !servers.is_acknowledged && !waves.is_done();
            if seen.is_some() || is_left_over {
                Recoverer::Touching(waves)
            } else {
                Recoverer::IDLE
            }
        }
        (Verdict::Follow(Decision::Abort) | Verdict::ProposeAbort, _, Some(seen)) => {
            Recoverer::Proposing(seen)
        }
        _ => Recoverer::IDLE,
    }
}

fn waves_of(scenario: &Scenario, stored: StoredRow, seen: Set) -> Waves {
    Waves {
        names: if scenario.has(Flaw::RecoveryFollowsTheScan) {
            seen
        } else {
            stored.names
        },
        confirmed: stored.confirmed,
    }
}
