//! The environment: the resources, and the log's SQL functions, each call as one atomic step.

use handfast_coordinator::participant::Finish;
use handfast_coordinator::protocol::{Decision, Facts, OwnerFacts, Row};

use crate::scenario::{Flaw, Log, Scenario, Set};

/// A request that changes a server.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Request {
    Prepare(usize),
    CommitOnePhase(usize),
    /// `record_commit` and `COMMIT` in this branch, naming the prepared ones.
    CommitWithDecision(usize, Set),
    /// `record_commits`, or `settle` with a commit. Where the first meets a row, the second follows.
    ProposeCommit(Set),
    ProposeAbort,
    Commit(usize),
    Rollback(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StoredRow {
    pub row: Row,
    pub names: Set,
    pub confirmed: Set,
    pub is_kept: bool,
    /// Postgres shows a row before the standby has it, if its writer's wait is cut short.
    pub is_replicated: bool,
    /// The branch whose work shares the row's local transaction, until that is replicated.
    carries: Option<usize>,
}

/// A branch that is in none of the three sets is open, and is lost with its connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Servers {
    pub prepared: Set,
    pub committed: Set,
    pub rolled_back: Set,
    pub row: Option<StoredRow>,
    pub is_acknowledged: bool,
    pub is_suspect: bool,
    /// The first durable decision. Only the properties may read it.
    pub truth: Option<Decision>,
}

impl Servers {
    pub fn is_finished(&self, branch: usize) -> bool {
        self.committed.has(branch) || self.rolled_back.has(branch)
    }

    pub fn prepare(&mut self, branch: usize) {
        self.prepared = self.prepared.with(branch);
    }

    pub fn finish(&mut self, branch: usize, decision: Decision) -> Finish {
        if !self.prepared.has(branch) {
            return Finish::UnknownXid;
        }
        self.prepared = self.prepared.without(branch);
        self.end(branch, decision);
        Finish::Done
    }

    fn end(&mut self, branch: usize, decision: Decision) {
        match decision {
            Decision::Commit => self.committed = self.committed.with(branch),
            Decision::Abort => self.rolled_back = self.rolled_back.with(branch),
        }
    }

    pub fn facts(&self, scenario: &Scenario, is_alive: bool) -> Facts {
        Facts {
            row: self.row.map(|stored| stored.row),
            owner: (scenario.log != Log::Unaware).then_some(OwnerFacts {
                is_alive,
                has_acknowledged: self.is_acknowledged,
                is_suspect: self.is_suspect,
            }),
        }
    }

    /// Carries a request out, short of waiting for the standby.
    pub fn apply(&mut self, scenario: &Scenario, request: Request) {
        match request {
            Request::Prepare(branch) => self.prepare(branch),
            Request::Commit(branch) => drop(self.finish(branch, Decision::Commit)),
            Request::Rollback(branch) => drop(self.finish(branch, Decision::Abort)),
            Request::CommitOnePhase(branch) => {
                self.truth.get_or_insert(Decision::Commit);
                self.end(branch, Decision::Commit);
            }
            Request::CommitWithDecision(branch, names) => match self.row {
                None => self.insert(Decision::Commit, true, names, Some(branch)),
                Some(_) if scenario.has(Flaw::LastResourceIgnoresConflict) => {
                    self.end(branch, Decision::Commit)
                }
                Some(_) => self.end(branch, Decision::Abort),
            },
            Request::ProposeCommit(names) => self.insert(Decision::Commit, true, names, None),
            Request::ProposeAbort => {
                if !self.is_suspect {
                    let is_certain = scenario.has(Flaw::EveryAbortRowIsCertain);
                    self.insert(Decision::Abort, is_certain, Set::default(), None);
                }
                self.certify_unless_acknowledged();
            }
        }
    }

    fn insert(&mut self, decision: Decision, is_certain: bool, names: Set, carries: Option<usize>) {
        self.row.get_or_insert(StoredRow {
            row: Row {
                decision,
                is_certain,
            },
            names,
            confirmed: Set::default(),
            is_kept: false,
            is_replicated: false,
            carries,
        });
    }

    fn certify_unless_acknowledged(&mut self) {
        if let Some(stored) = &mut self.row {
            stored.row.is_certain |= !self.is_acknowledged;
        }
    }

    pub fn replicate(&mut self) {
        let Some(stored) = &mut self.row else { return };
        stored.is_replicated = true;
        self.truth.get_or_insert(stored.row.decision);
        if let Some(branch) = stored.carries.take() {
            self.end(branch, Decision::Commit);
        }
    }

    /// `settle`, through to its reply: the row that won.
    pub fn settle(&mut self, scenario: &Scenario, proposal: Option<Request>) -> Option<StoredRow> {
        if self.row.is_some() && scenario.has(Flaw::SettlingOnlySelects) {
            return self.row;
        }
        if let Some(proposal) = proposal {
            self.apply(scenario, proposal);
        }
        self.certify_unless_acknowledged();
        self.replicate();
        self.row
    }

    /// Whether a commit row that was read earlier is still there, and durable by now.
    pub fn touch(&mut self, scenario: &Scenario) -> bool {
        let is_there = self.row.is_some_and(|stored| {
            stored.row.decision == Decision::Commit || scenario.has(Flaw::TouchTakesAnyRow)
        });
        if is_there {
            self.replicate();
        }
        is_there
    }

    /// `forget`. Its scan may be of any age and the retention time zero, so neither is relied on.
    pub fn forget(&mut self, scenario: &Scenario) {
        let Some(stored) = self.row else { return };
        let is_quiet = self.prepared.is_empty();
        let may_go = match stored.row.decision {
            Decision::Commit => {
                self.is_acknowledged || is_quiet && scenario.has(Flaw::ForgettingIgnoresTheOwner)
            }
            Decision::Abort => {
                self.is_acknowledged && is_quiet && scenario.has(Flaw::AbortRowsAreForgotten)
            }
        };
        if may_go && !stored.is_kept {
            self.replicate();
            self.row = None;
        }
    }

    pub fn fail_over(&mut self) {
        let lost = self.row.take_if(|stored| !stored.is_replicated);
        if let Some(branch) = lost.and_then(|stored| stored.carries) {
            self.end(branch, Decision::Abort);
        }
    }

    pub fn restore(&mut self, scenario: &Scenario) {
        if self
            .row
            .take_if(|stored| stored.row.decision == Decision::Commit)
            .is_some()
        {
            self.is_suspect = !scenario.has(Flaw::RestoreGoesUnnoticed);
        }
    }
}
