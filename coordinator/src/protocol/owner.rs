//! How the process that began a transaction brings it to a decision.

use super::Decision;
use crate::participant::Work;

/// A branch whose work has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Candidate {
    /// What it did.
    pub work: Work,
    /// Whether it can write the commit row inside its own local transaction.
    pub is_in_log: bool,
}

/// Where a branch stands, as far as the owner knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BranchState {
    /// It has not been asked to prepare.
    Active,
    /// It has nothing to commit.
    ReadOnly,
    /// It voted yes.
    Prepared,
    /// It was asked to prepare and did not say yes. It may be prepared, or become so later.
    Doubtful,
}

/// What the owner does next. Branches are named by their index.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// Ask these branches whether they are read-only. Report [`Report::Votes`], with
    /// [`Ballot::Yes`] for one that has work.
    Survey(Vec<usize>),
    /// Prepare these branches, all at once. Report [`Report::Votes`].
    Prepare(Vec<usize>),
    /// Commit this branch without a row.
    CommitOnePhase(usize),
    /// Insert the commit row inside this branch, and commit it.
    CommitWithDecision(usize),
    /// Upsert the commit row.
    WriteCommit,
    /// Propose this decision to the log, to learn what became of a write whose reply was lost.
    Settle(Decision),
    /// The outcome is known. Tell the caller, and finish the branches.
    Finish(Decision),
    /// The outcome cannot be learned.
    GiveUp,
}

/// A branch's answer to a survey or a prepare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ballot {
    /// It can commit.
    Yes,
    /// It has nothing to commit.
    ReadOnly,
    /// It refused, or did not answer.
    No,
}

/// What came of a [`Step`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Report {
    /// One ballot for each branch that was asked, in order.
    Votes(Vec<Ballot>),
    /// The write or the commit succeeded, and this is the outcome.
    Decided(Decision),
    /// The step had no effect and never will.
    Refused,
    /// The step may or may not have taken effect, or may yet.
    Lost,
}

/// The commit of one transaction: perform [`step`](Self::step), [`advance`](Self::advance) with
/// what came of it, and repeat until the step is [`Step::Finish`] or [`Step::GiveUp`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Owner {
    candidates: Vec<Candidate>,
    states: Vec<BranchState>,
    step: Step,
}

impl Owner {
    /// Chooses the commit path.
    pub fn new(candidates: Vec<Candidate>) -> Self {
        let mut owner = Self {
            states: vec![BranchState::Active; candidates.len()],
            candidates,
            step: Step::GiveUp,
        };
        owner.step = match owner.plan() {
            // A read-only branch needs no prepare, and may spare the only other branch its own.
            Step::Prepare(asked)
                if asked.iter().any(|&i| !owner.candidates[i].work.can_prepare) =>
            {
                Step::Survey(owner.in_state(BranchState::Active))
            }
            step => step,
        };
        owner
    }

    /// What to do next.
    pub fn step(&self) -> &Step {
        &self.step
    }

    /// Where each branch stands. The commit row names the prepared ones.
    pub fn states(&self) -> &[BranchState] {
        &self.states
    }

    /// Takes in what came of the current step.
    pub fn advance(&mut self, report: Report) {
        self.step = match (self.step.clone(), report) {
            (step @ (Step::Finish(_) | Step::GiveUp), _) => step,
            (Step::Survey(asked), Report::Votes(ballots)) => {
                self.count(&asked, &ballots, BranchState::Active, BranchState::Active)
            }
            (Step::Prepare(asked), Report::Votes(ballots)) => self.count(
                &asked,
                &ballots,
                BranchState::Prepared,
                BranchState::Doubtful,
            ),
            (Step::Survey(_), _) => Step::Finish(Decision::Abort),
            (Step::Prepare(asked), _) => {
                self.count(&asked, &[], BranchState::Prepared, BranchState::Doubtful)
            }
            (_, Report::Decided(decision)) => Step::Finish(decision),
            // Once a commit row may exist, nothing but the log ends the doubt.
            (step @ Step::Settle(_), _) => step,
            (_, Report::Refused) => Step::Finish(Decision::Abort),
            (Step::CommitOnePhase(_), _) => Step::GiveUp,
            // That commit row means something only together with the branch's own work.
            (Step::CommitWithDecision(_), _) => Step::Settle(Decision::Abort),
            (Step::WriteCommit, _) => Step::Settle(Decision::Commit),
        };
    }

