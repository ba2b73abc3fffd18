//! What is checked: one transaction's branches, who else is about, and any rule that is broken.

use handfast_coordinator::participant::{Content, Work};
use handfast_coordinator::protocol::Candidate;

/// A set of branches, by index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Set(u8);

impl Set {
    pub fn has(self, branch: usize) -> bool {
        self.0 & 1 << branch != 0
    }

    pub fn with(self, branch: usize) -> Self {
        Self(self.0 | 1 << branch)
    }

    pub fn without(self, branch: usize) -> Self {
        Self(self.0 & !(1 << branch))
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = usize> {
        (0..u8::BITS as usize).filter(move |&branch| self.has(branch))
    }
}

impl FromIterator<usize> for Set {
    fn from_iter<I: IntoIterator<Item = usize>>(branches: I) -> Self {
        branches.into_iter().fold(Self::default(), Self::with)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Branch {
    pub candidate: Candidate,
    pub writes: bool,
    /// As on MySQL, its xid is unknown to everyone else while the owner's connection is open.
    pub stays_attached: bool,
}

impl Branch {
    pub fn of(content: Content) -> Self {
        let work = Work {
            content,
            can_prepare: true,
        };
        Self {
            candidate: Candidate {
                work,
                is_in_log: false,
            },
            writes: true,
            stays_attached: false,
        }
    }

    pub fn in_log(mut self) -> Self {
        self.candidate.is_in_log = true;
        self
    }

    pub fn read_only(mut self) -> Self {
        self.writes = false;
        self
    }

    pub fn attached(mut self) -> Self {
        self.stays_attached = true;
        self
    }

    pub fn unable_to_prepare(mut self) -> Self {
        self.candidate.work.can_prepare = false;
        self
    }

    pub fn content(self) -> Content {
        self.candidate.work.content
    }
}

/// What can happen to the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Log {
    /// It fails over to a synchronous standby, which lacks at most a row that nobody was promised.
    Replicated,
    /// It is also restored from a backup that lacks the commit row.
    Restored,
    /// It has never heard of the owner, whose branches are prepared.
    Unaware,
}

/// A rule of the protocol, broken in the modelled environment to show that the check notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flaw {
    AbortRowsAreForgotten,
    RecoveryFollowsTheScan,
    ForgettingIgnoresTheOwner,
    OwnerAcknowledgesBeforeBranchesFinish,
    EveryAbortRowIsCertain,
    LostReplyMeansRefused,
    LastResourceIgnoresConflict,
    SettlingOnlySelects,
    TouchTakesAnyRow,
    UnknownXidMeansCommitted,
    SweepsStopAtAcknowledgement,
    RestoreGoesUnnoticed,
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub branches: Vec<Branch>,
    pub recoverers: usize,
    pub log: Log,
    pub flaw: Option<Flaw>,
}

impl Scenario {
    pub fn of(branches: &[Branch]) -> Self {
        Self {
            branches: branches.to_vec(),
            recoverers: 2,
            log: Log::Replicated,
            flaw: None,
        }
    }

    pub fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    pub fn writers(&self) -> impl Iterator<Item = usize> {
        (0..self.branches.len()).filter(|&branch| self.branches[branch].writes)
    }
}