    fn count(
        &mut self,
        asked: &[usize],
        ballots: &[Ballot],
        yes: BranchState,
        no: BranchState,
    ) -> Step {
        let mut is_unanimous = true;
        for (position, &branch) in asked.iter().enumerate() {
            self.states[branch] = match ballots.get(position) {
                Some(Ballot::Yes) => yes,
                Some(Ballot::ReadOnly) => BranchState::ReadOnly,
                Some(Ballot::No) | None => {
                    is_unanimous = false;
                    no
                }
            };
        }
        if is_unanimous {
            self.plan()
        } else {
            Step::Finish(Decision::Abort)
        }
    }

    fn plan(&self) -> Step {
        let active = self.in_state(BranchState::Active);
        match (
            active.as_slice(),
            self.states.contains(&BranchState::Prepared),
        ) {
            ([], false) => Step::Finish(Decision::Commit),
            ([], true) => Step::WriteCommit,
            (&[only], false) => Step::CommitOnePhase(only),
            (&[last], true) => Step::CommitWithDecision(last),
            _ => {
                let last = self.last_resource(&active);
                Step::Prepare(active.into_iter().filter(|&i| Some(i) != last).collect())
            }
        }
    }

    /// The last resource commits before all others, so it must belong to the first wave.
    fn last_resource(&self, active: &[usize]) -> Option<usize> {
        let work = |i: usize| self.candidates[i].work;
        let first_wave = active.iter().map(|&i| work(i).content).min()?;
        let eligible = |&i: &usize| self.candidates[i].is_in_log && work(i).content == first_wave;
        active
            .iter()
            .copied()
            .filter(eligible)
            .min_by_key(|&i| work(i).can_prepare)
    }

    fn in_state(&self, state: BranchState) -> Vec<usize> {
        (0..self.states.len())
            .filter(|&i| self.states[i] == state)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::Ballot::{No, ReadOnly, Yes};
    use super::Decision::{Abort, Commit};
    use super::*;
    use crate::participant::Content::{self, Both, Messages, Rows};

    fn branch(content: Content, is_in_log: bool) -> Candidate {
        let work = Work {
            content,
            can_prepare: true,
        };
        Candidate { work, is_in_log }
    }

    fn steps(candidates: &[Candidate], reports: &[Report]) -> Vec<Step> {
        let mut owner = Owner::new(candidates.to_vec());
        let mut steps = vec![owner.step().clone()];
        for report in reports {
            owner.advance(report.clone());
            steps.push(owner.step().clone());
        }
        steps
    }

    #[test]
    fn a_lost_one_phase_reply_is_not_a_rollback() {
        assert_eq!(
            steps(&[branch(Rows, true)], &[Report::Lost]),
            [Step::CommitOnePhase(0), Step::GiveUp]
        );
    }

    #[test]
    fn a_lost_log_write_is_settled_until_the_log_answers() {
        let reports = [
            Report::Votes(vec![Yes, Yes]),
            Report::Lost,
            Report::Refused,
            Report::Decided(Abort),
        ];
        assert_eq!(
            steps(&[branch(Rows, false), branch(Messages, false)], &reports),
            [
                Step::Prepare(vec![0, 1]),
                Step::WriteCommit,
                Step::Settle(Commit),
                Step::Settle(Commit),
                Step::Finish(Abort)
            ]
        );
    }

    #[test]
    fn a_lost_last_resource_commit_never_proposes_commit() {
        let reports = [Report::Votes(vec![Yes]), Report::Lost];
        assert_eq!(
            steps(&[branch(Messages, false), branch(Rows, true)], &reports),
            [
                Step::Prepare(vec![0]),
                Step::CommitWithDecision(1),
                Step::Settle(Abort)
            ]
        );
    }

    #[test]
    fn messages_in_the_log_database_do_not_overtake_rows_elsewhere() {
        for content in [Both, Messages] {
            let first = steps(&[branch(content, true), branch(Rows, false)], &[]);
            assert_eq!(first, [Step::Prepare(vec![0, 1])]);
        }
    }

    #[test]
    fn one_no_aborts_and_read_only_votes_need_no_row() {
        let two = [branch(Rows, false), branch(Rows, false)];
        assert_eq!(
            steps(&two, &[Report::Votes(vec![Yes, No])])[1],
            Step::Finish(Abort)
        );
        assert_eq!(
            steps(&two, &[Report::Votes(vec![ReadOnly; 2])])[1],
            Step::Finish(Commit)
        );
    }

    #[test]
    fn a_server_that_cannot_prepare_commits_beside_readers() {
        let mut writer = branch(Rows, false);
        writer.work.can_prepare = false;
        assert_eq!(
            steps(
                &[branch(Rows, true), writer],
                &[Report::Votes(vec![ReadOnly, Yes])]
            ),
            [Step::Survey(vec![0, 1]), Step::CommitOnePhase(1)]
        );
    }
}
